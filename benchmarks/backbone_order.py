"""Compares the backbones of `auto` in equal time, on small samples. It resumes.

python benchmarks/backbone_order.py SCRATCH DATASET_FOLDER=IMAGES...

Each B/16 gets IMAGES of each class and domain, and `clip-b32` also gets four times as many.
The last domain by name is never read, so that it can test `auto` afterwards.
"""

import sys
import time
from pathlib import Path

import numpy as np
import torch

from domainbed_csvpt.automl.heads import AVERAGE, NAMES, fit_heads
from domainbed_csvpt.backbones import Backbone, load_backbone
from domainbed_csvpt.config import Settings
from domainbed_csvpt.data.decoding import open_image
from domainbed_csvpt.data.images import Plane, normalise, to_floats
from domainbed_csvpt.features.heads import DEFAULT_STRENGTH, fit_text
from domainbed_csvpt.features.sampling import balanced_weights
from domainbed_csvpt.features.sets import FeatureSet
from domainbed_csvpt.model.class_text import TextSettings, text_head
from domainbed_csvpt.model.encoder import Encoder

BACKBONES = {"siglip2-b16": 1, "siglip-b16": 1, "clip-b16": 1, "clip-b32": 4}


def sample(data: Path, count: int) -> list[tuple[Path, int]]:
    """Return `count` files of each class and source domain, each with its rank among them."""
    random = np.random.default_rng(0)
    folders = [f for domain in sorted(data.iterdir())[:-1] for f in sorted(domain.iterdir())]
    shuffled = [random.permutation(np.array(sorted(folder.iterdir()))) for folder in folders]
    return [(path, rank) for paths in shuffled for rank, path in enumerate(paths[:count])]


@torch.no_grad()
def embed(backbone: Backbone, data: Path, count: int, out: Path) -> None:
    paths, ranks = zip(*sample(data, count), strict=True)
    classes, labels = np.unique([path.parent.name for path in paths], return_inverse=True)
    domains = np.unique([path.parts[-3] for path in paths], return_inverse=True)[1]
    encoder = Encoder(backbone, None, None, Settings(compile=False), torch.empty(0))
    began = time.process_time()
    pixels = np.stack([Plane(backbone.image_size).of(open_image(str(p)))["pixels"] for p in paths])
    x = torch.cat(
        [encoder(normalise(to_floats(part)), False) for part in torch.from_numpy(pixels).split(8)]
    )
    seconds = (time.process_time() - began) / len(x)
    text, scale = text_head(backbone, classes.tolist(), TextSettings())
    np.savez(
        out, x=x, y=labels, domain=domains, rank=ranks, text=text, scale=scale, seconds=seconds
    )


def left_out_scores(file: Path, trained: int, scored: int) -> list[float]:
    """Return the balanced accuracy of the names and of `auto`'s head, over left-out domains."""
    stored = np.load(file)
    features = FeatureSet(torch.tensor(stored["x"]), stored["y"], stored["domain"])
    names, scores = fit_text(torch.tensor(stored["text"]), float(stored["scale"])), []
    for domain in np.unique(features.domains):
        training = features[(features.domains != domain) & (stored["rank"] < trained)]
        own = features[(features.domains == domain) & (stored["rank"] < scored)]
        heads = fit_heads(training, len(stored["text"]), names, DEFAULT_STRENGTH, True)
        hits = [heads[name](own.x).argmax(1) == own.y for name in (NAMES, AVERAGE)]
        scores.append(np.average(hits, axis=1, weights=balanced_weights(own.y.numpy())))
    return (100 * np.mean(scores, axis=0)).round(1).tolist()


def main(scratch: Path, datasets: dict[Path, int]) -> None:
    scratch.mkdir(parents=True, exist_ok=True)
    print("dataset | backbone | images a class and domain | names alone | with images")
    for name, factor in BACKBONES.items():
        for data, count in datasets.items():
            if not (file := scratch / f"{name}-{data.name}.npz").exists():
                embed(load_backbone(name), data, factor * count, file)
            for trained in sorted({count, factor * count}):
                scores = left_out_scores(file, trained, count)
                print(data.name, name, trained, *scores, sep=" | ", flush=True)


if __name__ == "__main__":
    pairs = (argument.rpartition("=") for argument in sys.argv[2:])
    main(Path(sys.argv[1]), {Path(folder): int(count) for folder, _, count in pairs})
