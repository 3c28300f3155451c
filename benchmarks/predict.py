"""The peak memory of `csvpt predict`, as the number of generated images grows.

python benchmarks/predict.py SCRATCH

The backbone is a tiny ViT with random weights, so that the images' own cost shows.
"""

import sys
from pathlib import Path

from support import generate_images, hardware, measure, save_random_clip

from domainbed_csvpt import fit

COUNTS = (10_000, 100_000)


def tiny_backbone(folder: Path) -> str:
    vision = {"image_size": 32, "patch_size": 16, "width": 32, "head_width": 16, "layers": 2}
    text = {"context_length": 8, "vocab_size": 16, "width": 16, "heads": 2, "layers": 1}
    return save_random_clip({"embed_dim": 16, "vision_cfg": vision, "text_cfg": text}, folder)


def main(scratch: Path) -> None:
    print(hardware(), flush=True)
    run, log = scratch / "predict-run", scratch / "predict.log"
    few = generate_images(scratch / "predict-few", {"a": 70, "b": 70}, 64)
    fit(few, run, steps=1, backbone=tiny_backbone(scratch / "tiny"))
    for count in COUNTS:
        data = generate_images(scratch / f"scale-{count}", dict.fromkeys("abcd", count // 4), 64)
        _, peak = measure(["-m", "domainbed_csvpt.cli", "predict", run, data, "--json"], log)
        labelled = log.read_text().count('{"path": ')
        print(f"{count} images: {labelled} labelled, peak memory {1e3 * peak:.0f} MB", flush=True)


if __name__ == "__main__":
    main(Path(sys.argv[1]))
