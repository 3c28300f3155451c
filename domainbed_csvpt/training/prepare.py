"""Lists and checks the data of `fit`, `auto` and `federate`, and describes the run."""

import hashlib
import json
import os
from collections.abc import Mapping, Sequence
from dataclasses import dataclass, replace
from pathlib import Path
from typing import Any

import numpy as np

from ..backbones import Backbone
from ..config import CLASSES_KEY, DOMAINS_KEY, HOLDOUT_FRACTION, MOST_STEPS, AnySettings, Settings
from ..data.benchmarks import BENCHMARKS
from ..data.copies import clusters_in, files_in_two_domains, groups_of
from ..data.domains import Domain, digest, merged, sizes_of
from ..data.images import Plane
from ..data.names import find_name
from ..data.pixels import thumbnails_of
from ..data.reading import check_outside, list_data, readable
from ..data.splits import Split, check_batch_size, check_splits, check_test_domains, held_out
from ..errors import InputError
from ..runs.folder import Record
from ..runs.identity import SPLIT_KEY, describe_images, method_identity, shared_images


@dataclass(frozen=True)
class RunData:
    source: Path
    domains: Sequence[Domain]
    classes: Sequence[str]
    tests: list[int]  # the indices of the domains that are only scored
    notes: Sequence[str] = ()
    shared: Sequence[int] = ()  # the domain of each test image that a source has too
    splits: Sequence[Split] = ()  # unless they are DomainBed's

    @property
    def names(self) -> list[str]:
        return [domain.name for domain in self.domains]

    @property
    def sources(self) -> list[int]:
        return [i for i in range(len(self.domains)) if i not in self.tests]

    def checked(
        self,
        settings: Settings,
        batch_size: int,
        dataset: str | None = None,
        *,
        planes: Sequence[Plane] = (),
        seed: int | None = None,
    ) -> "RunData":
        """Return the data with only readable images. This is slow, so call it last.

        `dataset` is the name that a sweep has for the data. With `seed`, the data are split by
        class and group, and not as DomainBed does.
        """
        sources = [] if dataset else self.sources
        domains, notes = readable(self.domains, self.classes, settings, planes, sources=sources)
        if seed is None:
            check_splits(sizes_of(domains), HOLDOUT_FRACTION, self.tests, batch_size)
        copies, is_public = files_in_two_domains(domains), domains[0].as_domainbed
        shared = shared_images(copies, self.tests, allowed=is_public or dataset in BENCHMARKS)
        if copies and seed is None:
            notes.append(
                f"{len(copies)} of the images are in more than one domain, which inflates the "
                f"scores, such as {' and '.join(path for _, path in copies[0])}; csvpt doctor "
                "lists them all"
            )
        data = replace(self, domains=domains, notes=notes, shared=shared)
        return data if seed is None else data._split(seed, batch_size)

    def _split(self, seed: int, batch_size: int) -> "RunData":
        """Hold out whole groups of each class. All of a test domain is scored, but for copies."""
        sizes, notes, splits = [*sizes_of(self.domains).values()], [*self.notes], []
        labels = np.concatenate([domain.labels for domain in self.domains])
        numbers = np.repeat(range(len(sizes)), sizes)
        if len(np.unique(labels[is_source := ~np.isin(numbers, self.tests)])) < 2:
            raise InputError("the training images are all of one class, and a classifier needs two")
        # The test images have no say in the split, so they are searched apart.
        thumbnails, groups = thumbnails_of(self.domains), np.array(groups_of(self.domains), object)
        own = clusters_in(thumbnails[is_source], labels[is_source], [*groups[is_source]])
        is_held, is_kept = np.zeros_like(is_source), is_source.copy()
        is_held[is_source] = held_out(labels[is_source], numbers[is_source], own, seed)
        if self.tests:
            clusters = clusters_in(thumbnails, labels, [*groups])
            is_kept |= ~np.isin(clusters, clusters[is_source])
        if not is_kept.all():
            notes.append(
                f"{(~is_kept).sum():,} test images are not scored: a copy or group is in training"
            )
        if not is_held.any():
            notes.append(
                "there are too few images or groups to hold any out: the last step is kept"
            )
        for i, name in enumerate(self.names):
            inner, outer = (np.flatnonzero(m[numbers == i]) for m in (is_kept & ~is_held, is_held))
            if i in self.tests and not len(inner):
                raise InputError(f"every image of {name} has a copy or a group in training")
            if i not in self.tests:
                check_batch_size(name, len(inner), batch_size)
            # DomainBed's records have an `out` split in every domain.
            splits.append(Split(inner, inner[::5] if i in self.tests else outer, inner[:0]))
        return replace(self, notes=notes, splits=splits)

    def with_range(self, settings: AnySettings) -> AnySettings:
        """Return the settings with the range that `checked` found for deep images."""
        found = self.domains[0].value_range
        return settings if settings.black_to_white else settings.changed(value_range=found)

    def args(self, out: Path) -> dict[str, Any]:
        split: dict[str, Any] = {}
        if self.splits:
            images = json.dumps([[s.inner.tolist(), s.outer.tolist()] for s in self.splits])
            split[SPLIT_KEY] = hashlib.sha256(images.encode()).hexdigest()[:16]
            if not any(len(self.splits[i].outer) for i in self.sources):
                split["holdout_fraction"] = 0
        return split | {
            "dataset": self.source.resolve().name,
            "data_dir": str(self.source.resolve().parent),
            "data_digest": digest(self.domains),
            **describe_images(self.domains, self.shared),
            "test_envs": self.tests,
            "output_dir": str(out),
        }


def prepare(
    data: Path,
    out: Path,
    test_domains: Sequence[str],
    columns: Mapping[str, str] | None = None,
    *,
    images: str | os.PathLike[str] | None = None,
    empty_classes: bool = False,
    **counts: int,
) -> RunData:
    """List the data and choose its test domains, without opening an image.

    A dataset's train and valid splits become one source domain, and its test split is only scored.
    """
    for name, value in counts.items():
        least, most = (
            (0, 2**32 - 1)
            if name == "seed"
            else (1, MOST_STEPS if name != "checkpoint_freq" else 2**32)
        )
        if type(value) is not int or not least <= value <= most:
            raise InputError(
                f"{name} is {value!r}, but should be a whole number from {least} to {most:,}"
            )
    domains, classes = list_data(data, columns, images=images, empty_classes=empty_classes)
    names = [domain.name for domain in domains]
    tested = {names[find_name("test domain", name, names)] for name in test_domains}
    tested |= {domain.name for domain in domains if domain.split == "test"}
    sources = [domain for domain in domains if domain.name not in tested]
    splits = [domain for domain in sources if domain.split in ("train", "valid")]
    if splits and (others := [domain.name for domain in sources if not domain.split]):
        raise InputError(
            f"{data} has {others[0]} beside the split {splits[0].name}: take it out, give it a "
            f"name such as train_2, or only score it with --test-domain {others[0]}"
        )
    if len(splits) > 1:
        source = merged(splits, str(data) if data.is_dir() else splits[0].root)
        domains = [*(domain for domain in domains if domain.name in tested), source]
    tests = [i for i, domain in enumerate(domains) if domain.name in tested]
    if domains:
        check_test_domains(tests, len(domains))
    check_outside(out, data)
    return RunData(data, domains, classes, tests)


def header_of(
    settings: Settings,
    backbone: Backbone,
    classes: Sequence[str],
    domains: Sequence[str],
    **args: Any,
) -> Record:
    """Return the `args` and `hparams` of a run's records, as DomainBed would write them."""
    args |= {"trial_seed": args["seed"], "hparams_seed": 0}
    args.setdefault("holdout_fraction", HOLDOUT_FRACTION)
    names = {CLASSES_KEY: list(classes), DOMAINS_KEY: list(domains)}
    identity = backbone.identity | method_identity(args["algorithm"])
    return {
        "args": args | {"task": "domain_generalization"},
        "hparams": settings.recorded() | names | identity,
    }
