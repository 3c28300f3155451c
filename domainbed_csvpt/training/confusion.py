"""What the kept model takes each class for, domain by domain: as counts, and as a picture."""

import html
import json
from collections import Counter
from collections.abc import Sequence
from pathlib import Path
from typing import Any
from unicodedata import east_asian_width

from ..display import visible
from ..errors import InputError
from ..files import write_json, write_whole
from ..runs.predictions import read_predictions
from .loop import Loop

COUNTS = "confusion.json"
PICTURE = "confusion.svg"
Counts = Counter[tuple[int, int]]  # by the true class and the predicted one
_MOST_DENSE = 1000  # classes
_CELL = 30
_LETTER = 7.5  # about the width of one, in the picture's units


def write_confusion(loop: Loop, classes: Sequence[str]) -> None:
    """Over the images that the records score: held-out ones, and a test domain's `in` split."""
    names, tests, counts = list(loop.feed.sizes), loop.plan.test_envs, []
    for i in range(len(names)):
        found = read_predictions(loop.run.path, f"env{i}_{'in' if i in tests else 'out'}")
        assert found is not None
        counts.append(Counter(zip(found.labels.tolist(), found.predicted.tolist(), strict=True)))
    stored = {name: _as_json(own, len(classes)) for name, own in zip(names, counts, strict=True)}
    write_json(loop.run.path / COUNTS, stored)
    held_out = sum((counts[i] for i in loop.schedule.sources), Counts())
    panels = {"Held-out images of the training domains": held_out}
    panels |= {f"Test domain {names[i]}": counts[i] for i in tests}
    write_whole(loop.run.path / PICTURE, _draw(panels, classes).encode())


def read_confusion(folder: Path) -> dict[str, Counts]:
    """By domain. Not every run folder has it."""
    if not (folder / COUNTS).exists():
        return {}
    try:
        return {k: _from_json(v) for k, v in json.loads((folder / COUNTS).read_bytes()).items()}
    except (ValueError, TypeError, KeyError, AttributeError) as error:
        raise InputError(
            f"{folder / COUNTS} is damaged: delete it, as the model does without"
        ) from error


def class_totals(counts: Counts) -> Counter[int]:
    totals = Counter[int]()
    for (true, _), count in counts.items():
        totals[true] += count
    return totals


def _as_json(counts: Counts, n_classes: int) -> Any:
    if n_classes > _MOST_DENSE:
        return {"cells": [[*cell, count] for cell, count in sorted(counts.items())]}
    return [[counts[true, guess] for guess in range(n_classes)] for true in range(n_classes)]


def _from_json(stored: Any) -> Counts:
    if isinstance(stored, dict):
        return Counter({(true, guess): count for true, guess, count in stored["cells"]})
    return Counter({(t, g): n for t, row in enumerate(stored) for g, n in enumerate(row) if n})


def _draw(panels: dict[str, Counts], classes: Sequence[str]) -> str:
    """SVG, so that the viewer's own fonts draw names in any script."""
    margin = 40 + max(map(_width, classes))
    side = _CELL * len(classes)
    width = max(margin + side, *map(_width, panels)) + 30
    bold = 'font-weight="bold"'
    parts = [
        f'<g transform="translate({number * width} 0)">{_text(title, 10, 18, "start", bold)}'
        f'<g transform="translate({margin} 40)">{_matrix(counts, classes, margin)}</g></g>'
        for number, (title, counts) in enumerate(panels.items())
    ]
    size = f'width="{width * len(panels)}" height="{50 + side + margin}"'
    return (
        f'<svg xmlns="http://www.w3.org/2000/svg" {size} font-family="sans-serif" font-size="12">'
        f'<rect {size} fill="white"/>{"".join(parts)}</svg>\n'
    )


def _matrix(counts: Counts, classes: Sequence[str], margin: int) -> str:
    side, middle = _CELL * len(classes), _CELL // 2
    upright = 'transform="rotate(-90)"'
    parts = [
        f'<rect width="{side}" height="{side}" fill="none" stroke="#999"/>',
        _text("true class", -side // 2, 14 - margin, "middle", f'{upright} fill="#666"'),
        _text("predicted class", side // 2, side + margin - 12, "middle", 'fill="#666"'),
    ]
    for i, name in enumerate(classes):
        parts.append(_text(name, -6, i * _CELL + middle, "end"))
        parts.append(_text(name, -side - 6, i * _CELL + middle, "end", upright))
    totals = class_totals(counts)
    for row, column in sorted(counts):
        share, x, y = counts[row, column] / totals[row], column * _CELL, row * _CELL
        box = f'x="{x}" y="{y}" width="{_CELL}" height="{_CELL}"'
        parts.append(f'<rect {box} fill="#08519c" opacity="{0.05 + 0.95 * share:.2f}"/>')
        ink = f'fill="{"white" if share > 0.6 else "black"}"'
        parts.append(_text(str(counts[row, column]), x + middle, y + middle, "middle", ink))
    return "\n".join(parts)


def _text(text: str, x: int, y: int, anchor: str, more: str = "") -> str:
    place = f'x="{x}" y="{y}" dy="4" text-anchor="{anchor}"'
    return f"<text {place} {more}>{html.escape(visible(text))}</text>"


def _width(text: str) -> int:
    return round(_LETTER * sum(2 if east_asian_width(c) in "WF" else 1 for c in visible(text)))
