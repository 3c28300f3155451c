"""What the kept model takes each class for, domain by domain: as counts, and as a picture."""

import html
import json
from collections.abc import Sequence
from pathlib import Path
from unicodedata import east_asian_width

import numpy as np

from ..data.splits import Indices
from ..display import visible
from ..files import write_json, write_whole
from ..runs.predictions import read_predictions
from .loop import Loop

COUNTS = "confusion.json"
PICTURE = "confusion.svg"
_CELL = 30
_LETTER = 7.5  # about the width of one, in the picture's units


def write_confusion(loop: Loop, classes: Sequence[str]) -> None:
    """Over the images that the records score: held-out ones, and a test domain's `in` split."""
    counts = np.zeros((len(loop.feed.sizes), len(classes), len(classes)), np.int64)
    for i in range(len(counts)):
        found = read_predictions(
            loop.run.path, f"env{i}_{'in' if i in loop.plan.test_envs else 'out'}"
        )
        assert found is not None
        np.add.at(counts[i], (found.labels.numpy(), found.guesses.numpy()), 1)
    names = list(loop.feed.sizes)
    write_json(loop.run.path / COUNTS, dict(zip(names, counts.tolist(), strict=True)))
    panels = {"Held-out images of the training domains": counts[loop.schedule.sources].sum(0)}
    panels |= {f"Test domain {names[i]}": counts[i] for i in loop.plan.test_envs}
    write_whole(loop.run.path / PICTURE, _draw(panels, classes).encode())


def read_confusion(folder: Path) -> dict[str, Indices]:
    """[true class, predicted class] by domain. Not every run folder has it."""
    if not (folder / COUNTS).exists():
        return {}
    return {k: np.array(v) for k, v in json.loads((folder / COUNTS).read_bytes()).items()}


def _draw(panels: dict[str, Indices], classes: Sequence[str]) -> str:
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


def _matrix(counts: Indices, classes: Sequence[str], margin: int) -> str:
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
    for row, column in zip(*counts.nonzero(), strict=True):
        share, x, y = counts[row, column] / counts[row].sum(), column * _CELL, row * _CELL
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
