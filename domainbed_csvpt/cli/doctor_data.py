"""Checks a dataset for `csvpt doctor DATA`."""

from collections import Counter
from collections.abc import Iterator, Mapping, Sequence
from pathlib import Path

import numpy as np

from ..config import Settings
from ..data.benchmarks import BENCHMARKS, Benchmark
from ..data.copies import clusters_in, files_in_two_domains, members_of
from ..data.domains import NO_DOMAIN, Domain, sizes_of
from ..data.folders import read_domains
from ..data.images import THUMBNAIL
from ..data.listing import EXTENSIONS, files_in, subfolders, walk
from ..data.pixels import thumbnails_of
from ..data.reading import lacking_classes, list_data, readable
from ..display import text_table, visible
from ..errors import InputError, describe

_MOST_COLUMNS = 8


def check_data(
    data: Path, columns: Mapping[str, str], images: Path | None, settings: Settings
) -> None:
    """Print the findings for one dataset, or for DomainBed's --data_dir."""
    if any((data / benchmark.folder).is_dir() for benchmark in BENCHMARKS.values()):
        _check_benchmarks(data)
    else:
        _check_dataset(data, columns, images, settings)


def _check_benchmarks(data_dir: Path) -> None:
    unusable = []
    for benchmark in BENCHMARKS.values():
        if not (folder := data_dir / benchmark.folder).is_dir():
            _say(benchmark.name, f"not found: its folder is {folder}")
            continue
        try:
            benchmark.check_folder(folder)
            _say(benchmark.name, _compared(benchmark, *read_domains(folder, as_domainbed=True)))
        except InputError as error:
            _say(benchmark.name, f"PROBLEM: {describe(error)}")
            unusable.append(benchmark.name)
    print("To check the images of one dataset, pass its own folder.")
    if unusable:
        raise InputError(f"{' and '.join(unusable)} can't be used")


def _check_dataset(
    data: Path, columns: Mapping[str, str], images: Path | None, settings: Settings
) -> None:
    listed, classes = list_data(data, columns, images=images)
    lenient = settings.changed(skip_unreadable=True)
    domains, unreadable = readable(listed, (), lenient, [THUMBNAIL], sources=range(len(listed)))
    sizes = sizes_of(domains)
    count = "no" if NO_DOMAIN in sizes else len(domains)
    parts = "splits" if any(domain.split == "train" for domain in listed) else "domains"
    _say("data", f"{count} {parts}, {len(classes)} classes, {sum(sizes.values()):,} images")
    print(f"\n{_counts(domains, classes)}\n")
    if parts == "splits":
        _say(parts, "train and valid are one source, and test is only scored")
    if NO_DOMAIN in sizes:
        _say("domains", "none: csvpt auto and evaluate take such data, and fit does not")
    for benchmark in BENCHMARKS.values():
        if data.resolve().name == benchmark.folder or sizes.keys() == benchmark.sizes.keys():
            _say(benchmark.name, _compared(benchmark, listed, classes))
    faults = [("lacking", note) for note in lacking_classes(domains, classes)]
    faults += [("unreadable", note.removeprefix("skipped: ")) for note in unreadable]
    leaks = [[path for _, path in files] for files in files_in_two_domains(domains)]
    faults += [("leak", f"the same file: {' and '.join(paths)}") for paths in leaks]
    faults += _copies(domains, classes, leaks)
    for kind, fault in faults or [("faults", "none")]:
        _say(kind, fault)
    if data.is_dir() and (ignored := _ignored(data)):
        _say("ignored", ", ".join(f"{count} {kind}" for kind, count in ignored.most_common()))
    if unreadable and not settings.skip_unreadable:
        raise InputError(
            f"{len(unreadable)} of the images can't be read: fix or remove them, "
            "or set skip_unreadable=true"
        )


def _counts(domains: Sequence[Domain], classes: Sequence[str]) -> str:
    """Return a table with a column for each domain, or a summary if there are too many."""
    counts = np.stack([np.bincount(d.labels, minlength=len(classes)) for d in domains], axis=1)
    counts, header = np.vstack([counts, counts.sum(0)]), [domain.name for domain in domains]
    if len(domains) > _MOST_COLUMNS:
        header = ["images", "domains with some", "fewest in one", "most in one"]
        counts = np.stack([counts.sum(1), (counts > 0).sum(1), counts.min(1), counts.max(1)], 1)
    rows = [[name, *map(str, row)] for name, row in zip([*classes, "(all)"], counts, strict=True)]
    return text_table(["class", *header], rows)


def _copies(
    domains: Sequence[Domain], classes: Sequence[str], leaks: list[list[str]]
) -> Iterator[tuple[str, str]]:
    paths = [path for domain in domains for path in domain.paths]
    labels, told = np.concatenate([domain.labels for domain in domains]), {*map(frozenset, leaks)}
    for members in members_of(clusters_in(thumbnails_of(domains), labels)):
        if len(set(labels[members])) > 1:
            labelled = " and ".join(f"{paths[i]} ({classes[labels[i]]})" for i in members)
            yield "conflict", f"copies with different labels: {labelled}"
        elif frozenset(paths[i] for i in members) not in told:
            yield "copies", " and ".join(paths[i] for i in members)


def _compared(benchmark: Benchmark, domains: Sequence[Domain], classes: Sequence[str]) -> str:
    sizes = sizes_of(domains)
    found = f"{len(domains)} domains, {len(classes)} classes, {sum(sizes.values()):,} images"
    note = f" ({benchmark.note})" if benchmark.note else ""
    if differences := benchmark.differences(sizes, classes):
        expected = sum(benchmark.sizes.values())
        return f"DIFFERS from the {expected:,} images{note}: {found}; {'; '.join(differences)}"
    return f"complete: {found}{note}"


def _ignored(data: Path) -> Counter[str]:
    """Count the files that are neither images nor hidden system files, by their suffixes."""
    names = [name for top in subfolders(data) for _, files in walk(top) for name in files]
    others = [name for name in names if not name.lower().endswith(EXTENSIONS)] + files_in(data)
    return Counter(Path(name).suffix.lower() or "with no ending" for name in others)


def _say(name: str, finding: str) -> None:
    print(f"{name:<10} {visible(finding)}", flush=True)
