"""Lists the domains of a folder or a CSV file, and checks that their images can be read."""

import math
import os
from collections.abc import Collection, Iterator, Mapping, Sequence
from dataclasses import replace
from pathlib import Path

import numpy as np

from ..config import Settings
from ..errors import InputError
from ..files import refuse_link_loop
from .benchmarks import BENCHMARKS
from .csv_files import read_table
from .deep import outside, range_of, refuse_faint
from .domains import Domain, sizes_of
from .folders import read_domains
from .images import FACTS, Plane
from .pixels import Pixels

_MAX_NOTES, _MOST_NAMED = 8, 20
_ARCHIVES = (".zip", ".tar", ".gz", ".tgz", ".bz2", ".xz", ".7z", ".rar")
_NOT_CSV = (".xlsx", ".xls", ".ods", ".numbers", ".json", ".jsonl")


def list_data(
    data: Path,
    columns: Mapping[str, str] | None = None,
    *,
    trains: bool = True,
    images: str | os.PathLike[str] | None = None,
    empty_classes: bool = False,
) -> tuple[list[Domain], list[str]]:
    """Return the domains and class names of a folder or a CSV file. No image is opened.

    Commands that have `--columns` pass a mapping, even an empty one, and accept data without
    domains. `images` is the folder that a CSV file's paths start from. A complete benchmark is
    read as DomainBed reads it.
    """
    refuse_link_loop(data)
    if data.is_file():
        if data.suffix.lower() in _ARCHIVES:
            raise InputError(f"{data} is an archive: unpack it, and pass its folder")
        if data.suffix.lower() in _NOT_CSV:
            kind = "JSON" if "json" in data.suffix.lower() else "a workbook"
            raise InputError(f"{data} is {kind}: save its paths and labels as UTF-8 CSV")
        return read_table(data, columns, None if images is None else Path(images), trains=trains)
    if not data.exists():
        raise InputError(f"there is no folder or CSV file {data}")
    if columns:
        raise InputError(f"columns are those of a CSV file, and {data} is a folder")
    if images is not None:
        raise InputError(f"--images goes with a CSV file, and {data} is a folder")
    domains, classes = read_domains(
        data, require_domains=columns is None, trains=trains, empty_classes=empty_classes
    )
    if any(benchmark.is_whole(sizes_of(domains)) for benchmark in BENCHMARKS.values() if domains):
        return read_domains(data, as_domainbed=True)
    return domains, classes


def check_outside(out: Path, data: Path) -> None:
    """Raise if the run folder would be inside the data folder."""
    refuse_link_loop(out)
    if out.resolve().is_relative_to(data.resolve()):
        raise InputError(f"{out} would be taken for a domain or a class: put it outside {data}")


def readable(
    domains: Sequence[Domain],
    classes: Sequence[str],
    settings: Settings,
    planes: Sequence[Plane] = (),
    *,
    sources: Collection[int] = (),
    deadline: float = math.inf,
) -> tuple[list[Domain], list[str]]:
    """Decode every image. Return the domains without the skipped ones, and notes for the user.

    It caches the `planes`, and drops the images that it does not reach by the `deadline`. Unless
    the settings have a range for deep images, it finds one in the domains numbered in `sources`.
    """
    if ends := settings.black_to_white:
        if any(domain.as_domainbed for domain in domains):
            raise InputError("a benchmark is read as in DomainBed, with no bit_depth or range")
        domains = [replace(domain, value_range=ends) for domain in domains]
    pixels, kept, levels, causes = Pixels(domains, [FACTS, *planes]), [], [], dict[str, str]()
    for domain in domains:
        errors, reached = pixels.fill(domain, [FACTS], deadline)
        causes |= {domain.paths[i]: cause for i, cause in errors.items()}
        good = [i for i in range(reached) if i not in errors]
        levels.append(pixels.read(domain, () if domain.as_domainbed else good, FACTS)["levels"])
        kept.append(domain.without({*causes, *domain.paths[reached:]}))
    if sources and not ends and (ends := range_of(np.concatenate([levels[i] for i in sources]))):
        found = settings.changed(value_range=ends)
        return readable(domains, classes, found, planes, deadline=deadline)
    for domain, own in zip(kept, levels, strict=True):
        for i in np.flatnonzero(own[:, 2]).tolist():
            if cause := outside(own[i], ends):
                causes[domain.paths[i]] = f"can't read the image {domain.paths[i]} ({cause})"
        if not settings.bit_depth:
            refuse_faint(own, ends, domain.root, ("bit_depth=", "value_range="))
    if causes and not settings.skip_unreadable:
        more = f"; and {len(causes) - _MOST_NAMED:,} more" if len(causes) > _MOST_NAMED else ""
        raise InputError(
            f"{'; '.join([*causes.values()][:_MOST_NAMED])}{more}. Fix or remove "
            f"{'them' if len(causes) > 1 else 'it'}, or set skip_unreadable=true"
        )
    kept, skipped = [d.without(causes) for d in kept], [f"skipped: {c}" for c in causes.values()]
    return kept, [*skipped, *lacking_classes(kept, classes)]


def lacking_classes(domains: Sequence[Domain], classes: Sequence[str]) -> Iterator[str]:
    """Yield a note for each domain that has no images of some classes, or one note for many."""
    found = [(domain, lacking) for domain in domains if (lacking := domain.lacking(classes))]
    if len(found) > _MAX_NOTES:
        yield f"{len(found)} of the {len(domains)} domains have no images of some classes"
        return
    for domain, lacking in found:
        yield f"domain {domain.name} has no images of {', '.join(lacking)}"
