"""What a user asked of `fit` or `federate` -> one description of the run, checked."""

from collections.abc import Mapping, Sequence
from dataclasses import dataclass, replace
from pathlib import Path
from typing import Any

from ..backbones import Backbone
from ..config import CLASSES_KEY, DOMAINS_KEY, HOLDOUT_FRACTION, MOST_STEPS, Settings
from ..data.checks import files_in_two_domains
from ..data.domains import Domain, digest, sizes_of
from ..data.names import find_name
from ..data.reading import check_outside, list_data, readable
from ..data.splits import check_splits, check_test_domains
from ..errors import InputError
from ..runs.folder import Record


@dataclass(frozen=True)
class RunData:
    source: Path
    domains: Sequence[Domain]
    classes: Sequence[str]
    tests: list[int]
    notes: Sequence[str] = ()

    @property
    def names(self) -> list[str]:
        return [domain.name for domain in self.domains]

    def checked(self, settings: Settings, batch_size: int) -> "RunData":
        """This reads every image, so it comes after all other checks."""
        domains, notes = readable(self.domains, self.classes, settings)
        check_splits(sizes_of(domains), HOLDOUT_FRACTION, self.tests, batch_size)
        if groups := files_in_two_domains(domains):
            notes.append(
                f"{len(groups)} of the images are in more than one domain, which flatters the "
                f"scores, such as {' and '.join(groups[0])}; csvpt doctor lists them all"
            )
        return replace(self, domains=domains, notes=notes)

    def args(self, out: Path) -> dict[str, Any]:
        return {
            "dataset": self.source.resolve().name,
            "data_dir": str(self.source.resolve().parent),
            "data_digest": digest(self.domains),
            "test_envs": self.tests,
            "output_dir": str(out),
        }


def prepare(
    data: Path,
    out: Path,
    test_domains: Sequence[str],
    columns: Mapping[str, str] | None = None,
    **counts: int,
) -> RunData:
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
    domains, classes = list_data(data, columns)
    names = [domain.name for domain in domains]
    tests = sorted({find_name("test domain", name, names) for name in test_domains})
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
    """The `args` and `hparams` of a run's records, as DomainBed would have them."""
    args |= {"trial_seed": args["seed"], "hparams_seed": 0, "holdout_fraction": HOLDOUT_FRACTION}
    names = {CLASSES_KEY: list(classes), DOMAINS_KEY: list(domains)}
    return {
        "args": args | {"task": "domain_generalization"},
        "hparams": settings.recorded() | names | backbone.identity,
    }
