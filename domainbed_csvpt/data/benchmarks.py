"""Describes the paper's five datasets, and finds how a user's copy differs from them."""

import re
import shlex
from collections.abc import Mapping, Sequence
from dataclasses import dataclass, field
from itertools import chain
from pathlib import Path

from ..errors import InputError
from .listing import subfolders


@dataclass(frozen=True)
class Benchmark:
    name: str  # DomainBed's
    folder: str  # under --data_dir
    sizes: Mapping[str, int]  # images by domain folder, in DomainBed's order
    n_classes: int
    classes: Sequence[str] = ()  # where the list is short
    other_sizes: Mapping[str, int] = field(default_factory=dict)  # of a second edition in use
    note: str = ""

    def is_whole(self, sizes: Mapping[str, int]) -> bool:
        return sizes in (self.sizes, self.other_sizes)

    def check_folder(self, folder: Path) -> None:
        """Raise if the folder is missing, or has the domains further down, as downloads do."""
        if not folder.is_dir():
            raise InputError(
                f"there is no folder {folder}: the data folder should be the one that holds "
                f"{self.folder}, which holds the domains"
            )
        children = [] if self._holds_domains(folder) else subfolders(folder)
        for inner in chain(children, (below for child in children for below in subfolders(child))):
            if self._holds_domains(inner):
                aside = folder.with_name(f"{folder.name}-download")
                while aside.exists():
                    aside = aside.with_name(f"{aside.name}-2")
                moves = (folder, aside), (aside / inner.relative_to(folder), folder)
                command = " && ".join(shlex.join(["mv", *map(str, move)]) for move in moves)
                raise InputError(
                    f"{self.name}'s domains must lie directly in {folder}, and they are in "
                    f"{inner}. To move them there, run: {command}"
                )

    def _holds_domains(self, folder: Path) -> bool:
        names = [child.name for child in subfolders(folder)]
        return all(any(_may_be(name, domain) for name in names) for domain in self.sizes)

    def check_domains(self, names: Sequence[str]) -> None:
        """Raise if the names don't match in sorted order, since DomainBed goes by position."""
        expected = list(self.sizes)
        if len(names) == len(expected) and all(map(_may_be, names, expected)):
            return
        candidates = {name: [own for own in expected if _may_be(name, own)] for name in names}
        known = {name: found[0] for name, found in candidates.items() if len(found) == 1}
        extra = [name for name in names if name not in known]
        lacking = [own for own in expected if own not in known.values()]
        fixes = [f"rename {name} to {own}" for name, own in known.items() if name != own]
        if len(extra) == len(lacking) > 0:
            fixes.append(f"rename {' and '.join(extra)} to {' or '.join(lacking)}")
        elif lacking or extra:
            fixes = [
                f"add {' and '.join(lacking)}"
                if len(lacking) > len(extra)
                else f"move {' or '.join(extra)} away"
            ]
        raise InputError(
            f"{self.name}'s domains are {', '.join(expected)}, and its folder has "
            f"{', '.join(names)}, which would be taken for them by position: {', '.join(fixes)}, "
            "or give the folder a name of its own with CSVPT_DATASETS"
        )

    def differences(self, sizes: Mapping[str, int], classes: Sequence[str]) -> list[str]:
        found = _compare("domains", list(sizes), list(self.sizes))
        if self.classes:
            found += _compare("classes", classes, self.classes)
        elif len(classes) != self.n_classes:
            found.append(f"it has {len(classes)} classes, not {self.n_classes}")
        if not self.is_whole(sizes):
            found += [
                f"{name} has {sizes[name]:,} images, not {size:,}"
                for name, size in self.sizes.items()
                if sizes.get(name, size) != size
            ]
        return found


def _may_be(name: str, domain: str) -> bool:
    """Return whether a name can stand for the domain, as `art` does for art_painting."""
    short, long = (re.sub(r"[\W_]", "", text).casefold() for text in (name, domain))
    if (number := re.fullmatch(r"location(\d+)", long)) is not None:
        return re.sub(r"^\D*", "", short) == number[1]
    return bool(short) and (long.startswith(short) or short.startswith(long))


def _compare(what: str, found: Sequence[str], expected: Sequence[str]) -> list[str]:
    lacking, extra = sorted({*expected} - {*found}), sorted({*found} - {*expected})
    return [
        f"it {verb} {what} {', '.join(names)}"
        for verb, names in (("lacks the", lacking), ("has the extra", extra))
        if names
    ]


_ALL = (
    Benchmark(
        "PACS",
        "PACS",
        {"art_painting": 2048, "cartoon": 2344, "photo": 1670, "sketch": 3929},
        7,
        ("dog", "elephant", "giraffe", "guitar", "horse", "house", "person"),
    ),
    Benchmark(
        "VLCS",
        "VLCS",
        {"Caltech101": 1415, "LabelMe": 2656, "SUN09": 3282, "VOC2007": 3376},
        5,
        ("bird", "car", "chair", "dog", "person"),
    ),
    Benchmark(
        "OfficeHome",
        "office_home",
        {"Art": 2427, "Clipart": 4365, "Product": 4439, "Real World": 4357},
        65,
    ),
    Benchmark(
        "TerraIncognita",
        "terra_incognita",
        {"location_100": 4741, "location_38": 9736, "location_43": 3970, "location_46": 5883},
        10,
        (
            *("bird", "bobcat", "cat", "coyote", "dog"),
            *("empty", "opossum", "rabbit", "raccoon", "squirrel"),
        ),
        {"location_100": 4879, "location_38": 9767, "location_43": 4020, "location_46": 6122},
        "DomainBed's script gives 24,330 images, and the papers say 24,788",
    ),
    Benchmark(
        "DomainNet",
        "domain_net",
        {
            "clipart": 48129,
            "infograph": 51605,
            "painting": 72266,
            "quickdraw": 172500,
            "real": 172947,
            "sketch": 69128,
        },
        345,
    ),
)
BENCHMARKS = {benchmark.name: benchmark for benchmark in _ALL}
