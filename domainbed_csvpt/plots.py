"""Figures through matplotlib, which is an extra."""

import io
from collections.abc import Iterator
from contextlib import contextmanager
from typing import Any

from .errors import import_extra

# A name with dollar signs is no formula, and a PDF's text stays text.
_STYLE = {"text.parse_math": False, "text.usetex": False, "pdf.fonttype": 42, "font.size": 9}


def require_matplotlib() -> Any:
    return import_extra("matplotlib", "plots")


@contextmanager
def new_figure(width: float, height: float) -> Iterator[Any]:
    """A figure of that many inches. Render it before the block ends."""
    with require_matplotlib().rc_context(_STYLE):
        figure = import_extra("matplotlib.figure", "plots").Figure
        yield figure(figsize=(width, height), layout="constrained")


def render(figure: Any, suffix: str) -> bytes:
    buffer = io.BytesIO()
    undated = {"CreationDate": None} if suffix == "pdf" else None
    figure.savefig(buffer, format=suffix, dpi=150, metadata=undated)
    return buffer.getvalue()
