"""Makes DomainBed's image-folder datasets use our listing, in runs on our backbones."""

import os
from collections.abc import Sequence
from functools import partial, wraps
from pathlib import Path
from types import SimpleNamespace
from typing import Any

from torchvision.datasets import ImageFolder

from ..config import DOMAINS_KEY, READING, Settings, parse_as
from ..data.benchmarks import BENCHMARKS
from ..data.decoding import open_image
from ..data.domains import Domain
from ..data.folders import read_domains
from ..data.reading import readable
from ..data.splits import check_test_domains
from ..display import visible
from ..errors import InputError
from ..overrides import overridden
from .named_datasets import naming_dataset
from .settings import uses_our_backbone

_STOCK_FOLDERS = {*BENCHMARKS, "SVIRO"}


class DomainImages(ImageFolder):
    """An ImageFolder whose files and labels are a `Domain`'s."""

    def __init__(self, domain: Domain, classes: Sequence[str], transform: Any) -> None:
        self.domain, self.classes = domain, list(classes)
        self.own_loader = partial(
            open_image, as_domainbed=domain.as_domainbed, value_range=domain.value_range
        )
        super().__init__(domain.root, transform, loader=self.own_loader)

    def find_classes(self, *_: Any) -> tuple[list[str], dict[str, int]]:
        return self.classes, {name: label for label, name in enumerate(self.classes)}

    def make_dataset(self, *_: Any, **__: Any) -> list[tuple[str, int]]:
        return list(zip(self.domain.paths, self.domain.labels.tolist(), strict=True))


def wrap_image_folders(datasets: Any) -> None:
    base = datasets.MultipleEnvironmentImageFolder
    stock_init = base.__init__

    @wraps(stock_init)
    def __init__(
        self: Any,
        root: Any,
        test_envs: Sequence[int],
        augment: bool,
        hparams: Any,
        *more: Any,
        **kw: Any,
    ) -> None:
        if not (uses_our_backbone(hparams or {}) or hasattr(self, "csvpt_folder")):
            return stock_init(self, root, test_envs, augment, hparams, *more, **kw)
        domains, classes = _read(self, Path(root), hparams)
        check_test_domains(test_envs, len(domains))
        # DomainBed's code still chooses the transforms. It counts hidden folders as domains.
        listed = sorted(entry.name for entry in os.scandir(root) if entry.is_dir())
        tests = [listed.index(domains[i].name) for i in test_envs]

        def stand_in(path: str, transform: Any) -> SimpleNamespace:
            return SimpleNamespace(transform=transform, classes=classes)

        with overridden(datasets, "ImageFolder", stand_in):
            stock_init(self, root, tests, augment, hparams, *more, **kw)
        transforms = [self.datasets[listed.index(domain.name)].transform for domain in domains]
        self.datasets = list(map(DomainImages, domains, [classes] * len(domains), transforms))
        hparams[DOMAINS_KEY] = [domain.name for domain in domains]
        return None

    base.__init__ = __init__


def benchmark_of(dataset: Any) -> str | None:
    """Return the name of DomainBed's image-folder dataset that this is, or None for a user's."""
    return next((c.__name__ for c in type(dataset).__mro__ if c.__name__ in _STOCK_FOLDERS), None)


def _read(dataset: Any, root: Path, hparams: dict[str, Any]) -> tuple[list[Domain], list[str]]:
    if (benchmark := benchmark_of(dataset)) in BENCHMARKS:
        BENCHMARKS[benchmark].check_folder(root)
    with naming_dataset(type(dataset)):
        domains, classes = read_domains(root, as_domainbed=benchmark is not None)
    if any(domain.split == "train" for domain in domains):
        raise InputError(
            f"{root} holds the splits {', '.join(domain.name for domain in domains)}, and "
            "DomainBed would take them for domains: use csvpt fit or csvpt auto"
        )
    if benchmark in BENCHMARKS and len(domains) <= len(dataset.ENVIRONMENTS):
        BENCHMARKS[benchmark].check_domains([domain.name for domain in domains])
    if dataset.ENVIRONMENTS and len(domains) != len(dataset.ENVIRONMENTS):
        raise InputError(
            f"{type(dataset).__name__} has {len(dataset.ENVIRONMENTS)} domains, but {root} holds "
            f"{', '.join(domain.name for domain in domains)}: add the missing domain folders, "
            "or remove those that are not domains"
        )
    for domain in domains if benchmark else ():
        if lacking := domain.lacking(classes):
            raise InputError(
                f"{domain.root} lacks the class folders {lacking} that other domains have, so this "
                f"is not {benchmark}: add them, or give it a name of its own with CSVPT_DATASETS"
            )
    settings = parse_as(Settings, {key: hparams[key] for key in READING if key in hparams})
    domains, notes = readable(domains, classes, settings)
    for note in notes:
        print(visible(f"domainbed-csvpt: {note}"))
    return domains, classes
