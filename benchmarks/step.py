"""A training step and an evaluation batch of deep CSVPT on CLIP ViT-B/16, with random weights.

python benchmarks/step.py SCRATCH [ROUNDS] [ARCHITECTURE]

Gains are over what a user would write: hooks on the library's model, under autocast where the
device has 16 bits. The paths take turns, and each figure is the median over the rounds.
"""

import statistics
import sys
import time
from collections.abc import Callable
from functools import partial
from pathlib import Path
from typing import Any

import torch
from support import TINY, hardware, random_clip
from torch import Tensor
from torch.nn import functional as F

from domainbed_csvpt.backbones import Backbone, load_backbone
from domainbed_csvpt.config import EVAL_BATCH_SIZE
from domainbed_csvpt.hardware import DTYPES, default_device, resolve_precision
from domainbed_csvpt.methods.base import Method
from domainbed_csvpt.methods.csvpt import CSVPT
from domainbed_csvpt.methods.csvpt_fast import CSVPTFast
from domainbed_csvpt.methods.settings import configure

DEVICE = default_device()
BATCH = 12 if DEVICE.type == "cpu" else 48
REPEATS = 1 if DEVICE.type == "cpu" else 20
LATE = "CSVPTFast on stored activations"
PATHS: dict[str, dict[str, Any]] = {
    "hooks": {"reference": True, "compile": False},
    "hooks in fp32": {"reference": True, "precision": "fp32", "compile": False},
    "fast": {"compile": False},
    "fast, compiled": {"compile": True},
}


def build(backbone: Backbone, given: dict[str, Any]) -> Method:
    torch.manual_seed(0)
    method = CSVPT(backbone, "abcdefg", backbone.resolve(configure(CSVPT, given)))
    for parameter in method.parameters():
        torch.nn.init.normal_(parameter, std=0.02)
    return method.to(DEVICE)


def seconds(work: Callable[[], object]) -> float:
    torch.get_device_module(DEVICE).synchronize()
    began = time.perf_counter()
    for _ in range(REPEATS):
        work()
    torch.get_device_module(DEVICE).synchronize()
    return (time.perf_counter() - began) / REPEATS


def train(method: Method, x: Tensor, y: Tensor) -> None:
    method.train().update([(x, y)])


@torch.no_grad()
def evaluate(method: Method, x: Tensor) -> None:
    method.eval().predict(x)


def needed_operations(backbone: Backbone, n_prompts: int) -> float:
    """The matrix work of one training image that can't be skipped. Skipped work earns nothing."""
    vit = backbone.vit
    width, keys, total = vit.width, vit.tokens + n_prompts, 0
    for layer in range(len(vit.blocks)):
        queries = 1 if layer == len(vit.blocks) - 1 else vit.tokens
        linear = 2 * width**2 * (10 * queries + 2 * keys)
        attention = 4 * queries * keys * width
        total += 2 * linear + 3 * attention  # frozen weights need no gradient
    return total - 2 * width**2 * 3 * vit.tokens  # nor do the first block's image tokens


def fp32_errors(backbone: Backbone, x: Tensor, y: Tensor) -> str:
    results = []
    for settings in (PATHS["hooks in fp32"], {"precision": "fp32", "compile": False}):
        method = build(backbone, settings)
        logits = method.predict(x)
        gradients = torch.autograd.grad(F.cross_entropy(logits, y), list(method.parameters()))
        results.append((logits.detach(), torch.cat([part.flatten() for part in gradients])))
    errors = [(ours - wanted).abs().max() for wanted, ours in zip(*results, strict=True)]
    return "outputs {:.0e}, gradients {:.0e}".format(*errors)


def main(scratch: Path, rounds: str = "5", architecture: str = "ViT-B-16") -> None:
    backbone = load_backbone(random_clip(architecture, scratch))
    x = torch.randn(EVAL_BATCH_SIZE, 3, *[backbone.image_size] * 2, device=DEVICE)
    y = torch.arange(BATCH, device=DEVICE) % 7
    print(hardware())
    print("largest fp32 difference from the reference:", fp32_errors(backbone, x[:2], y[:2]))

    side = 64 if architecture == TINY else 4096 if DEVICE.type == "cpu" else 8192
    dtype = DTYPES[resolve_precision("auto", DEVICE)]
    matrix = torch.randn(side, side, device=DEVICE, dtype=dtype)
    work: dict[tuple[str, str], Callable[[], object]] = {("", "matmul"): lambda: matrix @ matrix}
    methods = {path: build(backbone, settings) for path, settings in PATHS.items()}
    work |= {(p, "train"): partial(train, m, x[:BATCH], y) for p, m in methods.items()}
    work |= {(p, "evaluate"): partial(evaluate, m, x) for p, m in methods.items()}
    late = CSVPTFast(backbone, "abcdefg", configure(CSVPTFast, {"compile": False})).to(DEVICE)
    late.skip_start()
    stored = torch.randn(len(x), backbone.vit.tokens, backbone.vit.width, device=DEVICE)
    work[LATE, "train"] = partial(train, late, stored[:BATCH], y)
    work[LATE, "evaluate"] = partial(evaluate, late, stored)
    first = {key: seconds(call) * REPEATS for key, call in work.items()}
    timings = [{key: seconds(call) for key, call in work.items()} for _ in range(int(rounds))]

    def gain(path: str, task: str) -> str:
        ratios = [timing["hooks", task] / timing[path, task] for timing in timings]
        return f"{statistics.median(ratios):.2f}x ({min(ratios):.2f} to {max(ratios):.2f})"

    median = {key: statistics.median(timing[key] for timing in timings) for key in work}
    rate = 2 * side**3 / median["", "matmul"]
    needed = BATCH * needed_operations(backbone, configure(CSVPT, {}).n_prompts)
    print(f"matrix-multiply rate: {rate / 1e9:.0f} GFLOP/s; {rounds} rounds")
    print(f"{LATE}: step {gain(LATE, 'train')}; evaluating {gain(LATE, 'evaluate')}")
    for path in PATHS:
        print(
            f"{path}: step of {BATCH} images {median[path, 'train']:.3f} s, {gain(path, 'train')}, "
            f"{needed / median[path, 'train'] / rate:.0%} of the rate; "
            f"evaluating {EVAL_BATCH_SIZE} {median[path, 'evaluate']:.3f} s, "
            f"{gain(path, 'evaluate')}; "
            f"warm-up {first[path, 'train'] + first[path, 'evaluate']:.0f} s"
        )
    print("The goals for a compiled step on a GPU are 2x, and 45% of the rate.")


if __name__ == "__main__":
    main(Path(sys.argv[1]), *sys.argv[2:])
