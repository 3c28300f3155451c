"""A training step of CSVPTPlus against one of CSVPT, on CLIP ViT-B/16 with random weights.

python benchmarks/plus.py SCRATCH [ROUNDS]

The two take turns, and the figure is the median of the rounds' ratios.
"""

import statistics
import sys
from functools import partial
from pathlib import Path

import torch
from step import BATCH, DEVICE, seconds, train
from support import hardware, random_clip

from domainbed_csvpt.backbones import load_backbone
from domainbed_csvpt.config import STEPS
from domainbed_csvpt.methods.registry import find_method
from domainbed_csvpt.methods.settings import configure

N_CLASSES = 345  # DomainNet's, which has the largest head


def main(scratch: Path, rounds: int) -> None:
    backbone = load_backbone(random_clip("ViT-B-16", scratch))
    classes = [f"thing number {number}" for number in range(N_CLASSES)]
    torch.manual_seed(0)
    x, y = torch.randn(BATCH, 3, 224, 224, device=DEVICE), torch.arange(BATCH, device=DEVICE)
    print(hardware())
    steps = []
    for name in ("CSVPT", "CSVPTPlus"):
        kind = find_method(name)
        given = {"total_steps": STEPS, "templates": ["{}"], "averaging": name == "CSVPTPlus"}
        settings = backbone.resolve(configure(kind, given))
        method = kind.for_new_run(backbone, classes, settings).to(DEVICE)
        trained = sum(p.numel() for p in method.model.parameters())
        frozen = sum(p.numel() for p in backbone.model.parameters())
        print(f"{name} trains {trained:,} values, {trained / frozen:.2%} of the image tower's")
        steps.append(partial(train, method, x, y))
        seconds(steps[-1])
    ratios = [seconds(steps[1]) / seconds(steps[0]) for _ in range(rounds)]
    spread = f"{min(ratios):.2f} to {max(ratios):.2f}"
    print(
        f"a step of {BATCH} images takes {statistics.median(ratios):.2f} times as long ({spread})"
    )


if __name__ == "__main__":
    main(Path(sys.argv[1]), int(sys.argv[2]) if sys.argv[2:] else 5)
