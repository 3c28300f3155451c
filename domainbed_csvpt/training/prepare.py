"""Lists and checks the data of `fit`, `auto` and `federate`, and describes the run."""

import os
from collections.abc import Mapping, Sequence
from dataclasses import dataclass, replace
from pathlib import Path
from typing import Any

from ..backbones import Backbone
from ..config import CLASSES_KEY, DOMAINS_KEY, HOLDOUT_FRACTION, MOST_STEPS, Settings
from ..data.benchmarks import BENCHMARKS
from ..data.checks import files_in_two_domains, shared_images
from ..data.domains import Domain, digest, merged, sizes_of
from ..data.names import find_name
from ..data.reading import check_outside, list_data, readable
from ..data.splits import check_splits, check_test_domains
from ..errors import InputError
from ..runs.folder import Record
from ..runs.identity import describe_images, method_identity


@dataclass(frozen=True)
class RunData:
    source: Path
    domains: Sequence[Domain]
    classes: Sequence[str]
    tests: list[int]  # the indices of the domains that are only scored
    notes: Sequence[str] = ()
    shared: Sequence[int] = ()  # the domain of each test image that a source has too

    @property
    def names(self) -> list[str]:
        return [domain.name for domain in self.domains]

    def checked(self, settings: Settings, batch_size: int, dataset: str | None = None) -> "RunData":
        """Return the data with only readable images. This is slow, so call it last.

        `dataset` is the name that a sweep has for the data.
        """
        domains, notes = readable(self.domains, self.classes, settings)
        check_splits(sizes_of(domains), HOLDOUT_FRACTION, self.tests, batch_size)
        copies, is_public = files_in_two_domains(domains), domains[0].as_domainbed
        shared = shared_images(copies, self.tests, allowed=is_public or dataset in BENCHMARKS)
        if copies:
            notes.append(
                f"{len(copies)} of the images are in more than one domain, which inflates the "
                f"scores, such as {' and '.join(path for _, path in copies[0])}; csvpt doctor "
                "lists them all"
            )
        return replace(self, domains=domains, notes=notes, shared=shared)

    def args(self, out: Path) -> dict[str, Any]:
        return {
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
    splits = [domain for domain in sources if domain.split]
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
    args |= {"trial_seed": args["seed"], "hparams_seed": 0, "holdout_fraction": HOLDOUT_FRACTION}
    names = {CLASSES_KEY: list(classes), DOMAINS_KEY: list(domains)}
    identity = backbone.identity | method_identity(args["algorithm"])
    return {
        "args": args | {"task": "domain_generalization"},
        "hparams": settings.recorded() | names | identity,
    }
