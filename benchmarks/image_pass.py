"""Times our pass over image files beside open_clip's or transformers' own.

python benchmarks/image_pass.py IMAGE_FOLDER IMAGES ROUNDS BACKBONE...

Both sides decode, resize and encode the same files in the same precision, and ours also writes
an empty store. They take turns, and the times are the process's CPU seconds.
"""

import os
import sys
import time
from pathlib import Path
from statistics import median
from tempfile import TemporaryDirectory

import baseline
import numpy as np
from support import hardware

from domainbed_csvpt.backbones import load_backbone
from domainbed_csvpt.data.domains import Domain
from domainbed_csvpt.data.listing import find_images
from domainbed_csvpt.features.embedding import Embedder


def compare(name: str, paths: list[str], rounds: int) -> None:
    backbone, (encode, _) = load_backbone(name), baseline.load(name)
    ours, theirs = [], []
    for count in [2, *[len(paths)] * rounds]:  # the first round warms both sides up
        with TemporaryDirectory() as cache:
            os.environ["CSVPT_CACHE"] = cache
            embedder = Embedder(backbone)
            _, began = embedder.encoder, time.process_time()  # it is built once, like a model
            embedder.embed([Domain("images", "", paths[:count], np.zeros(count, np.int64))])
            ours.append(((middle := time.process_time()) - began) / count)
            baseline.embed(encode, [*map(Path, paths[:count])])
            theirs.append((time.process_time() - middle) / count)
    ratios = [f"{a / b:.2f}" for a, b in zip(ours[1:], theirs[1:], strict=True)]
    print(
        name, f"{median(ours[1:]):.3f}", f"{median(theirs[1:]):.3f}", ", ".join(ratios), sep=" | "
    )


if __name__ == "__main__":
    files, count = list(find_images(Path(sys.argv[1]))), int(sys.argv[2])
    print(hardware(), "backbone | ours | the library's | ratio in each round", sep="\n")
    for backbone_name in sys.argv[4:]:
        compare(backbone_name, files[:: len(files) // count][:count], int(sys.argv[3]))
