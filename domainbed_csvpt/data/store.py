"""The one store of what a frozen model computes from images, under the cache's limit.

A file has a row for each image of a domain, and is named by the model and the images' bytes. Each
row carries its image's digest and a checksum. So a pass that was cut off goes on where it stopped,
a damaged row is made again, and a domain that changed takes its old rows from the earlier file.
"""

import hashlib
import os
import weakref
import zlib
from collections.abc import Callable, Iterator, Mapping, Sequence
from contextlib import suppress
from dataclasses import dataclass
from pathlib import Path
from typing import Any, BinaryIO

import numpy as np
from numpy.typing import NDArray

from .cache import ROWS_PREFIX, ImageCache
from .domains import Domain
from .splits import Indices

_VERSION = 1  # changes with the layout, and with what `decode` or the encoder gives
_DIGEST, _HEAD = 32, 36  # bytes: the image's digest, and with it the row's checksum
_KEY = 32

Rows = NDArray[Any]


class RowFile:
    """Read row by row and never mapped, so that memory stays flat however large it is."""

    def __init__(self, file: BinaryIO, row: np.dtype) -> None:
        self._file, self._row, self._size = file, row, _HEAD + row.itemsize
        weakref.finalize(self, file.close)

    def __getitem__(self, images: Indices) -> Rows:
        content = bytearray().join(self._read(i)[_HEAD:] for i in images.tolist())
        return np.frombuffer(content, self._row)

    def sound_row(self, place: int, digest: bytes) -> bytes | None:
        row = (entry := self._read(place))[_HEAD:]
        return row if len(entry) == self._size and entry[:_HEAD] == _head(digest, row) else None

    def lacking(self, digests: Sequence[bytes]) -> list[int]:
        return [i for i, digest in enumerate(digests) if self.sound_row(i, digest) is None]

    def places(self) -> dict[bytes, int]:
        count = self._file.seek(0, os.SEEK_END) // self._size
        return {self._read(place, _DIGEST): place for place in range(count)}

    def write(self, place: int, digest: bytes, row: bytes) -> None:
        self._file.seek(place * self._size)
        self._file.write(_head(digest, row) + row)
        self._file.flush()

    def _read(self, place: int, length: int | None = None) -> bytes:
        self._file.seek(place * self._size)
        return self._file.read(length or self._size)


@dataclass(frozen=True)
class FeatureCache:
    """The rows of one function of an image."""

    maker: str  # all that a row depends on, but for the image
    row: np.dtype
    # (a domain, some of its images) -> their rows in that order, a batch at a time
    compute: Callable[[Domain, Indices], Iterator[Rows]]

    def size(self, domain: Domain) -> int:
        return len(domain.paths) * (_HEAD + self.row.itemsize)

    def path(self, cache: ImageCache, domain: Domain) -> Path:
        facts = ascii((_VERSION, self.maker, self.row, domain.as_domainbed))
        facts += str(domain.bit_depth or "")
        maker = hashlib.sha256(facts.encode()).hexdigest()[:32]
        return cache.folder / f"{ROWS_PREFIX}{maker}-{cache.content_name(domain)}"

    def lacking(self, cache: ImageCache, domain: Domain) -> int:
        """How many rows `open` would compute, at the most."""
        held = self._read_only(self.path(cache, domain)) if cache.limit else None
        return len(held.lacking(cache.digests(domain).tolist())) if held else len(domain.paths)

    def open(self, cache: ImageCache, domain: Domain, kept: Sequence[Path]) -> RowFile | None:
        """The domain's rows, complete. None if there is no room beside the files `kept`."""
        digests, path = cache.digests(domain).tolist(), self.path(cache, domain)
        if (held := self._read_only(path)) and not held.lacking(digests):
            with suppress(OSError):  # the time of last use orders eviction
                os.utime(path)
            return held
        # Whoever comes second waits, and then finds the rows made.
        with cache.locked(f".csvpt-rows-{path.name[-2:]}.lock"):
            if (file := cache.reserve(path, self.size(domain), kept)) is None:
                return None
            lacking = (held := RowFile(file, self.row)).lacking(digests)
            for other in sorted(path.parent.glob(path.name.rpartition("-")[0] + "-*")):
                if lacking and (earlier := self._read_only(other)):
                    lacking = list(_not_copied(earlier, held, lacking, digests))
            batches = self.compute(domain, np.array(lacking)) if lacking else ()
            for image, row in zip(lacking, (row for rows in batches for row in rows), strict=True):
                held.write(image, digests[image], row.tobytes())
            return held

    def _read_only(self, path: Path) -> RowFile | None:
        with suppress(OSError):
            return RowFile(path.open("rb"), self.row)
        return None


def _not_copied(
    source: RowFile, target: RowFile, images: Sequence[int], digests: Sequence[bytes]
) -> Iterator[int]:
    places = source.places()
    for image in images:
        digest = digests[image]
        if row := digest in places and source.sound_row(places[digest], digest):
            target.write(image, digest, row)
        else:
            yield image


def _head(digest: bytes, row: bytes | memoryview) -> bytes:
    return digest + zlib.crc32(row).to_bytes(_HEAD - _DIGEST, "little")


class RowStore:
    """Rows of one type, found by a 32-byte key. Threads and processes may share it.

    A file is a sequence of entries: the key, a checksum and the row. New rows go into a file for
    their domain, so that the cache can evict one dataset and keep another. No file stays open.
    """

    def __init__(self, cache: ImageCache, function: str, row: np.dtype) -> None:
        """`function` describes all that a row depends on, apart from its key."""
        self.cache, self.row, self.entry_size = cache, row, _HEAD + row.itemsize
        name = hashlib.sha256(ascii((_VERSION, function, row)).encode()).hexdigest()[:32]
        self._prefix = f"{ROWS_PREFIX}{name}-"
        self._index: dict[bytes, tuple[Path, int]] = {}
        self._indexed_bytes: dict[Path, int] = {}
        self._in_use: set[Path] = set()
        self.is_full = not cache.limit

    def __contains__(self, key: bytes) -> bool:
        return key in self._index

    def refresh(self) -> None:
        """Index the rows that were added since the last call, by any process."""
        for path in sorted(self.cache.folder.glob(f"{self._prefix}*")) if self.cache.limit else ():
            with suppress(OSError), path.open("rb", buffering=0) as file:
                end = self._end_of_entries(file)
                for offset in range(self._indexed_bytes.get(path, 0), end, self.entry_size):
                    file.seek(offset)
                    self._index[file.read(_KEY)] = path, offset
                self._indexed_bytes[path] = end

    def read(self, key: bytes) -> Rows | None:
        """Return the row, or None if it is missing, evicted or damaged."""
        if key not in self._index:
            return None
        path, offset = self._index[key]
        with suppress(OSError), path.open("rb", buffering=0) as file:
            file.seek(offset)
            entry = memoryview(file.read(self.entry_size))
            if path not in self._in_use:
                self._in_use.add(path)
                with suppress(OSError):  # the time of last use orders eviction
                    os.utime(path)
            if len(entry) == self.entry_size and entry[:_HEAD] == _head(key, entry[_HEAD:]):
                return np.frombuffer(entry[_HEAD:], self.row)[0]
        return None

    def write(self, domain: Domain, rows: Mapping[bytes, Rows]) -> None:
        """Store the rows if there is room for them. Otherwise set `is_full`."""
        if self.is_full:
            return
        path = self.cache.folder / f"{self._prefix}{domain.place}"
        self._in_use.add(path)
        with self.cache.locked(".csvpt-rows.lock"):
            if not self.cache.make_room(len(rows) * self.entry_size, set(self._in_use)):
                self.is_full = True
                return
            path.touch()
            with path.open("r+b") as file:
                file.seek(self._end_of_entries(file))
                for key, row in rows.items():
                    self._index[key] = path, file.tell()
                    file.write(_head(key, row.data) + row.tobytes())

    def _end_of_entries(self, file: BinaryIO) -> int:
        """Return where the last complete entry ends. A killed process may have left a part."""
        return file.seek(0, os.SEEK_END) // self.entry_size * self.entry_size
