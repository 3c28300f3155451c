"""Measures how far apart a dataset's domains lie in a pretrained backbone's features."""

import json
from collections.abc import Sequence
from dataclasses import asdict, dataclass
from itertools import combinations
from pathlib import Path

import numpy as np
import torch
from torch import Tensor
from torch.nn import functional as F

from ..backbones import load_backbone
from ..config import Settings
from ..data.domains import sizes_of
from ..data.reading import list_data, readable
from ..data.splits import Indices
from ..display import notify, text_table, visible
from ..errors import InputError
from ..features.embedding import embed
from ..plots import new_figure, render

Matrix = list[list[float | None]]  # None where two domains share no class

FILE_ENDING = "-distances.json"  # after the dataset's name, in a sweep's folder
MEASURES = {
    "classwise": "Class-wise centroid distance",
    "cosine": "Cosine distance of centroids",
}


@dataclass(frozen=True)
class Distances:
    dataset: str
    backbone: str
    image_size: int
    domains: list[str]
    classwise: Matrix
    cosine: Matrix
    notes: list[str]  # on the data

    def as_json(self) -> str:
        return json.dumps(asdict(self))

    def show(self, *, as_json: bool) -> None:
        for note in self.notes:
            notify(note)
        if as_json:
            print(self.as_json())
            return
        print(visible(f"{self.dataset}: {self.backbone}, {self.image_size} px"))
        for key, title in MEASURES.items():
            rows = [
                [name, *("none" if value is None else f"{value:.3f}" for value in row)]
                for name, row in zip(self.domains, getattr(self, key), strict=True)
            ]
            print(f"\n{title}\n{text_table(['', *self.domains], rows)}")


def measure(data: Path, settings: Settings, dataset: str | None = None) -> Distances:
    domains, classes = list_data(data)
    if len(domains) < 2:
        raise InputError(f"{data} has only the domain {domains[0].name}, and a distance takes two")
    backbone = load_backbone(settings.backbone, settings.image_size)
    domains, notes = readable(domains, classes, settings, sources=range(len(domains)))
    features = embed(backbone, domains, settings=settings).x.split([*sizes_of(domains).values()])
    matrices = between(features, [domain.labels for domain in domains])
    about = dataset or data.resolve().name, settings.backbone, backbone.image_size
    return Distances(*about, list(sizes_of(domains)), *matrices, notes)


def between(features: Sequence[Tensor], labels: Sequence[Indices]) -> tuple[Matrix, Matrix]:
    """Return the class-wise and the cosine distances, on features scaled to unit length."""
    units = [F.normalize(x.double(), dim=1) for x in features]
    centroids = [
        {c: x[torch.from_numpy(y == c)].mean(0) for c in set(y.tolist())}
        for x, y in zip(units, labels, strict=True)
    ]
    classwise: Matrix = [[0.0] * len(units) for _ in units]
    cosine: Matrix = [[0.0] * len(units) for _ in units]
    for a, b in combinations(range(len(units)), 2):
        shared = centroids[a].keys() & centroids[b].keys()
        gaps = [float((centroids[a][c] - centroids[b][c]).norm()) for c in shared]
        classwise[a][b] = classwise[b][a] = float(np.mean(gaps)) if gaps else None
        similarity = F.cosine_similarity(units[a].mean(0), units[b].mean(0), dim=0)
        cosine[a][b] = cosine[b][a] = max(1 - float(similarity), 0.0)
    return classwise, cosine


def heat_map(distances: Distances, suffix: str) -> bytes:
    names = [visible(name) for name in distances.domains]
    side = 1.8 + 0.55 * len(names)
    with new_figure(2 * side, side) as figure:
        for axes, (key, title) in zip(figure.subplots(1, 2), MEASURES.items(), strict=True):
            values = np.array(getattr(distances, key), dtype=float)
            axes.imshow(values, cmap="Blues", vmin=0)
            for (row, column), value in np.ndenumerate(values):
                colour = "white" if value > 0.6 * np.nanmax(values) else "black"
                text = "none" if np.isnan(value) else f"{value:.3f}"
                axes.text(column, row, text, ha="center", va="center", color=colour)
            axes.set_xticks(range(len(names)), names, rotation=30, ha="right")
            axes.set_yticks(range(len(names)), names)
            axes.set_title(title)
        figure.suptitle(
            visible(f"{distances.dataset}: {distances.backbone}, {distances.image_size} px")
        )
        return render(figure, suffix)
