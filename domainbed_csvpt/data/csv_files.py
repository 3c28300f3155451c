"""A CSV file of paths, labels, and perhaps domains and groups -> domains."""

import csv
import io
import os
import re
from collections import defaultdict
from collections.abc import Callable, Iterator, Mapping
from contextlib import suppress
from dataclasses import replace
from functools import cache
from pathlib import Path
from unicodedata import normalize

from ..config import unknown
from ..errors import InputError
from ..files import read_text
from .domains import NO_DOMAIN, Domain, label_by_name

_ROLES = ("path", "label", "domain", "group")
_DELIMITERS = ",;\t"  # a spreadsheet takes the one of its language


def read_table(
    path: Path, columns: Mapping[str, str] | None = None, *, trains: bool = True
) -> tuple[list[Domain], list[str]]:
    """Paths start from the file's folder. The order of the rows plays no part.

    With `columns`, the file's own names for any roles, it may lack domains and have groups.
    """
    groups: dict[str, str] = {}
    found: dict[str, dict[str, list[str]]] = defaultdict(lambda: defaultdict(list))
    lines: dict[str, int] = {}
    missing, listed = [], cache(_names_in)
    for line, row in _rows(path, columns):
        name, label, domain = row["path"], row["label"], row.get("domain", NO_DOMAIN)
        image = os.path.join(path.parent, os.path.expanduser(name.replace("\\", "/")))
        image = image if os.path.lexists(image) else _as_on_disk(image, listed)
        if not os.path.isfile(image):
            missing.append(f"{image} (line {line})")
        elif (first := lines.setdefault(os.path.realpath(image), line)) != line:
            raise InputError(f"{path}: lines {first} and {line} both list {name}: keep one")
        found[normalize("NFC", domain)][normalize("NFC", label)].append(image)
        if row.get("group"):
            groups[image] = normalize("NFC", row["group"])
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
    domains, classes = label_by_name(listings, trains=trains)
    return [replace(domain, groups=groups) for domain in domains], classes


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


def _headings(columns: Mapping[str, str] | None) -> tuple[dict[str, str], list[str]]:
    """The heading of each role that is read, and those of them that must be there."""
    if columns is None:
        return {role: role for role in _ROLES[:3]}, list(_ROLES[:3])
    if strays := [role for role in columns if role not in _ROLES]:
        raise InputError(f"columns: {unknown('role', strays[0], _ROLES)}")
    given = {role: _folded(name) for role, name in columns.items()}
    headings = {role: role for role in _ROLES if role in _ROLES[:2] or role not in given.values()}
    headings |= given
    if list(headings.values()).count(headings["label"]) > 1:
        raise InputError(f"columns: {headings['label']} can't be the label and something else too")
    return headings, [name for role, name in headings.items() if role in (*_ROLES[:2], *given)]


def _folded(heading: str) -> str:
    return normalize("NFC", heading.strip().lower())


def _rows(path: Path, columns: Mapping[str, str] | None) -> Iterator[tuple[int, dict[str, str]]]:
    """Each row's line, and its cells by their roles."""
    headings, needed = _headings(columns)
    text = re.sub(r"\A\"?sep=.\"?\n", "\n", read_text(path))  # Excel's hint
    for delimiter in _DELIMITERS:
        reader = csv.reader(
            io.StringIO(text), delimiter=delimiter, skipinitialspace=True, strict=True
        )
        rows = (cells for row in reader if any(cells := [cell.strip() for cell in row]))
        with suppress(csv.Error):
            header = [_folded(cell) for cell in next(rows, [])]
            if {*needed} <= {*header} and all(header.count(h) < 2 for h in headings.values()):
                break
    else:
        first = text.strip().partition("\n")[0][:80]
        mend = "" if columns is None else ": name yours, as in --columns path=file,label=species"
        raise InputError(
            f"{path} should be UTF-8 CSV that begins with the columns {', '.join(needed[:-1])} "
            f"and {needed[-1]}, once each, but begins with {first!r}{mend}"
        )
    headings = {role: name for role, name in headings.items() if name in header}
    try:
        for cells in rows:
            where = f"{path}, line {reader.line_num}"
            if any(cells[len(header) :]):
                raise InputError(
                    f"{where} has more cells than the header: quote those with {delimiter!r}"
                )
            by_column = dict(zip(header, cells, strict=False))
            row = {role: by_column.get(name, "") for role, name in headings.items()}
            if empty := [role for role, cell in row.items() if not cell and role != "group"]:
                raise InputError(f"{where} has no {headings[empty[0]]}")
            yield reader.line_num, row
    except csv.Error as error:
        raise InputError(f"{path}, line {reader.line_num} has a stray quote: {error}") from error
