"""One whole PACS job under the `csvpt` launcher: CLIP ViT-B/16 at the paper's defaults.

python benchmarks/full_job.py SCRATCH [STEPS] [ARCHITECTURE]

It is meant for a GPU. The weights are random, and the images are generated in PACS's number
and size. The job's step is compared with one on a batch that is on the device already. The
difference is the time spent waiting for data and augmenting it.
"""

import json
import shutil
import statistics
import sys
from functools import partial
from pathlib import Path

import torch
from step import DEVICE, build, seconds, train
from support import PACS_SIDE, PACS_SIZES, TINY, generate_images, hardware, measure, random_clip

from domainbed_csvpt.backbones import load_backbone
from domainbed_csvpt.config import STEPS
from domainbed_csvpt.runs.folder import RunFolder
from domainbed_csvpt.sweep.jobs import Job


def main(scratch: Path, steps: int, architecture: str = "ViT-B-16") -> None:
    sizes = dict.fromkeys(PACS_SIZES, 28) if architecture == TINY else PACS_SIZES
    data = generate_images(scratch / f"{architecture}-data/PACS", sizes, PACS_SIDE).parent
    name, out = random_clip(architecture, scratch), scratch / "job"
    job = Job.from_command("python -m domainbed.scripts.train --algorithm CSVPT --dataset PACS")
    job.args |= {"data_dir": str(data), "output_dir": str(out), "steps": steps}
    job.args |= {"hparams": json.dumps({"backbone": name})}
    print(hardware())
    for old in (out, scratch / "cache"):
        shutil.rmtree(old, ignore_errors=True)
    arguments = ["-m", "domainbed_csvpt.cli", "resume", job.write()]
    elapsed, peak = measure(arguments, scratch / "job.log", CSVPT_CACHE=scratch / "cache")
    records = RunFolder(out).read_records()
    memory = f"{peak:.1f} GB resident, {records[-1]['mem_gb']:.1f} GB on the GPU"
    print(f"a job of {steps} steps, from an empty cache: {elapsed:.0f} s, {memory}", flush=True)
    if "uncompiled" in (log := (scratch / "job.log").read_text()):
        sys.exit(log)

    backbone = load_backbone(name)
    method = build(backbone, {"total_steps": steps, "n_source_domains": 3})
    x = torch.randn(48, 3, *[backbone.image_size] * 2, device=DEVICE)
    y = torch.arange(48, device=DEVICE) % 7
    alone = min(seconds(partial(train, method, x, y)) for _ in range(3))
    in_loop = statistics.median(record["step_time"] for record in records[1:])
    print(f"a step: {1e3 * in_loop:.1f} ms in the loop, {1e3 * alone:.1f} ms without data")
    print(f"Data takes {1 - alone / in_loop:.1%} of a step. The goal on a GPU is under 5%.")


if __name__ == "__main__":
    main(Path(sys.argv[1]), int(sys.argv[2]) if sys.argv[2:] else STEPS, *sys.argv[3:])
