"""A CSV file with the columns path, label and domain -> domains."""

import csv
import io
import os
import re
from collections import defaultdict
from collections.abc import Callable, Iterator
from contextlib import suppress
from functools import cache
from pathlib import Path
from unicodedata import normalize

from ..errors import InputError
from ..files import read_text
from .domains import Domain, label_by_name

_COLUMNS = ("path", "label", "domain")
_DELIMITERS = ",;\t"  # a spreadsheet takes the one of its language


def read_table(path: Path) -> tuple[list[Domain], list[str]]:
    """Paths start from the file's folder. The order of the rows plays no part."""
    found: dict[str, dict[str, list[str]]] = defaultdict(lambda: defaultdict(list))
    lines: dict[str, int] = {}
    missing, listed = [], cache(_names_in)
    for line, (name, label, domain) in _rows(path):
        image = os.path.join(path.parent, os.path.expanduser(name.replace("\\", "/")))
        image = image if os.path.lexists(image) else _as_on_disk(image, listed)
        if not os.path.isfile(image):
            missing.append(f"{image} (line {line})")
        elif (first := lines.setdefault(os.path.realpath(image), line)) != line:
            raise InputError(f"{path}: lines {first} and {line} both list {name}: keep one")
        found[normalize("NFC", domain)][normalize("NFC", label)].append(image)
    if missing:
        more = f", and {len(missing) - 20} more" if len(missing) > 20 else ""
        raise InputError(
            f"{path} lists files that don't exist (paths start from its own folder): "
            f"{', '.join(missing[:20])}{more}"
        )
    if not found:
        raise InputError(f"{path} lists no images")
    listings = {
        domain: (str(path.parent), {c: sorted(p, key=os.path.split) for c, p in by_class.items()})
        for domain, by_class in found.items()
    }
    return label_by_name(listings)


def _as_on_disk(path: str, listed: Callable[[str], dict[str, list[str]]]) -> str:
    """With each part's accents composed as its folder has them."""
    found = [""]
    for part in Path(path).parts:
        found = [
            os.path.join(folder, name)
            for folder in found
            for name in listed(folder or ".").get(normalize("NFC", part), [part])
        ]
    return next(filter(os.path.lexists, found), path)


def _names_in(folder: str) -> dict[str, list[str]]:
    names = defaultdict(list)
    with suppress(OSError):
        for name in sorted(os.listdir(folder)):
            names[normalize("NFC", name)].append(name)
    return names


def _rows(path: Path) -> Iterator[tuple[int, list[str]]]:
    """Each row's line, and its path, label and domain."""
    text = re.sub(r"\A\"?sep=.\"?\n", "\n", read_text(path))  # Excel's hint
    for delimiter in _DELIMITERS:
        reader = csv.reader(
            io.StringIO(text), delimiter=delimiter, skipinitialspace=True, strict=True
        )
        rows = (cells for row in reader if any(cells := [cell.strip() for cell in row]))
        with suppress(csv.Error):
            header = [cell.lower() for cell in next(rows, [])]
            if all(header.count(column) == 1 for column in _COLUMNS):
                break
    else:
        first = text.strip().partition("\n")[0][:80]
        raise InputError(
            f"{path} should be UTF-8 CSV that begins with the columns path, label and domain, "
            f"once each, but begins with {first!r}"
        )
    try:
        for cells in rows:
            where = f"{path}, line {reader.line_num}"
            if any(cells[len(header) :]):
                raise InputError(
                    f"{where} has more cells than the header: quote those with {delimiter!r}"
                )
            by_column = dict(zip(header, cells, strict=False))
            if empty := [column for column in _COLUMNS if not by_column.get(column)]:
                raise InputError(f"{where} has no {empty[0]}")
            yield reader.line_num, [by_column[column] for column in _COLUMNS]
    except csv.Error as error:
        raise InputError(f"{path}, line {reader.line_num} has a stray quote: {error}") from error
