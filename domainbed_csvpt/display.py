"""Keeps users' text text, wherever it is shown."""

import csv
import io
import re
import sys
from collections.abc import Sequence
from unicodedata import category

from tabulate import tabulate
from tqdm import tqdm


def visible(text: str) -> str:
    """With control characters spelt out, so that it stays on its line and steers no terminal."""
    return "".join(ascii(c)[1:-1] if category(c) in ("Cc", "Cs") else c for c in text)


def notify(note: str) -> None:
    """A line for the user, clear of any progress bar."""
    tqdm.write(visible(f"csvpt: {note}"), file=sys.stderr)


def duration(seconds: float) -> str:
    units = ("days", 86400), ("hours", 3600), ("minutes", 60)
    name, length = next((unit for unit in units if seconds >= 2 * unit[1]), ("seconds", 1))
    count = max(round(seconds / length), 1)
    return f"{count:,} {name}" if count > 1 else "1 second"


def for_spreadsheet(text: str) -> str:
    """A cell that begins like a formula gets the apostrophe that marks text."""
    return "'" + text if re.match(r"\s*[=+\-@]|[\t\r]", text) else text


def csv_line(cells: Sequence[object]) -> str:
    """The writer quotes a bare carriage return only if its own lines end in one."""
    line = io.StringIO()
    csv.writer(line, lineterminator="\r\n").writerow(cells)
    return line.getvalue().removesuffix("\r\n")


def text_table(header: Sequence[str], rows: Sequence[Sequence[str]], *, left: int = 1) -> str:
    """For a terminal. The first `left` columns hold names, and the others numbers."""
    return tabulate(
        [[visible(cell) for cell in row] for row in rows],
        [visible(cell) for cell in header],
        disable_numparse=True,
        colalign=["left" if i < left else "right" for i in range(len(header))],
    )
