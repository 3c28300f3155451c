"""Draws figures with matplotlib, which is an optional dependency."""

import io
from collections.abc import Iterator
from contextlib import contextmanager
from pathlib import Path
from typing import Any

from .errors import InputError, import_extra
from .files import check_output

# Dollar signs in a name do not start a formula, and a PDF's text can be selected.
_STYLE = {"text.parse_math": False, "text.usetex": False, "pdf.fonttype": 42, "font.size": 9}


def require_matplotlib() -> Any:
    return import_extra("matplotlib", "plots")


def figure_suffix(out: Path) -> str:
    """Return the format of the figure `out`. Raise if it could not be written."""
    if (suffix := out.suffix.lower().lstrip(".")) not in ("png", "pdf", "svg"):
        raise InputError(f"--out {out} should end in .png, .pdf or .svg")
    check_output(out)
    require_matplotlib()
    return suffix


@contextmanager
def new_figure(width: float, height: float) -> Iterator[Any]:
    """Yield a figure of that size in inches. Render it before the block ends."""
    with require_matplotlib().rc_context(_STYLE):
        figure = import_extra("matplotlib.figure", "plots").Figure
        yield figure(figsize=(width, height), layout="constrained")


def render(figure: Any, suffix: str) -> bytes:
    buffer = io.BytesIO()
    undated = {"CreationDate": None} if suffix == "pdf" else None
    figure.savefig(buffer, format=suffix, dpi=150, metadata=undated)
    return buffer.getvalue()
