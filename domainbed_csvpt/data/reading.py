"""Lists the domains of a folder or a CSV file, and checks that their images can be read."""

import os
from collections.abc import Mapping, Sequence
from dataclasses import replace
from pathlib import Path

from ..config import Settings
from ..errors import InputError
from ..files import refuse_link_loop
from .benchmarks import BENCHMARKS
from .checks import lacking_classes, unreadable_images
from .csv_files import read_table
from .domains import Domain, sizes_of
from .folders import read_domains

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


def at_depth(domains: Sequence[Domain], bit_depth: int | None) -> Sequence[Domain]:
    """Return the domains, set to read their 16-bit images with this many bits."""
    if bit_depth and any(domain.as_domainbed for domain in domains):
        raise InputError("a benchmark is read as DomainBed reads it, which has no bit_depth")
    return [replace(domain, bit_depth=bit_depth) for domain in domains] if bit_depth else domains


def readable(
    domains: Sequence[Domain], classes: Sequence[str], settings: Settings
) -> tuple[list[Domain], list[str]]:
    """Decode every image. Return the domains without the skipped ones, and notes for the user."""
    domains = at_depth(domains, settings.bit_depth)
    causes = unreadable_images(domains)
    if causes and not settings.skip_unreadable:
        raise InputError(
            f"{'; '.join(causes.values())}. Fix or remove {'them' if len(causes) > 1 else 'it'}, "
            "or set skip_unreadable=true"
        )
    kept = [domain.without(causes) for domain in domains]
    return kept, [
        *(f"skipped: {cause}" for cause in causes.values()),
        *lacking_classes(kept, classes),
    ]
