"""`csvpt distance`."""

import sys
from pathlib import Path

from ..config import Settings
from ..display import text_table, visible
from ..explain.distances import MEASURES, Distances, heat_map, measure
from ..files import write_whole
from ..plots import figure_suffix


def print_distances(data: Path, settings: Settings, out: Path | None, *, as_json: bool) -> None:
    suffix = figure_suffix(out) if out else ""
    distances = measure(data, settings)
    show(distances, as_json=as_json)
    if out:
        write_whole(out, heat_map(distances, suffix))
        print(f"The heat map is {out}", file=sys.stderr)


def show(distances: Distances, *, as_json: bool) -> None:
    for note in distances.notes:
        print(visible(f"csvpt: {note}"), file=sys.stderr)
    if as_json:
        print(distances.as_json())
        return
    print(visible(f"{distances.dataset}: {distances.backbone}, {distances.image_size} px"))
    for key, title in MEASURES.items():
        rows = [
            [name, *("none" if value is None else f"{value:.3f}" for value in row)]
            for name, row in zip(distances.domains, getattr(distances, key), strict=True)
        ]
        print(f"\n{title}\n{text_table(['', *distances.domains], rows)}")
