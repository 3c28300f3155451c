"""Trains prompts in all the blocks, for as many steps as the time allows."""

import math
import time
from contextlib import closing
from typing import Any

import numpy as np
import torch

from ..data.domains import Domain
from ..data.feeds import BatchRequest, ImageFeed
from ..data.splits import Indices
from ..display import progress_bar
from ..errors import RunError
from ..features.sampling import balanced_weights
from ..hardware import default_device
from ..methods.base import Method
from ..runs.folder import RunFolder

FEWEST_STEPS, _MOST_STEPS, _MOST_EPOCHS = 40, 5000, 20
_WARM_UP = 0.05
_CHECKPOINT_SECONDS = 60


def most_steps(images: int, batch_size: int) -> int:
    return min(max(_MOST_EPOCHS * images // batch_size, 2 * FEWEST_STEPS), _MOST_STEPS)


def train(
    method: Method, files: Domain, images: Indices, seconds: float, run: RunFolder, seed: int
) -> int:
    """Train on class-balanced batches of `images`, and return the number of steps.

    The learning rate follows a cosine over the seconds or over `most_steps`, whichever end first.
    It goes on from the checkpoint in `run`, if there is one.
    """
    settings, optimizer = method.settings, method.optimizer
    rates = [group.setdefault("initial_lr", group["lr"]) for group in optimizer.param_groups]
    state: dict[str, Any] = run.read_checkpoint() or {"step": 0, "progress": 0.0}
    if "model" in state:
        method.model.load_state_dict(state["model"])
        optimizer.load_state_dict(state["optimizer"])
        method.skip_start()
    steps, weights = most_steps(len(images), settings.batch_size), None
    if settings.class_balanced:
        weights = balanced_weights(files.labels[images]) / len(set(files.labels[images]))

    def request(step: int) -> BatchRequest:
        batch = np.random.default_rng((seed, step)).choice(images, settings.batch_size, p=weights)
        return BatchRequest([(0, batch)], settings.data_augmentation, (seed, 1, step))

    feed = ImageFeed(
        [files], method.backbone.image_size, default_device(), settings.augmentations, cached=False
    )
    step, start = state["step"], (progress := state["progress"])
    began = saved = time.monotonic()
    batches: Any = feed.batches(map(request, range(step, steps) if progress < 1 else ()))
    run.path.mkdir(parents=True, exist_ok=True)
    with closing(batches), progress_bar(batches, desc="Training prompts", unit="step") as bar:
        for batch in bar:
            scale = min(progress / _WARM_UP + 0.1, (1 + math.cos(math.pi * progress)) / 2)
            for group, rate in zip(optimizer.param_groups, rates, strict=True):
                group["lr"] = rate * scale
            if not torch.isfinite(method.train().update([batch])["loss"]):
                raise RunError(f"its loss was not finite at step {step}")
            step, now = step + 1, time.monotonic()
            progress = max(step / steps, start + (1 - start) * (now - began) / max(seconds, 1e-3))
            if progress >= 1 or now - saved > _CHECKPOINT_SECONDS:
                tensors = {"model": method.model.state_dict(), "optimizer": optimizer.state_dict()}
                run.write_checkpoint({"step": step, "progress": progress, **tensors})
                saved = now
            if progress >= 1:
                break
    method.eval()
    return step
