"""The one store of what a frozen model computes from images, under the cache's limit.

A file has a row for each image of a domain, and is named by the model and the images' bytes. Each
row carries its image's digest and a checksum. So a pass that was cut off goes on where it stopped,
a damaged row is made again, and a domain that changed takes its old rows from the earlier file.
"""

import hashlib
import os
import zlib
from collections.abc import Callable, Iterator, Sequence
from contextlib import suppress
from dataclasses import dataclass
from pathlib import Path
from typing import Any

import numpy as np
from filelock import FileLock
from numpy.typing import NDArray

from ..display import notify
from .cache import ROWS_PREFIX, ImageCache
from .domains import Domain
from .splits import Indices

_VERSION = 1  # changes with the layout, and with what `decode` or the encoder gives

Rows = NDArray[Any]


@dataclass(frozen=True)
class Shelf:
    """The rows of one function of an image."""

    maker: str  # all that a row depends on, but for the image
    row: np.dtype
    # (a domain, some of its images) -> their rows in that order, a batch at a time
    compute: Callable[[Domain, Indices], Iterator[Rows]]

    def rows(self, domain: Domain, dataset: Sequence[Domain]) -> Rows:
        """Room is never made at the cost of `dataset`'s other domains."""
        cache = ImageCache.from_environment()
        if cache.limit:
            digests, path = cache.digests(domain), self._path(cache, domain)
            if (entries := self._map(path)) is not None and _holds(entries, digests).all():
                with suppress(OSError):  # the time of last use orders eviction
                    os.utime(path)
                return entries["row"]
            cache.folder.mkdir(parents=True, exist_ok=True)
            # Whoever comes second waits, and then finds the rows made.
            with FileLock(cache.folder / f".csvpt-rows-{path.name[-2:]}.lock"):
                kept = [self._path(cache, other) for other in dataset]
                if file := cache.reserve(path, len(digests) * self._entry.itemsize, kept):
                    with file:
                        return self._complete(file, path, domain, digests)
            notify(
                f"the cache has no room for the features of {domain.name}, "
                "so every job computes them again: raise CSVPT_CACHE_GB"
            )
        return np.concatenate([*self.compute(domain, np.arange(len(domain.paths)))])

    def lacking(self, domain: Domain) -> int:
        """How many rows `rows` would compute, at the most."""
        cache = ImageCache.from_environment()
        entries = self._map(self._path(cache, domain)) if cache.limit else None
        held = 0 if entries is None else int(_holds(entries, cache.digests(domain)).sum())
        return len(domain.paths) - held

    def _complete(self, file: Any, path: Path, domain: Domain, digests: Rows) -> Rows:
        entries = np.memmap(file, self._entry, "r")

        def write(images: Indices, rows: Rows) -> None:
            for image, row in zip(images.tolist(), rows, strict=True):
                entry = np.array((digests[image], zlib.crc32(row.tobytes()), row), self._entry)
                file.seek(image * self._entry.itemsize)
                file.write(entry.tobytes())  # not through the map, where a full disk is a crash
            file.flush()

        lacking = np.flatnonzero(~_holds(entries, digests))
        for other in sorted(path.parent.glob(path.name.rpartition("-")[0] + "-*")):
            if len(lacking) and (earlier := self._map(other)) is not None:
                places = {digest: i for i, digest in enumerate(earlier["image"].tolist())}
                for image in lacking.tolist():
                    place = places.get(digests[image].tobytes())
                    if place is not None and _is_sound(earlier[place]):
                        write(np.array([image]), earlier["row"][place : place + 1])
                lacking = lacking[~_holds(entries[lacking], digests[lacking])]
        for rows in self.compute(domain, lacking) if len(lacking) else ():
            write(lacking[: len(rows)], rows)
            lacking = lacking[len(rows) :]
        return entries["row"]

    @property
    def _entry(self) -> np.dtype:
        return np.dtype([("image", "V32"), ("checksum", "<u4"), ("row", self.row)])

    def _path(self, cache: ImageCache, domain: Domain) -> Path:
        facts = ascii((_VERSION, self.maker, self.row, domain.as_domainbed))
        maker = hashlib.sha256(facts.encode()).hexdigest()[:32]
        return cache.folder / f"{ROWS_PREFIX}{maker}-{cache.content_name(domain)}"

    def _map(self, path: Path) -> Rows | None:
        with suppress(FileNotFoundError, ValueError):  # not made yet, or cut short
            return np.memmap(path, self._entry, "r")
        return None


def _holds(entries: Rows, digests: Rows) -> NDArray[np.bool_]:
    if len(entries) != len(digests):
        return np.zeros(len(digests), bool)
    sound = np.fromiter(map(_is_sound, np.asarray(entries)), bool, len(entries))
    return sound & (entries["image"] == digests)


def _is_sound(entry: Any) -> bool:
    return zlib.crc32(entry["row"]) == entry["checksum"]
