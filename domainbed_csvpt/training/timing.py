"""Predicts how long work will take on this device, by timing a little of it."""

import math
import time
from collections.abc import Callable, Sequence
from functools import partial
from typing import Any

import torch
from timm.models.vision_transformer import Block

from ..backbones import Backbone
from ..config import EVAL_BATCH_SIZE, Settings
from ..hardware import default_device, resolve_precision, run_in
from ..methods.base import Method
from ..methods.registry import built_in
from .activations import Activations, activations_for
from .plan import Plan
from .prepare import RunData

_LONG_SECONDS = 1.0  # work that takes longer is timed once, without a warm-up
_CPU_IMAGES = 4  # enough to keep a processor busy


def seconds_of(work: Callable[[], object], device: torch.device) -> float:
    def once() -> float:
        began = time.perf_counter()
        work()
        if device.type != "cpu":
            torch.accelerator.synchronize()
        return time.perf_counter() - began

    first = once()
    if first > _LONG_SECONDS and device.type == "cpu":
        return first
    return (once() + once()) / 2  # two, because some algorithms alternate two kinds of step


@torch.no_grad()
def seconds_to_encode(stored: Activations) -> float:
    """Return the seconds that one image takes in the frozen blocks."""
    side, encoder = stored.backbone.image_size, stored.encoder
    x = torch.zeros(_batch_size(stored.device), 3, side, side, device=stored.device)
    work = (
        partial(encoder.input_of, stored.block, x) if stored.block else partial(encoder, x, False)
    )
    return seconds_of(work, stored.device) / len(x)


@torch.no_grad()
def seconds_without_weights(tokens: int, width: int, settings: Settings) -> float:
    """Return the seconds that one image takes in a ViT of 12 blocks, from one random block."""
    device = default_device()
    with torch.random.fork_rng(devices=[]):
        block, x = Block(width, width // 64), torch.randn(_batch_size(device), tokens, width)
    work = partial(run_in, resolve_precision(settings.precision, device), block.to(device))
    return 12 * seconds_of(partial(work, x.to(device)), device) / len(x)


def seconds_to_store(stored: Activations | None) -> float:
    """Return the seconds to compute the rows that the store lacks."""
    return lacking * seconds_to_encode(stored) if stored and (lacking := stored.lacking()) else 0.0


def seconds_an_image(
    algorithm: Any,
    shape: Sequence[int],
    stored: Activations | None,
    plan: Plan,
    labels: torch.Tensor,
) -> tuple[float, float]:
    """Return the seconds that one image of this shape takes in training and in scoring.

    `labels` is [source domains, batch size], on the algorithm's device.
    """
    scored, device = stored.shape if stored else shape, labels.device
    trained = shape if plan.data_augmentation and not (stored and stored.views) else scored
    images = torch.randn(_batch_size(device), *scored).to(device)
    with torch.no_grad():
        scoring = seconds_of(lambda: algorithm.eval().predict(images), device)
    if isinstance(method := getattr(algorithm.train(), "method", algorithm), Method):
        method.skip_start()
    batches = list(zip(torch.randn(*labels.shape, *trained).to(device), labels, strict=True))
    step = seconds_of(lambda: algorithm.update(batches), device)
    return step / labels.numel(), scoring / len(images)


def seconds_to_train(plan: Plan, sizes: Sequence[int], training: float, scoring: float) -> float:
    """Return the seconds of a run's steps and scorings, given those of one image in each."""
    trained = plan.steps * plan.batch_size * (len(sizes) - len(plan.test_envs))
    whole = range(len(sizes)) if plan.score_training_images else plan.test_envs
    scored = sum(n if i in whole else int(n * plan.holdout_fraction) for i, n in enumerate(sizes))
    checkpoints = plan.is_checkpoint(0) + math.ceil((plan.steps - 1) / plan.checkpoint_freq)
    return trained * training + checkpoints * scored * scoring


def seconds_to_fit(
    kind: type[Method], backbone: Backbone, settings: Any, data: RunData, plan: Plan
) -> float | None:
    """Return the seconds of `fit` on the CPU. For a user's method, its built-in base is timed."""
    ours: list[Any] = [base for base in kind.__mro__ if base in built_in().values()]
    if not ours:
        return None
    stored = activations_for(ours[0], backbone, settings, data.domains, torch.device("cpu"))
    labels = torch.arange(_CPU_IMAGES)[None] % len(data.classes)
    with torch.random.fork_rng(devices=[]):
        method = ours[0].for_new_run(
            backbone, data.classes, settings.changed(compile=False, n_source_domains=None)
        )
        rates = seconds_an_image(method, (3, *[backbone.image_size] * 2), stored, plan, labels)
    sizes = [len(domain.paths) for domain in data.domains]
    return seconds_to_store(stored) + seconds_to_train(plan, sizes, *rates)


def _batch_size(device: torch.device) -> int:
    return _CPU_IMAGES if device.type == "cpu" else EVAL_BATCH_SIZE
