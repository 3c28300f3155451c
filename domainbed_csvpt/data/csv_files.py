"""Reads a CSV file of paths, labels, and optionally domains, groups and splits, into domains."""

import csv
import io
import os
import re
import shlex
from collections import defaultdict
from collections.abc import Iterator, Mapping, Sequence
from contextlib import suppress
from dataclasses import replace
from functools import cache, partial
from itertools import islice
from pathlib import Path
from typing import Any, NoReturn
from unicodedata import normalize

from ..config import unknown
from ..errors import InputError
from ..files import read_text
from .domains import NO_DOMAIN, Domain, label_by_name
from .image_finder import ImageFinder
from .listing import EXTENSIONS
from .names import MISSING, check_names, split_roles, words_in

_ROLES = ("path", "label", "domain", "group", "split", "test")  # the last names a value
_SPLIT_HEADINGS = ("split", "set", "subset", "partition", "data set", "dataset", "usage", "phase")
_DELIMITERS = ",;\t| "  # a spreadsheet uses the one of its language
_TITLE_ROWS, _MOST_SPLITS = 20, 12
_TEST_ROWS = " (test)"  # after the name of a domain that also has other rows
_LIST_OR_OBJECT = re.compile(r"""\{.*\}|\[(.*["',].*|[\d. ]*)\]|\(['"].*['"],?\)""", re.DOTALL)

Row = dict[str, str]  # the cells by their roles


def read_table(
    path: Path, columns: Mapping[str, str] | None, images: Path | None, *, trains: bool
) -> tuple[list[Domain], list[str]]:
    """Return the file's domains and class names. The arguments are those of `list_data`."""
    rows = _rows(path, columns)
    if not rows:
        raise InputError(f"{path} lists no images")
    _check_labels(path, {row["label"]: line for line, row in reversed(rows.items())})
    splits = _apply_splits(path, list(rows.values()), columns or {})
    finder, missing = ImageFinder(path.parent, images), []
    groups: dict[str, str] = {}
    found: dict[str, dict[str, list[str]]] = defaultdict(lambda: defaultdict(list))
    lines: dict[tuple[str, str], int] = {}
    for line, row in rows.items():
        image, *others = finder.find(row["path"]) or [""]
        if others:
            raise InputError(
                f"{path}, line {line}: {row['path']} fits both {image} and {others[0]}. "
                "Write the whole path, or give --images the folder that has only the right one"
            )
        if not image:
            missing.append(f"{os.path.join(finder.root, row['path'])} (line {line})")
        elif (first := lines.setdefault(finder.real_path(image), line)) != line:
            raise InputError(f"{path}: lines {first} and {line} both list {row['path']}: keep one")
        found[row.get("domain", NO_DOMAIN)][row["label"]].append(image)
        if row.get("group"):
            groups[image] = row["group"]
    if missing:
        more = f", and {len(missing) - 5} more" if len(missing) > 5 else ""
        raise InputError(
            f"{path} lists files that don't exist: {', '.join(missing[:5])}{more}. If the images "
            "are in another folder, put the file there, or name it with --images FOLDER"
        )
    if columns is None and NO_DOMAIN in found:
        raise InputError(f"{path} has no column named domain: add one, or use csvpt auto")
    check_names("groups", [set(groups.values())])
    listings = {
        domain: (finder.root, {c: sorted(p, key=_folder_and_name) for c, p in by_class.items()})
        for domain, by_class in found.items()
    }
    domains, classes = label_by_name(listings, trains=trains)
    return [replace(d, groups=groups, split=splits.get(d.name, d.split)) for d in domains], classes


def domains_of_test_rows(names: Sequence[str]) -> dict[int, int]:
    """Map the number of each name such as `art (test)` to the number of its domain, `art`."""
    numbers = {name + _TEST_ROWS: i for i, name in enumerate(names)}
    return {i: numbers[name] for i, name in enumerate(names) if name in numbers}


def _folder_and_name(path: str) -> tuple[str, ...]:
    return path.rpartition(os.sep)  # it sorts like os.path.split, and is much quicker


def _apply_splits(path: Path, rows: Sequence[Row], columns: Mapping[str, str]) -> dict[str, str]:
    """Move the test rows into domains of their own. Return the `split` of the domains."""
    values = {row.get("split", "") for row in rows} - {""}
    roles = split_roles(values)
    if "test" in columns:
        check_names("splits", [values])
        if wrong := sorted({*columns["test"].split("+")} - values):
            raise InputError(f"{path}: {unknown('value of the split column', wrong[0], values)}")
        for row in rows:
            row["split"] = "test" if row["split"] in columns["test"].split("+") else "train"
        roles = {"test": "test", "train": "train"}
    tested = [row for row in rows if roles.get(row.get("split", "")) == "test"]
    trained = {row.get("domain") for row in rows if roles.get(row.get("split", "")) != "test"}
    for row in rows if roles and "domain" not in rows[0] else ():
        row["domain"] = row["split"] or "train"
    for row in tested:
        row["domain"] += _TEST_ROWS if row["domain"] in trained else ""
    rest = {name: "rest" for name in trained if name and tested}
    return rest | {row["domain"]: "test" for row in tested}


def _split_column(path: Path, cells: Mapping[str, set[str]], columns: Mapping[str, str]) -> str:
    """Return the heading of the splits, among columns with these cells. Refuse to guess."""
    named = _folded(columns.get("split", ""))
    if "split" in columns and (not named or "test" in columns):
        return named
    found = []
    for heading, values in ({named: cells[named]} if named else cells).items():
        words = {*words_in(heading).split()}
        roles = split_roles(values) if 1 < len(values) <= _MOST_SPLITS else {}
        is_known = heading in (named, *_SPLIT_HEADINGS)
        hints = {"split", "partition", *(("train", "training", "test") if len(values) == 2 else ())}
        is_numbered = is_known and all(re.fullmatch(r"-?[\d.]+", value) for value in values)
        is_hinted = heading == named or is_numbered or words & hints
        if "test" in roles.values() or (is_known and roles) or (is_hinted and len(values) > 1):
            found.append((not (is_known and roles.keys() == values), heading, roles))
    if not found and "test" not in columns:
        return named
    found.sort(key=lambda column: "test" not in column[2].values())
    is_unclear, heading, roles = found[0] if found else (True, "", {})
    if len(found) == 1 and (not is_unclear or ("test" in columns and heading in _SPLIT_HEADINGS)):
        return heading
    tests = "+".join(sorted(value for value in roles if roles[value] == "test")) or "VALUE"
    given = {"test": tests, **columns, "split": heading or "COLUMN"}
    option = shlex.quote(",".join(f"{role}={given[role]}" for role in _ROLES if role in given))
    about = [f"{h} ({', '.join(sorted(cells[h])[:5])})" for _, h, _ in found] or ["no column"]
    raise InputError(
        f"{path} may mark its test rows in {' or '.join(about)}. Name the column and its test "
        f"value, as in --columns {option}, or pass split= with no name if there are none"
    )


def _check_labels(path: Path, lines: Mapping[str, int]) -> None:
    """Refuse a label that is JSON, or several labels joined. `lines` has each one's first line."""
    for label in sorted(lines, key=lines.__getitem__):
        if "\n" in label:
            raise InputError(f"{path}, line {lines[label]} has a line break in its label")
        parts = [part.strip() for part in re.split("[|;,]", label)]
        if _LIST_OR_OBJECT.fullmatch(label) or (len(parts) > 1 and lines.keys() >= {*parts}):
            raise InputError(
                f"{path}, line {lines[label]} has the label {label[:80]!r}, which is a list or an "
                "object: give each image the plain name of one class"
            )


def _headings(columns: Mapping[str, str]) -> dict[str, str]:
    """Return the heading of each role's column."""
    if wrong := [role for role in columns if role not in _ROLES]:
        raise InputError(f"columns: {unknown('role', wrong[0], _ROLES)}")
    given = {role: _folded(name) for role, name in columns.items() if name and role != "test"}
    headings = {r: r for r in _ROLES[:4] if r in _ROLES[:2] or r not in given.values()}
    headings |= given
    if list(headings.values()).count(headings["label"]) > 1:
        raise InputError(f"columns: {headings['label']} can't be the label and something else too")
    return headings


def _folded(heading: str) -> str:
    return normalize("NFC", heading.strip().lower())


def _cells(text: str, delimiter: str) -> tuple[Any, Iterator[list[str]]]:
    """Return a reader, which knows its line number, and its rows that are not empty."""
    reader = csv.reader(io.StringIO(text), delimiter=delimiter, skipinitialspace=True, strict=True)
    return reader, (cells for row in reader if any(cells := [cell.strip() for cell in row]))


def _rows(path: Path, columns: Mapping[str, str] | None) -> dict[int, Row]:
    """Return each row by its line number. `label=a+b+c` names one-hot columns."""
    headings = _headings(columns or {})
    needed = {role: headings[role] for role in (*_ROLES[:2], *(columns or ())) if role in headings}
    text = re.sub(r"\A\"?sep=.\"?\n", "\n", read_text(path))  # Excel's hint
    for delimiter in _DELIMITERS:
        reader, rows = _cells(text, delimiter)
        with suppress(csv.Error):
            # A title may stand above the header.
            heads = (
                row for row in islice(rows, _TITLE_ROWS) if needed["path"] in map(_folded, row)
            )
            titles = next(heads, [])
            header = [_folded(title) for title in titles]
            one_hot = [] if needed["label"] in header else needed["label"].split("+")
            wanted = {*needed.values(), *one_hot} - ({needed["label"]} if one_hot[1:] else set())
            if wanted <= {*header} and all(header.count(h) < 2 for h in headings.values()):
                break
    else:
        _refuse_header(path, text, list(needed.values()), columns)
    places = {role: header.index(name) for role, name in headings.items() if name in header}
    taken = {*one_hot, *(name for role, name in headings.items() if role != "split")}
    others, found = {h: i for i, h in enumerate(header) if h not in taken}, {}
    composed, start = cache(partial(normalize, "NFC")), f"{path}, line "
    try:
        for cells in rows:
            where = f"{start}{reader.line_num}"
            if delimiter == " " and places["path"] == 0 and (extra := len(cells) - len(header)) > 0:
                cells[: extra + 1] = [" ".join(cells[: extra + 1])]  # the path has spaces
            if any(cells[len(header) :]):
                raise InputError(
                    f"{where} has more cells than the header: quote those with {delimiter!r}"
                )
            cells += [""] * (len(header) - len(cells))
            row = {role: composed(cells[i]) for role, i in places.items() if role != "path"}
            row["path"] = cells[places["path"]]
            if one_hot:
                marked = [i for i in map(header.index, one_hot) if not _is(0, cells[i])]
                if len(marked) != 1 or not _is(1, cells[marked[0]]):
                    raise InputError(f"{where} should have a 1 in one class column, and else 0")
                row["label"] = composed(titles[marked[0]])
            for role in [role for role, cell in row.items() if cell in MISSING]:
                if role in _ROLES[:3]:
                    hint = row[role] and f": if {row[role]!r} is a real name, choose another"
                    raise InputError(f"{where} has no {headings[role]}{hint}")
                row[role] = ""
            found[reader.line_num] = row, cells
    except csv.Error as error:
        raise InputError(f"{path}, line {reader.line_num} has a stray quote: {error}") from error
    values = {h: {cells[i] for _, cells in found.values()} - MISSING for h, i in others.items()}
    if (place := others.get(_split_column(path, values, columns or {}) or "\n")) is not None:
        for row, cells in found.values():
            row["split"] = "" if cells[place] in MISSING else cells[place]
    return {line: row for line, (row, _) in found.items()}


def _is(bit: int, cell: str) -> bool:
    return bool(re.fullmatch((r"|false|0([.,]0+)?", r"true|1([.,]0+)?")[bit], cell.lower()))


def _refuse_header(
    path: Path, text: str, needed: Sequence[str], columns: Mapping[str, str] | None
) -> NoReturn:
    """Raise with advice that fits the file: it has no header, one-hot columns or other names."""
    first = text.strip().partition("\n")[0]
    delimiter = max(_DELIMITERS[:-1], key=first.count) if re.search("[,;\t|]", first) else " "
    table = [first.split(delimiter)]
    with suppress(csv.Error):
        table = list(_cells(text, delimiter)[1]) or table
    by_title = {title: cells for title, *cells in zip(*table, strict=False)}
    bits = [t for t, cells in by_title.items() if all(_is(0, c) or _is(1, c) for c in {*cells})]
    advice = "rename yours"
    if any(cell.lower().endswith(EXTENSIONS) for cell in table[0]):
        names = ["path", "label"][:: -1 if table[0][-1].lower().endswith(EXTENSIONS) else 1]
        advice = f"add a first line that names its columns, such as {delimiter.join(names)!r}"
    elif len(bits) > 1 and len(table) > 1 and len(bits) < len(by_title):
        image = next(title for title in by_title if title not in bits)
        option = shlex.quote(f"path={(columns or {}).get('path', image)},label={'+'.join(bits)}")
        advice = f"csvpt auto, fit and evaluate read its one-hot columns with --columns {option}"
    elif columns is not None:
        advice = "name yours, as in --columns path=file,label=species"
    raise InputError(
        f"{path} should be UTF-8 CSV that begins with the columns {', '.join(needed[:-1])} "
        f"and {needed[-1]}, once each, but begins with {first[:80]!r}: {advice}"
    )
