"""Writes the selected model's confusion matrix for each domain, as counts and as a picture."""

import json
from collections import Counter
from collections.abc import Sequence
from pathlib import Path
from typing import Any
from unicodedata import east_asian_width

from ..display import visible
from ..errors import InputError
from ..files import write_json, write_whole
from ..runs.identity import SPLIT_KEY
from ..runs.official_splits import find_test_rows
from ..runs.predictions import read_predictions
from ..templates import render
from .loop import Loop

COUNTS = "confusion.json"
PICTURE = "confusion.svg"
Counts = Counter[tuple[int, int]]  # by the true class and the predicted one
_MOST_DENSE = 1000  # with more classes than this, only the cells that are not zero are stored
_LETTER_WIDTH = 7.5


def write_confusion(loop: Loop, classes: Sequence[str]) -> None:
    """Count the predictions on a source's `out` split, a test domain's `in`, and all test rows."""
    names, tests, counts = list(loop.feed.sizes), loop.plan.test_envs, []
    rows = {number: i for i, number in find_test_rows(loop.history.header).items()}
    is_cut = SPLIT_KEY not in loop.history.header["args"]  # or else `in` is all of a test domain
    for i in range(len(names)):
        splits = ("in", "out") if i in rows and is_cut else ("in",) if i in tests else ("out",)
        found = read_predictions(loop.run.path, *(f"env{i}_{split}" for split in splits))
        columns = (column.tolist() for column in found[:2]) if found else ()
        counts.append(Counts(zip(*columns, strict=True)))
    stored = {name: _as_json(own, len(classes)) for name, own in zip(names, counts, strict=True)}
    write_json(loop.run.path / COUNTS, stored)
    held_out = sum((counts[i] for i in loop.schedule.sources), Counts())
    panels = {"Held-out images of the training domains": held_out}
    panels |= {
        f"{'Test' if rows.get(i, i) in tests else 'Seen'} domain {names[i]}": counts[i]
        for i in tests
    }
    write_whole(loop.run.path / PICTURE, _draw(panels, classes).encode())


def read_confusion(folder: Path) -> dict[str, Counts]:
    """Return each domain's counts, or an empty dictionary if the run has none."""
    if not (folder / COUNTS).exists():
        return {}
    try:
        return {k: _from_json(v) for k, v in json.loads((folder / COUNTS).read_bytes()).items()}
    except (ValueError, TypeError, KeyError, AttributeError) as error:
        raise InputError(
            f"{folder / COUNTS} is damaged: delete it, since the model does not need it"
        ) from error


def class_totals(counts: Counts) -> Counter[int]:
    totals = Counter[int]()
    for (true, _), count in counts.items():
        totals[true] += count
    return totals


def _as_json(counts: Counts, n_classes: int) -> Any:
    if n_classes > _MOST_DENSE:
        return {"cells": [[*cell, count] for cell, count in sorted(counts.items())]}
    return [[counts[row, column] for column in range(n_classes)] for row in range(n_classes)]


def _from_json(stored: Any) -> Counts:
    if isinstance(stored, dict):
        return Counter({(row, column): count for row, column, count in stored["cells"]})
    return Counter({(t, g): n for t, row in enumerate(stored) for g, n in enumerate(row) if n})


def _draw(panels: dict[str, Counts], classes: Sequence[str]) -> str:
    """Return the matrices as SVG, so that the viewer's own fonts draw names in any script."""
    widths = {"name_width": max(map(_width, classes)), "title_width": max(map(_width, panels))}
    return render(
        __package__, PICTURE, panels=panels, classes=classes, class_totals=class_totals, **widths
    )


def _width(text: str) -> int:
    letters = sum(2 if east_asian_width(c) in "WF" else 1 for c in visible(text))
    return round(_LETTER_WIDTH * letters)
