"""A folder or a CSV file -> domains whose every image can be read."""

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
_WORKBOOKS = (".xlsx", ".xls", ".ods", ".numbers")


def list_data(
    data: Path, columns: Mapping[str, str] | None = None, *, trains: bool = True
) -> tuple[list[Domain], list[str]]:
    """What a user's DATA holds. A whole benchmark is read as DomainBed reads it.

    With `columns`, be they none, it is taken as it comes: it need have no domains.
    """
    refuse_link_loop(data)
    if data.is_file():
        if data.suffix.lower() in _ARCHIVES:
            raise InputError(f"{data} is an archive: unpack it, and pass its folder")
        if data.suffix.lower() in _WORKBOOKS:
            raise InputError(f"{data} is a workbook: save it as UTF-8 CSV")
        return read_table(data, columns, trains=trains)
    if not data.exists():
        raise InputError(f"there is no folder or CSV file {data}")
    if columns:
        raise InputError(f"columns are those of a CSV file, and {data} is a folder")
    domains, classes = read_domains(data, undivided=columns is not None, trains=trains)
    if any(benchmark.is_whole(sizes_of(domains)) for benchmark in BENCHMARKS.values()):
        return read_domains(data, as_domainbed=True)
    return domains, classes


def check_outside(out: Path, data: Path) -> None:
    refuse_link_loop(out)
    if out.resolve().is_relative_to(data.resolve()):
        raise InputError(f"{out} would be taken for a domain or a class: put it outside {data}")


def at_depth(domains: Sequence[Domain], bit_depth: int | None) -> Sequence[Domain]:
    if bit_depth and any(domain.as_domainbed for domain in domains):
        raise InputError("a benchmark is read as DomainBed reads it, which has no bit_depth")
    return [replace(domain, bit_depth=bit_depth) for domain in domains] if bit_depth else domains


def readable(
    domains: Sequence[Domain], classes: Sequence[str], settings: Settings
) -> tuple[list[Domain], list[str]]:
    """The domains to train on, and what their user should be told of them."""
    domains = at_depth(domains, settings.bit_depth)
    causes = unreadable_images(domains)
    if causes and not settings.skip_unreadable:
        raise InputError(
            f"{'; '.join(causes.values())}. Mend or remove {'them' if len(causes) > 1 else 'it'}, "
            "or set skip_unreadable=true"
        )
    kept = [domain.without(causes) for domain in domains]
    return kept, [
        *(f"skipped: {cause}" for cause in causes.values()),
        *lacking_classes(kept, classes),
    ]
