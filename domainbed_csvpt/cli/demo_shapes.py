"""Draws a small dataset: five shapes in four styles."""

import math
from collections.abc import Callable
from pathlib import Path

import numpy as np
from PIL import Image, ImageDraw

Random = np.random.Generator
Points = list[tuple[float, float]]

_SIDE = 128
# Each shape's corners, as their distances from its centre at equal angles.
_SHAPES = {
    "circle": [1.0] * 48,
    "hexagon": [1.0] * 6,
    "square": [1.0] * 4,
    "star": [1.0, 0.45] * 5,
    "triangle": [1.0] * 3,
}


def draw_shapes(folder: Path, per_class: int, seed: int = 0) -> None:
    """Write `folder/<style>/<shape>/<number>.png`."""
    random = np.random.default_rng(seed)
    for style, paint in _STYLES.items():
        for shape, radii in _SHAPES.items():
            (folder / style / shape).mkdir(parents=True)
            for number in range(per_class):
                image = paint(random, _place(random, radii))
                image.save(folder / style / shape / f"{number:03}.png")


def _place(random: Random, radii: list[float]) -> Points:
    size = random.uniform(0.26, 0.42) * _SIDE
    x, y = random.uniform(size + 3, _SIDE - size - 3, 2)
    angles = random.uniform(0, math.tau) + np.linspace(0, math.tau, len(radii), endpoint=False)
    return [
        (x + size * radius * math.cos(angle), y + size * radius * math.sin(angle))
        for radius, angle in zip(radii, angles, strict=True)
    ]


def _colour(random: Random, low: int, high: int) -> tuple[int, ...]:
    return tuple(random.integers(low, high, 3).tolist())


def _flat(random: Random, points: Points) -> Image.Image:
    image = Image.new("RGB", (_SIDE, _SIDE), _colour(random, 170, 256))
    ImageDraw.Draw(image).polygon(points, fill=_colour(random, 0, 150))
    return image


def _grainy(random: Random, points: Points) -> Image.Image:
    pixels = 255 - np.asarray(_flat(random, points)) + random.normal(0, 45, (_SIDE, _SIDE, 3))
    return Image.fromarray(pixels.clip(0, 255).astype(np.uint8))


def _outline(random: Random, points: Points) -> Image.Image:
    image = Image.new("RGB", (_SIDE, _SIDE), "white")
    width = int(random.integers(2, 5))
    ImageDraw.Draw(image).polygon(points, outline=_colour(random, 0, 60), width=width)
    return image


def _striped(random: Random, points: Points) -> Image.Image:
    def stripes(low: int, high: int) -> Image.Image:
        angle = random.uniform(0, math.pi)
        y, x = np.mgrid[:_SIDE, :_SIDE]
        band = (x * math.cos(angle) + y * math.sin(angle)) // random.integers(4, 9) % 2
        colours = np.array([_colour(random, low, high) for _ in range(2)], np.uint8)
        return Image.fromarray(colours[band.astype(int)])

    mask = Image.new("1", (_SIDE, _SIDE))
    ImageDraw.Draw(mask).polygon(points, fill=1)
    return Image.composite(stripes(0, 140), stripes(110, 256), mask)


_STYLES: dict[str, Callable[[Random, Points], Image.Image]] = {
    "flat": _flat,
    "grainy": _grainy,
    "outline": _outline,
    "striped": _striped,
}
