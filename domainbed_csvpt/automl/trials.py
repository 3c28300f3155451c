"""Trains one recipe on some of the images, in a run folder of its own, so that it resumes."""

from collections.abc import Callable
from dataclasses import dataclass
from typing import Any

import numpy as np
import torch
from safetensors import SafetensorError
from safetensors.torch import load_file, save
from torch import Tensor

from ..backbones import Backbone
from ..data.feeds import Feed, ImageFeed
from ..data.splits import Indices
from ..errors import InputError
from ..files import write_whole
from ..hardware import default_device
from ..methods.base import Method
from ..runs.folder import RunFolder
from ..training.activations import ActivationFeed, Activations, with_activations
from ..training.evaluate import check_finite, evaluate
from ..training.loop import Loop
from ..training.plan import Plan
from ..training.prepare import RunData, header_of
from .pool import Pool, PooledSchedule
from .request import AutoOptions

WORK = ".auto"  # in the run folder, until the run is done
_LOGITS = "logits.safetensors"
_CHECKPOINT_FREQ = 100


@dataclass(frozen=True)
class Recipe:
    name: str
    kind: type[Method]
    settings: Any
    steps: int = 1


class Workshop:
    """What all trials share. Making it is the one pass that every method needs."""

    def __init__(self, request: AutoOptions, data: RunData, backbone: Backbone) -> None:
        self.request, self.data, self.backbone = request, data, backbone
        self.pool, self.device = Pool(data.domains), default_device()
        self.sources = np.flatnonzero(~np.isin(self.pool.owners, data.tests))
        settings = request.settings(Method)
        self._images = ImageFeed(
            data.domains, backbone.image_size, self.device, settings.augmentations
        )
        stored = Activations(data.domains, backbone, settings, self.device)
        rows = np.concatenate([stored.rows(i) for i in range(len(data.domains))])
        self.features = torch.from_numpy(rows).to(self.device)
        self._on_features = ActivationFeed(self._images, stored)

    def folder(self, recipe: Recipe, part: str) -> RunFolder:
        return RunFolder(self.request.out / WORK / f"{recipe.name}, {part}")

    def has_tried(self, recipe: Recipe, part: str) -> bool:
        return (self.folder(recipe, part).path / _LOGITS).exists()

    def trial(
        self,
        recipe: Recipe,
        part: str,
        trained: Indices,
        scored: Indices,
        on_step: Callable[[int], object],
    ) -> Tensor:
        """The logits of `scored`."""
        run = self.folder(recipe, part)
        if self.has_tried(recipe, part):
            try:
                return load_file(run.path / _LOGITS)["logits"]
            except SafetensorError as error:
                raise InputError(f"{run.path} is damaged: delete that folder") from error
        data, seed, kind = self.data, self.request.seed, recipe.kind
        settings = recipe.settings.with_steps(recipe.steps)
        args = data.args(self.request.out) | {"algorithm": kind.__name__, "seed": seed}
        args |= {"steps": recipe.steps, "checkpoint_freq": _CHECKPOINT_FREQ}
        header = header_of(settings, self.backbone, data.classes, data.names, **args)
        header["args"]["holdout_fraction"] = 0
        plan = Plan.of(header["args"], header["hparams"], as_domainbed=False)
        schedule, feed = PooledSchedule(plan, self.pool, trained, self.features), self._feed(recipe)
        with run.claimed(), torch.random.fork_rng(devices=[]):
            torch.default_generator.manual_seed(seed)
            method = kind.for_new_run(self.backbone, data.classes, settings)
            Loop(method, feed, plan, run, header, schedule).train(on_step)
            logits = torch.zeros(0, len(data.classes))
            if len(scored):
                batches = evaluate(method.eval().predict, feed.batches(self.pool.plain(scored)))
                logits = torch.cat([batch for batch, _ in batches]).float().cpu()
            check_finite(logits, "a prediction")
            write_whole(run.path / _LOGITS, save({"logits": logits}))
        return logits

    def _feed(self, recipe: Recipe) -> Feed:
        if recipe.kind.takes_features():
            return self._on_features
        return with_activations(self._images, recipe.kind, self.backbone, recipe.settings)
