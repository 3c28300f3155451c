"""How long work will take on this device, from a little of it."""

import math
import time
from collections.abc import Callable, Sequence
from functools import partial
from typing import Any

import torch

from ..backbones import Backbone
from ..config import EVAL_BATCH_SIZE
from ..methods.base import Method
from ..methods.registry import built_in
from .activations import Activations, activations_for
from .plan import Plan
from .prepare import RunData

_LONG_SECONDS = 1.0  # work that takes longer is not repeated to time it warm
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


def images_to_time(device: torch.device) -> int:
    return _CPU_IMAGES if device.type == "cpu" else EVAL_BATCH_SIZE


def seconds_to_store(stored: Activations, size: int, device: torch.device) -> float:
    """For those of the images that the store lacks, in batches as it computes them."""
    if not (lacking := stored.lacking()):
        return 0.0
    images = torch.zeros(2 * images_to_time(device), 3, size, size, device=device)
    work = (
        partial(stored.encoder.input_of, stored.block, images)
        if stored.block
        else partial(stored.encoder, images, False)
    )
    with torch.no_grad():
        return lacking * seconds_of(work, device) / len(images)


def seconds_an_image(
    kind: type[Method],
    backbone: Backbone,
    classes: Sequence[str],
    settings: Any,
    stored: Activations | None,
    device: torch.device,
    count: int,
) -> tuple[float, float]:
    """In training and in scoring, in batches of `count`."""
    trained = scored = (3, backbone.image_size, backbone.image_size)
    if stored is not None:
        scored = stored.caches[0].row.shape
        trained = trained if settings.data_augmentation and len(stored.caches) == 1 else scored
    with torch.random.fork_rng(devices=[]):
        method = kind(backbone, classes, settings.changed(compile=False)).to(device)
        x, z = (torch.randn(count, *shape).to(device) for shape in (trained, scored))
        with torch.no_grad():
            scoring = seconds_of(lambda: method.predict(z), device)
        method.skip_start()
        batch = x, torch.arange(count, device=device) % len(classes)
        return seconds_of(lambda: method.update([batch]), device) / count, scoring / count


def seconds_to_fit(
    kind: type[Method], backbone: Backbone, settings: Any, data: RunData, plan: Plan
) -> float | None:
    """On the CPU. A user's code is not run for it: what that builds on is timed, if anything."""
    if not (ours := [base for base in kind.__mro__ if base in built_in().values()]):
        return None
    device, sources = torch.device("cpu"), len(data.domains) - len(data.tests)
    stored = activations_for(ours[0], backbone, settings, data.domains, device)
    once = seconds_to_store(stored, backbone.image_size, device) if stored else 0.0
    count = min(sources * plan.batch_size, _CPU_IMAGES)
    training, scoring = seconds_an_image(
        ours[0], backbone, data.classes, settings, stored, device, count
    )
    checkpoints = 1 + math.ceil((plan.steps - 1) / plan.checkpoint_freq)
    scored = checkpoints * sum(len(domain.paths) for domain in data.domains)
    return once + plan.steps * sources * plan.batch_size * training + scored * scoring
