"""Figures through matplotlib, which is an extra."""

import io
from collections.abc import Iterator
from contextlib import contextmanager
from pathlib import Path
from typing import Any

from .errors import InputError, import_extra
from .files import check_output

# A name with dollar signs is no formula, and a PDF's text stays text.
_STYLE = {"text.parse_math": False, "text.usetex": False, "pdf.fonttype": 42, "font.size": 9}


def require_matplotlib() -> Any:
    return import_extra("matplotlib", "plots")


def figure_suffix(out: Path) -> str:
    """The format of the figure `out`. Raises now what writing it would."""
    if (suffix := out.suffix.lower().lstrip(".")) not in ("png", "pdf", "svg"):
        raise InputError(f"--out {out} should end in .png, .pdf or .svg")
    check_output(out)
    require_matplotlib()
    return suffix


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
