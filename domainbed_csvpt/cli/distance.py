"""`csvpt distance`."""

import sys
from pathlib import Path
from typing import Annotated

from typer import Option

from ..files import write_whole
from ..plots import figure_suffix
from .options import Assignments, Data, assigned


def distance(
    data: Data,
    out: Annotated[
        Path | None, Option(metavar="FIGURE.png", help="Also draw a heat map: .png, .pdf or .svg.")
    ] = None,
    json: Annotated[bool, Option("--json", help="One JSON object, with both matrices.")] = False,
    assignments: Assignments = None,
) -> None:
    """Print how far apart the domains lie in the backbone's features.

    Example: csvpt distance photos --out distances.png
    """
    from ..explain.distances import heat_map, measure
    from ..methods.base import Method
    from ..methods.settings import configure, typed

    suffix = figure_suffix(out) if out else ""
    distances = measure(data, configure(Method, typed(assigned(assignments))))
    distances.show(as_json=json)
    if out:
        write_whole(out, heat_map(distances, suffix))
        print(f"The heat map is {out}", file=sys.stderr)
