"""Defines one table of a report, whose cells are plain text."""

from collections.abc import Collection
from dataclasses import dataclass, field


@dataclass(frozen=True)
class Table:
    title: str
    header: list[str]
    rows: list[list[str]]
    notes: list[str] = field(default_factory=list)
    names: int = 1  # how many columns, from the left, hold no numbers
    best: Collection[tuple[int, int]] = ()  # the row and column of each best score
