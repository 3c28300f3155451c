"""`csvpt doctor DATA`."""

from collections import Counter
from collections.abc import Sequence
from pathlib import Path

import numpy as np

from ..config import Settings
from ..data.benchmarks import BENCHMARKS, Benchmark
from ..data.domains import Domain, sizes_of
from ..data.faults import files_in_two_domains, lacking_classes, unreadable_images
from ..data.folders import read_domains
from ..data.listing import EXTENSIONS, files_in, folders_under, subfolders
from ..data.reading import at_depth, list_data
from ..display import text_table, visible
from ..errors import InputError, describe


def examine_data(data: Path, settings: Settings) -> None:
    """`data` is one dataset, or DomainBed's --data_dir."""
    if any((data / benchmark.folder).is_dir() for benchmark in BENCHMARKS.values()):
        _examine_benchmarks(data)
    else:
        _examine_dataset(data, settings)


def _examine_benchmarks(data_dir: Path) -> None:
    unusable = []
    for benchmark in BENCHMARKS.values():
        if not (folder := data_dir / benchmark.folder).is_dir():
            _say(benchmark.name, f"not found: its folder is {folder}")
            continue
        try:
            _say(benchmark.name, _compared(benchmark, *read_domains(folder, as_domainbed=True)))
        except InputError as error:
            _say(benchmark.name, f"PROBLEM: {describe(error)}")
            unusable.append(benchmark.name)
    print("To check the images of one dataset, pass its own folder.")
    if unusable:
        raise InputError(f"{' and '.join(unusable)} can't be used")


def _examine_dataset(data: Path, settings: Settings) -> None:
    listed, classes = list_data(data)
    unreadable = unreadable_images(at_depth(listed, settings.bit_depth))
    domains = [domain.without(unreadable) for domain in listed]
    sizes = sizes_of(domains)
    _say("data", f"{len(domains)} domains, {len(classes)} classes, {sum(sizes.values()):,} images")
    counts = np.stack([np.bincount(d.labels, minlength=len(classes)) for d in domains], axis=1)
    rows = [[name, *map(str, row)] for name, row in zip(classes, counts, strict=True)]
    print(f"\n{text_table(['class', *sizes], [*rows, ['(all)', *map(str, sizes.values())]])}\n")
    for benchmark in BENCHMARKS.values():
        if data.resolve().name == benchmark.folder or sizes.keys() == benchmark.sizes.keys():
            _say(benchmark.name, _compared(benchmark, listed, classes))
    faults = [("lacking", note) for note in lacking_classes(domains, classes)]
    faults += [("unreadable", cause) for cause in unreadable.values()]
    faults += [("leak", f"the same file: {' and '.join(p)}") for p in files_in_two_domains(domains)]
    for kind, fault in faults or [("faults", "none")]:
        _say(kind, fault)
    if data.is_dir() and (ignored := _ignored(data)):
        _say("ignored", ", ".join(f"{count} {kind}" for kind, count in ignored.most_common()))
    if unreadable and not settings.skip_unreadable:
        raise InputError(
            f"{len(unreadable)} of the images can't be read: mend or remove them, "
            "or set skip_unreadable=true"
        )


def _compared(benchmark: Benchmark, domains: Sequence[Domain], classes: Sequence[str]) -> str:
    sizes = sizes_of(domains)
    found = f"{len(domains)} domains, {len(classes)} classes, {sum(sizes.values()):,} images"
    note = f" ({benchmark.note})" if benchmark.note else ""
    if differences := benchmark.differences(sizes, classes):
        expected = sum(benchmark.sizes.values())
        return f"DIFFERS from the {expected:,} images{note}: {found}; {'; '.join(differences)}"
    return f"complete: {found}{note}"


def _ignored(data: Path) -> Counter[str]:
    """The files that are neither read nor litter, by their endings."""
    names = [name for top in subfolders(data) for f in folders_under(top) for name in files_in(f)]
    others = [name for name in names if not name.lower().endswith(EXTENSIONS)] + files_in(data)
    return Counter(Path(name).suffix.lower() or "with no ending" for name in others)


def _say(name: str, finding: str) -> None:
    print(f"{name:<10} {visible(finding)}", flush=True)
