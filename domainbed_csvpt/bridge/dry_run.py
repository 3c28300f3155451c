"""Tries a sweep's settings, weights and data as its jobs will, and times a step of each kind."""

import io
import math
import sys
from collections.abc import Sequence
from contextlib import redirect_stdout
from dataclasses import dataclass
from typing import Any

import torch
from domainbed import algorithms
from torchvision.datasets import ImageFolder

from ..config import ALGORITHM_KEY, CLASSES_KEY, EVAL_BATCH_SIZE
from ..data.cache import ImageCache
from ..data.domains import Domain
from ..data.splits import check_splits
from ..errors import InputError, describe
from ..hardware import default_device
from ..methods.base import Method
from ..methods.registry import find_method
from ..sweep.halving import rungs_of
from ..sweep.jobs import Job
from ..training.activations import Activations, activations_for
from ..training.plan import Plan
from ..training.timing import seconds_of, seconds_to_store
from .baselines import device_for
from .feeds import dataset_digest, domain_of
from .job import job_hparams, job_plan, open_dataset
from .names import is_ours
from .settings import resolve, uses_our_backbone


@dataclass(frozen=True)
class Trial:
    """What a job would work with."""

    dataset: Any
    hparams: dict[str, Any]
    plan: Plan

    @property
    def sizes(self) -> list[int]:
        return [len(domain) for domain in self.dataset]


class DryRun:
    def __init__(self, jobs: Sequence[Job]) -> None:
        """Raises the error that a job would begin with."""
        self.datasets: dict[str, Any] = {}
        self._opened: dict[tuple[Any, ...], Any] = {}
        self._rates: dict[tuple[str, str], tuple[float, float]] = {}
        self._domains: dict[int, list[Domain]] = {}
        self._passes: set[tuple[str, int]] = set()
        self._trials = {job.folder: self._try(job) for job in jobs}

    def completed(self, jobs: Sequence[Job]) -> list[Job]:
        """With what only the datasets tell: their digests, and the steps at which to halve."""
        digests = {name: dataset_digest(dataset) for name, dataset in self.datasets.items()}
        plans = [self._trials[job.folder].plan for job in jobs]
        rungs = [
            rungs_of(p.steps, p.checkpoint_freq) if j.args.get("halving") else []
            for j, p in zip(jobs, plans, strict=True)
        ]
        if jobs[0].args.get("halving") and not any(rungs):
            raise InputError(
                "halving needs a checkpoint between the first and the last: lower checkpoint_freq"
            )
        return [
            job.model_copy(update={"data_digest": digests[job.args["dataset"]], "rungs": own})
            for job, own in zip(jobs, rungs, strict=True)
        ]

    def seconds(self, job: Job) -> float:
        """The time of the job's steps and evaluations on this device, uncompiled."""
        trial = self._trials[job.folder]
        plan, sizes = trial.plan, trial.sizes
        stored, once = self._activations(job), 0.0
        if stored is not None:
            once = self._seconds_of_the_pass(stored, trial)
            if not (stored.block or plan.data_augmentation):
                return once  # beside it, work on stored features is nothing
        kind = job.args["algorithm"], job.args["hparams"]
        if kind not in self._rates:
            self._rates[kind] = _seconds_an_image(job, trial, stored)
        training, scoring = self._rates[kind]
        trained = plan.steps * plan.batch_size * (len(sizes) - len(plan.test_envs))
        scored = sum(
            size if i in plan.test_envs else int(size * plan.holdout_fraction)
            for i, size in enumerate(sizes)
        )
        checkpoints = 1 + math.ceil((plan.steps - 1) / plan.checkpoint_freq)
        return once + trained * training + checkpoints * scored * scoring

    def disk(self, jobs: Sequence[Job]) -> int:
        """The bytes of the activations that they store."""
        found = filter(None, map(self._activations, jobs))
        return sum(
            {
                (s.maker, d.place): s.size(d) for a in found for s in a.caches for d in a.domains
            }.values()
        )

    def _activations(self, job: Job) -> Activations | None:
        trial, name = self._trials[job.folder], job.args["algorithm"]
        if not (is_ours(name) and all(isinstance(env, ImageFolder) for env in trial.dataset)):
            return None
        if id(trial.dataset) not in self._domains:
            self._domains[id(trial.dataset)] = [domain_of(env) for env in trial.dataset]
        domains = self._domains[id(trial.dataset)]
        return activations_for(
            find_method(name), *resolve(dict(trial.hparams)), domains, default_device()
        )

    def _seconds_of_the_pass(self, stored: Activations, trial: Trial) -> float:
        """It is counted for one job alone, if the cache can hold it."""
        kind, device = (stored.caches[-1].maker, id(trial.dataset)), default_device()
        if kind in self._passes and stored.size <= ImageCache.from_environment().limit:
            return 0.0
        self._passes.add(kind)
        return seconds_to_store(stored, trial.dataset.input_shape[-1], device)

    def _try(self, job: Job) -> Trial:
        name, hparams = job.args["dataset"], job_hparams(job)
        backbone, settings = resolve(hparams) if uses_our_backbone(hparams) else (None, None)
        # Listing a dataset takes long, and depends on no more than this.
        key = name, settings is None, hparams.get("image_size"), hparams.get("skip_unreadable")
        if key not in self._opened:
            # As for a stock algorithm, since a method may change the dataset's number of steps.
            told = {k: v for k, v in hparams.items() if k != ALGORITHM_KEY}
            try:
                with redirect_stdout(sys.stderr):
                    self.datasets[name] = open_dataset(job, told)
                self._opened[key] = self.datasets[name], told.get(CLASSES_KEY)
            except (OSError, RuntimeError) as error:
                raise InputError(f"can't read the dataset {name}: {describe(error)}") from error
        dataset, classes = self._opened[key]
        if backbone and settings and classes and ALGORITHM_KEY in hparams:
            hparams[CLASSES_KEY] = classes
            find_method(job.args["algorithm"]).check(backbone, classes, settings)
        if len(dataset) != len(dataset.ENVIRONMENTS):
            raise InputError(
                f"{name} has {len(dataset.ENVIRONMENTS)} domains, and its folder "
                f"{len(dataset)}: run csvpt doctor on it"
            )
        trial = Trial(dataset, hparams, job_plan(job.args, hparams, dataset))
        sizes = {
            f"{n} of {name}": size
            for n, size in zip(dataset.ENVIRONMENTS, trial.sizes, strict=True)
        }
        check_splits(
            sizes, trial.plan.holdout_fraction, trial.plan.test_envs, hparams["batch_size"]
        )
        return trial


def _seconds_an_image(job: Job, trial: Trial, stored: Activations | None) -> tuple[float, float]:
    """In training and in evaluation."""
    dataset, size, device = (
        trial.dataset,
        trial.plan.batch_size,
        device_for(algorithms.get_algorithm_class(job.args["algorithm"])),
    )
    sources = len(dataset) - len(trial.plan.test_envs)
    hparams = trial.hparams | ({"compile": False} if ALGORITHM_KEY in trial.hparams else {})
    build = algorithms.get_algorithm_class(job.args["algorithm"])
    with redirect_stdout(io.StringIO()):
        algorithm = build(dataset.input_shape, dataset.num_classes, sources, hparams).to(device)
    shape = scored = dataset.input_shape
    if stored is not None and stored.block:
        scored = stored.caches[0].row.shape
        shape = shape if trial.plan.data_augmentation and len(stored.caches) == 1 else scored
    if isinstance(method := getattr(algorithm, "method", None), Method):
        method.skip_start()
    labels = torch.arange(size, device=device) % dataset.num_classes
    batches = [(x, labels) for x in torch.randn(sources, size, *shape, device=device)]
    step = seconds_of(lambda: algorithm.update(batches), device)
    images = torch.randn(EVAL_BATCH_SIZE, *scored, device=device)
    with torch.no_grad():
        evaluation = seconds_of(lambda: algorithm.eval().predict(images), device)
    return step / (sources * size), evaluation / EVAL_BATCH_SIZE
