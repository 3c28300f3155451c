"""Checks a sweep's settings, weights and data as its jobs will, and predicts their time."""

import io
import sys
from collections.abc import Sequence
from contextlib import redirect_stdout
from dataclasses import dataclass
from typing import Any

import torch
from domainbed import algorithms
from torchvision.datasets import ImageFolder

from ..config import ALGORITHM_KEY, CLASSES_KEY
from ..data.cache import ImageCache
from ..data.domains import Domain
from ..data.splits import check_splits
from ..errors import InputError, describe
from ..hardware import default_device
from ..methods.registry import find_method
from ..sweep.halving import rungs_of, searches
from ..sweep.jobs import Job
from ..training.activations import Activations, activations_for
from ..training.plan import Plan
from ..training.timing import seconds_an_image, seconds_to_store, seconds_to_train
from .baselines import device_for
from .feeds import dataset_digest, describe_dataset, domain_of
from .image_folders import benchmark_of
from .job import job_hparams, job_plan, open_dataset
from .names import is_ours
from .settings import resolve, uses_our_backbone


@dataclass(frozen=True)
class PreparedJob:
    """The dataset, settings and plan that a job would use."""

    dataset: Any
    hparams: dict[str, Any]
    plan: Plan

    @property
    def sizes(self) -> list[int]:
        return [len(domain) for domain in self.dataset]


class DryRun:
    def __init__(self, jobs: Sequence[Job]) -> None:
        """Raise any error that a job would meet at its start."""
        self.datasets: dict[str, Any] = {}
        self._opened: dict[tuple[Any, ...], Any] = {}
        self._rates: dict[tuple[str, str], tuple[float, float]] = {}
        self._domains: dict[int, list[Domain]] = {}
        self._passes: set[tuple[str, int, int]] = set()
        self._without_leaks: set[tuple[int, ...]] = set()
        self._prepared = {job.folder: self._prepare(job) for job in jobs}

    def completed(self, jobs: Sequence[Job]) -> list[Job]:
        """Return the jobs with their datasets' digests and the steps at which to halve."""
        digests = {id(dataset): dataset_digest(dataset) for dataset, _ in self._opened.values()}
        plans = [self._prepared[job.folder].plan for job in jobs]
        rungs = [
            rungs_of(p.steps, p.checkpoint_freq) if j.args.get("halving") else []
            for j, p in zip(jobs, plans, strict=True)
        ]
        if jobs[0].args.get("halving") and not any(rungs):
            raise InputError(
                "halving needs a checkpoint between the first and the last: lower checkpoint_freq"
            )
        found = [digests[id(self._prepared[job.folder].dataset)] for job in jobs]
        jobs = [
            job.model_copy(update={"data_digest": digest, "rungs": own})
            for job, digest, own in zip(jobs, found, rungs, strict=True)
        ]
        for search in searches((job.folder, job) for job in jobs).values():
            for job in search.values():
                job.n_draws = len(search)
        return jobs

    def seconds(self, job: Job) -> float:
        """Return the time of the job's steps and evaluations on this device, uncompiled."""
        prepared = self._prepared[job.folder]
        stored, once = self._activations(job), 0.0
        if stored is not None:
            once = self._seconds_of_the_pass(stored, prepared)
            if not (stored.block or prepared.plan.data_augmentation):
                return once  # work on stored features takes almost no time
        kind = job.args["algorithm"], job.args["hparams"]
        if kind not in self._rates:
            self._rates[kind] = _seconds_an_image(job, prepared, stored)
        return once + seconds_to_train(prepared.plan, prepared.sizes, *self._rates[kind])

    def disk(self, jobs: Sequence[Job]) -> int:
        """Return the bytes of the activations that the jobs store."""
        found = filter(None, map(self._activations, jobs))
        sizes = {(a.function, a.views, d.place): a.size_of(d) for a in found for d in a.domains}
        return sum(sizes.values())

    def _activations(self, job: Job) -> Activations | None:
        prepared, name = self._prepared[job.folder], job.args["algorithm"]
        if not (is_ours(name) and all(isinstance(env, ImageFolder) for env in prepared.dataset)):
            return None
        if id(prepared.dataset) not in self._domains:
            self._domains[id(prepared.dataset)] = [domain_of(env) for env in prepared.dataset]
        domains = self._domains[id(prepared.dataset)]
        return activations_for(
            find_method(name), *resolve(dict(prepared.hparams)), domains, default_device()
        )

    def _seconds_of_the_pass(self, stored: Activations, prepared: PreparedJob) -> float:
        """Return the time to store the activations. If the cache holds them, one job pays it."""
        kind = stored.function, stored.views, id(prepared.dataset)
        if kind in self._passes and stored.size <= ImageCache.from_environment().limit:
            return 0.0
        self._passes.add(kind)
        return seconds_to_store(stored)

    def _prepare(self, job: Job) -> PreparedJob:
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
        prepared = PreparedJob(dataset, hparams, job_plan(job.args, hparams, dataset))
        sizes = {
            f"{n} of {name}": size
            for n, size in zip(dataset.ENVIRONMENTS, prepared.sizes, strict=True)
        }
        check_splits(
            sizes, prepared.plan.holdout_fraction, prepared.plan.test_envs, hparams["batch_size"]
        )
        if (place := (id(dataset), *prepared.plan.test_envs)) not in self._without_leaks:
            if not benchmark_of(dataset):
                describe_dataset(dataset, prepared.plan.test_envs)
            self._without_leaks.add(place)
        return prepared


def _seconds_an_image(
    job: Job, prepared: PreparedJob, stored: Activations | None
) -> tuple[float, float]:
    """Build the job's algorithm, and time it in training and in scoring."""
    dataset, plan = prepared.dataset, prepared.plan
    build = algorithms.get_algorithm_class(job.args["algorithm"])
    sources, device = len(dataset) - len(plan.test_envs), device_for(build)
    hparams = prepared.hparams | ({"compile": False} if ALGORITHM_KEY in prepared.hparams else {})
    with redirect_stdout(io.StringIO()):
        algorithm = build(dataset.input_shape, dataset.num_classes, sources, hparams).to(device)
    labels = torch.arange(plan.batch_size, device=device).repeat(sources, 1) % dataset.num_classes
    stored = stored if stored and stored.block else None
    return seconds_an_image(algorithm, dataset.input_shape, stored, plan, labels)
