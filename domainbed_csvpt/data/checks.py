"""Finds unreadable images, missing classes, and files that are in more than one domain."""

import json
import os
from collections import defaultdict
from collections.abc import Collection, Iterator, Mapping, Sequence
from concurrent.futures import ThreadPoolExecutor
from contextlib import suppress
from functools import partial

from ..display import progress_bar
from ..errors import InputError
from ..hardware import usable_cores
from .cache import ImageCache
from .decoding import PEAK, looks_shallow, open_image, refusing_truncated_files, shallow_error
from .domains import Domain

_CHUNK = 1024
_MAX_NOTES = 8


def unreadable_images(domains: Sequence[Domain]) -> dict[str, str]:
    """Return the error for each unreadable path. Good files are skipped until a file changes."""
    cache = ImageCache.from_environment()
    causes: dict[str, str] = {}
    for domain in domains:
        cache_file = cache.folder / f"csvpt-checked-2-{domain.place}.json"
        to_check: Sequence[int] = range(len(domain.paths))
        with suppress(OSError, ValueError, LookupError, TypeError):
            if cache.limit:
                bad = json.loads(cache_file.read_bytes())[domain.signature.state]
                to_check = [to_check[i] for i in bad]
        found, peaks = _try_reading(domain, to_check)
        if domain.bit_depth is None:
            _refuse_shallow(domain, peaks)
        causes |= {domain.paths[i]: cause for i, cause in found.items()}
        if cache.limit and len(found) < len(to_check):
            with suppress(OSError):  # it only saves time
                cache.folder.mkdir(parents=True, exist_ok=True)
                cache_file.write_text(json.dumps({domain.signature.state: list(found)}))
    return causes


def lacking_classes(domains: Sequence[Domain], classes: Sequence[str]) -> Iterator[str]:
    """Yield a note for each domain that has no images of some classes, or one note for many."""
    found = [(domain, lacking) for domain in domains if (lacking := domain.lacking(classes))]
    if len(found) > _MAX_NOTES:
        yield f"{len(found)} of the {len(domains)} domains have no images of some classes"
        return
    for domain, lacking in found:
        yield f"domain {domain.name} has no images of {', '.join(lacking)}"


def files_in_two_domains(domains: Sequence[Domain]) -> list[list[tuple[int, str]]]:
    """Return groups of files with the same bytes. A file is its domain's number and its path."""
    cache, by_content = ImageCache.from_environment(), defaultdict(list)
    for number, domain in enumerate(domains):
        for path, digest in zip(domain.paths, cache.digests(domain).tolist(), strict=True):
            by_content[digest].append((number, path))
    return [files for files in by_content.values() if files[0][0] != files[-1][0]]


def shared_images(
    copies: Sequence[Sequence[tuple[int, str]]], tests: Collection[int], *, allowed: bool
) -> list[int]:
    """Return the domain of each test image that has a copy in a source domain.

    `copies` are those of `files_in_two_domains`. They are `allowed` only in a public benchmark,
    which must stay as other papers have it.
    """
    shared = [
        (number, f"{path} and {source}")
        for files in copies
        if (source := next((path for number, path in files if number not in tests), None))
        for number, path in files
        if number in tests
    ]
    if shared and not allowed:
        raise InputError(
            f"{len(shared):,} of the test images would also be trained on, as {shared[0][1]} are "
            "the same file: remove one of each pair, which csvpt doctor lists"
        )
    return [number for number, _ in shared]


def _refuse_shallow(domain: Domain, peaks: Mapping[str, int | None]) -> None:
    """Raise if all the domain's 16-bit images are dark, and some folder holds only those."""
    deep = {path: peak for path, peak in peaks.items() if peak is not None}
    if deep and looks_shallow(highest := max(deep.values())):
        mixed = {os.path.dirname(path) for path in peaks.keys() - deep.keys()}
        if folders := sorted({*map(os.path.dirname, deep)} - mixed):
            raise shallow_error(folders[0], highest)


def _try_reading(
    domain: Domain, indices: Sequence[int]
) -> tuple[dict[int, str], dict[str, int | None]]:
    """Return the errors by image index, and the highest value of each readable image by path."""
    causes, peaks = {}, {}
    bar = progress_bar(desc=f"Checking {domain.name}", total=len(indices))
    with refusing_truncated_files(), ThreadPoolExecutor(usable_cores()) as pool, bar:
        for start in range(0, len(indices), _CHUNK):
            chunk = indices[start : start + _CHUNK]
            for i, found in zip(
                chunk, pool.map(partial(_error_or_peak, domain), chunk), strict=True
            ):
                if isinstance(found, str):
                    causes[i] = found
                else:
                    peaks[domain.paths[i]] = found
            bar.update(len(chunk))
    return causes, peaks


def _error_or_peak(domain: Domain, index: int) -> str | int | None:
    try:
        image = open_image(domain.paths[index], domain.as_domainbed, domain.bit_depth, glance=True)
    except InputError as error:
        return str(error)
    return image.info.get(PEAK)
