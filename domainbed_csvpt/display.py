"""Shows notes, progress and tables. Users' text stays plain text wherever it is shown."""

import csv
import io
import re
import sys
from collections.abc import Iterable, Sequence
from typing import Any
from unicodedata import category

from tabulate import tabulate
from tqdm import tqdm

_LOG_SECONDS = 60  # between two updates of a progress bar that goes to a file


def visible(text: str) -> str:
    """Escape control characters, so that the text stays on one line and can't steer a terminal."""
    return "".join(ascii(c)[1:-1] if category(c) in ("Cc", "Cs") else c for c in text)


def notify(note: str) -> None:
    """Print one line for the user on standard error, above any progress bar."""
    tqdm.write(visible(f"csvpt: {note}"), file=sys.stderr)


def progress_bar(items: Iterable[Any] | None = None, **options: Any) -> tqdm:
    """Return a `tqdm` bar with these options. By default it shows after 2 seconds and is erased.

    If standard error is no terminal, the bar is drawn at most once a minute. To keep that limit,
    pass `refresh=False` to its `set_postfix` and `set_description`.
    """
    options = {"delay": 2, "leave": False} | options
    if not getattr(sys.stderr, "isatty", bool)():  # DomainBed's replacement has no `isatty`
        options |= dict.fromkeys(("delay", "mininterval", "maxinterval"), _LOG_SECONDS)
    return tqdm(items, **options)


def duration(seconds: float) -> str:
    units = ("days", 86400), ("hours", 3600), ("minutes", 60)
    name, length = next((unit for unit in units if seconds >= 2 * unit[1]), ("seconds", 1))
    count = max(round(seconds / length), 1)
    return f"{count:,} {name}" if count > 1 else "1 second"


def for_spreadsheet(text: str) -> str:
    """Put an apostrophe before a cell that a spreadsheet would read as a formula."""
    return "'" + text if re.match(r"\s*[=+\-@]|[\t\r]", text) else text


def csv_line(cells: Sequence[object]) -> str:
    """Return one row of CSV, without its line ending."""
    line = io.StringIO()
    # The writer quotes a carriage return in a cell only if its line ending has one.
    csv.writer(line, lineterminator="\r\n").writerow(cells)
    return line.getvalue().removesuffix("\r\n")


def text_table(header: Sequence[str], rows: Sequence[Sequence[str]], *, left: int = 1) -> str:
    """Format a table for a terminal. The first `left` columns are aligned to the left."""
    return tabulate(
        [[visible(cell) for cell in row] for row in rows],
        [visible(cell) for cell in header],
        disable_numparse=True,
        colalign=["left" if i < left else "right" for i in range(len(header))],
    )
