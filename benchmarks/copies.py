"""How many planted copies the search finds, and how many of a dataset's own images it ties.

python benchmarks/copies.py DATA/Blood DATA/RSSCN7 ...

Each kind of change is made to 25 other images (seed 0), and the copy gets its original's label.
"""

import io
import sys
from collections.abc import Callable
from functools import partial
from pathlib import Path

import numpy as np
from PIL import Image, ImageEnhance, ImageOps
from tabulate import tabulate

from domainbed_csvpt.data.copies import clusters_in, members_of
from domainbed_csvpt.data.decoding import open_image
from domainbed_csvpt.data.images import THUMBNAIL
from domainbed_csvpt.data.pixels import thumbnails_of
from domainbed_csvpt.data.reading import list_data

EACH = 25


def compressed(quality: int, image: Image.Image) -> Image.Image:
    image.save(file := io.BytesIO(), "JPEG", quality=quality)
    return Image.open(file)


def cropped(share: float, image: Image.Image) -> Image.Image:
    width, height = image.size
    left, top = 0.7 * share * width, 0.3 * share * height
    return image.crop((left, top, left + (1 - share) * width, top + (1 - share) * height))


CHANGES: dict[str, Callable[[Image.Image], Image.Image]] = {
    "JPEG at 50": partial(compressed, 50),
    "half the size": lambda image: compressed(85, image.reduce(2)),
    "mirrored": ImageOps.mirror,
    "quarter turn": lambda image: image.transpose(Image.Transpose.ROTATE_90),
    "10 degrees": lambda image: image.rotate(10, Image.Resampling.BILINEAR),
    "a tenth cut": partial(cropped, 0.1),
    "a fifth cut": partial(cropped, 0.2),
    "15% brighter": lambda image: ImageEnhance.Brightness(image).enhance(1.15),
}


def measure(data: Path) -> list[object]:
    domains = list_data(data)[0]
    paths = [path for domain in domains for path in domain.paths]
    labels = np.concatenate([domain.labels for domain in domains])
    chosen = np.random.default_rng(0).permutation(len(paths))[: EACH * len(CHANGES)]
    changes = (change for change in CHANGES.values() for _ in range(EACH))
    planted = [
        THUMBNAIL.of(change(open_image(paths[i])))["pixels"]
        for i, change in zip(chosen, changes, strict=True)
    ]
    thumbnails = np.concatenate([thumbnails_of(domains), planted])
    own, copies = np.split(clusters_in(thumbnails, np.r_[labels, labels[chosen]]), [len(paths)])
    found = (own[chosen] == copies).reshape(-1, EACH).sum(1)
    return [data.name, *found, f"{sum(map(len, members_of(own))):,} of {len(own):,}"]


if __name__ == "__main__":
    rows = [measure(Path(data)) for data in sys.argv[1:]]
    print(tabulate(rows, ["", *CHANGES, "own images tied"], "pipe"))
