"""One sweep under stock DomainBed's `local` launcher on the reference path, and under `csvpt`.

python benchmarks/sweep.py SCRATCH [DATA]

CSVPT, 4 test domains, 2 settings, 50 steps of 8 images a domain, at 112 px. With DATA, which
holds PACS/, the backbone is DINOv2-S. Without it, it runs offline: on the same architecture with
random weights, and 1,120 generated images. The image cache starts empty.
"""

import json
import shutil
import sys
from pathlib import Path

import timm
from support import PACS_SIDE, PACS_SIZES, generate_images, hardware, measure
from timm.models._hub import save_for_hf

SIDES = {"csvpt": {}, "local": {"reference": True, "precision": "fp32", "compile": False}}


def offline_inputs(scratch: Path) -> tuple[Path, str]:
    generate_images(scratch / "data/PACS", dict.fromkeys(PACS_SIZES, 280), PACS_SIDE)
    model = timm.create_model("vit_small_patch14_dinov2")
    save_for_hf(model, scratch / "dinov2", safe_serialization=True)
    return scratch / "data", f"timm:{scratch / 'dinov2'}"


def main(scratch: Path, given: Path | None) -> None:
    scratch.mkdir(parents=True, exist_ok=True)
    data, backbone = (given, "hf:facebook/dinov2-small") if given else offline_inputs(scratch)
    print(f"{hardware()}; {backbone} on {data}")
    seconds = {}
    for launcher, more in SIDES.items():
        out = scratch / launcher
        for old in (out, scratch / "cache"):
            shutil.rmtree(old, ignore_errors=True)
        hparams = {"backbone": backbone, "image_size": 112, "batch_size": 8} | more
        arguments = [
            *("-m", "domainbed.scripts.sweep", "launch", "--algorithms", "CSVPT"),
            *("--datasets", "PACS", "--data_dir", data, "--output_dir", out),
            *("--command_launcher", launcher, "--single_test_envs", "--n_hparams", 2),
            *("--n_trials", 1, "--steps", 50, "--skip_confirmation"),
            *("--hparams", json.dumps(hparams)),
        ]
        log = scratch / f"{launcher}.log"
        seconds[launcher], peak = measure(arguments, log, CSVPT_CACHE=scratch / "cache")
        if len(list(out.glob("*/done"))) != 8:
            sys.exit(f"some jobs failed: see {log}")
        print(f"{launcher}: {seconds[launcher]:.0f} s, peak memory {peak:.2f} GB", flush=True)
    print(f"ratio: {seconds['local'] / seconds['csvpt']:.2f}x")


if __name__ == "__main__":
    main(Path(sys.argv[1]), Path(sys.argv[2]) if sys.argv[2:] else None)
