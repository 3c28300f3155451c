"""A few steps of every algorithm under stock `train`, on CLIP's full-size architectures.

python benchmarks/full_size.py SCRATCH

The weights are random and the images generated, so this shows that they run, and no accuracy.
"""

import json
import sys
from pathlib import Path

from support import PACS_SIDE, PACS_SIZES, generate_images, hardware, measure, random_clip

from domainbed_csvpt import load
from domainbed_csvpt.methods.registry import methods
from domainbed_csvpt.runs.folder import RunFolder

RUNS = [
    *(("ViT-B-16", name) for name in methods() if methods()[name].needs != "text"),
    ("ViT-L-14", "CSVPT"),
]


def main(scratch: Path) -> None:
    data = generate_images(scratch / "few/PACS", dict.fromkeys(PACS_SIZES, 7), PACS_SIDE).parent
    print(hardware())
    for architecture, algorithm in RUNS:
        run = RunFolder(scratch / f"{architecture}-{algorithm}")
        hparams = {"backbone": random_clip(architecture, scratch), "batch_size": 1}
        arguments = [
            *("-m", "domainbed.scripts.train", "--algorithm", algorithm, "--dataset", "PACS"),
            *("--data_dir", data, "--output_dir", run.path, "--steps", 3),
            *("--hparams", json.dumps(hparams)),
        ]
        if not run.is_done:
            measure(arguments, scratch / "full-size.log")
        trained = sum(parameter.numel() for parameter in load(run.path).parameters())
        megabytes = (run.path / "model.pkl").stat().st_size / 1e6
        print(
            f"{architecture} {algorithm}: done, loss {run.read_records()[-1]['loss']:.3f}, "
            f"{trained:,} trained values, model.pkl {megabytes:.2f} MB",
            flush=True,
        )


if __name__ == "__main__":
    main(Path(sys.argv[1]))
