"""Stores decoded images, and what a frozen model computes from them, by their content."""

import hashlib
import os
import zlib
from collections.abc import Iterable, Mapping
from contextlib import suppress
from pathlib import Path
from typing import Any, BinaryIO

import numpy as np
from numpy.typing import NDArray

from .cache import ROWS_PREFIX, ImageCache
from .domains import Domain

_VERSION = 3  # changes with the layout, and with what decoding or the encoder gives
_KEY, _HEADER = 32, 36  # bytes: the key, and the key with the row's checksum

Rows = NDArray[Any]


class RowStore:
    """Rows of one type, found by a 32-byte key. Threads and processes may share it.

    A file is a sequence of entries: the key, a checksum and the row. New rows go into a file for
    their domain, so that the cache can evict one dataset and keep another. No file stays open.
    """

    def __init__(
        self, cache: ImageCache, function: str, row: np.dtype, prefix: str = ROWS_PREFIX
    ) -> None:
        """`function` describes all that a row depends on, apart from its key."""
        self.cache, self.row, self.entry_size = cache, row, _HEADER + row.itemsize
        name = hashlib.sha256(ascii((_VERSION, function, row)).encode()).hexdigest()[:32]
        self._prefix = f"{prefix}{name}-"
        self._index: dict[bytes, tuple[Path, int]] = {}
        self._indexed_bytes: dict[Path, int] = {}
        self.in_use: set[Path] = set()  # files that it does not evict
        self.is_full = not cache.limit
        self.keeps_overflow = False  # whether rows that don't fit are held in memory
        self._overflow: dict[bytes, Rows] = {}

    def __contains__(self, key: bytes) -> bool:
        return key in self._index or key in self._overflow

    def refresh(self) -> None:
        """Index the rows that were added since the last call, by any process."""
        for path in sorted(self.cache.folder.glob(f"{self._prefix}*")) if self.cache.limit else ():
            with suppress(OSError), path.open("rb", buffering=0) as file:
                end = self._end_of_entries(file)
                for offset in range(self._indexed_bytes.get(path, 0), end, self.entry_size):
                    file.seek(offset)
                    self._index[file.read(_KEY)] = path, offset
                self._indexed_bytes[path] = end

    def protect(self, keys: Iterable[bytes]) -> None:
        """Do not evict the files that hold these keys to make room for this store's other rows."""
        for path in {self._index[key][0] for key in keys if key in self._index} - self.in_use:
            self.in_use.add(path)
            with suppress(OSError):  # the time of last use orders eviction
                os.utime(path)

    def read(self, key: bytes) -> Rows | None:
        """Return the row, or None if it is missing, evicted or damaged."""
        if key in self._overflow or key not in self._index:
            return self._overflow.get(key)
        path, offset = self._index[key]
        with suppress(OSError), path.open("rb", buffering=0) as file:
            file.seek(offset)
            entry = memoryview(file.read(self.entry_size))
            self.protect([key])
            if len(entry) == self.entry_size and entry[:_HEADER] == _header(key, entry[_HEADER:]):
                return np.frombuffer(entry[_HEADER:], self.row)[0]
        return None

    def write(self, domain: Domain, rows: Mapping[bytes, Rows]) -> None:
        """Store the rows if there is room for them. Otherwise set `is_full`."""
        self.is_full = self.is_full or bool(rows and not self._append(domain, rows))
        if self.is_full and self.keeps_overflow:
            self._overflow.update(rows)

    def _append(self, domain: Domain, rows: Mapping[bytes, Rows]) -> bool:
        path = self.cache.folder / f"{self._prefix}{domain.place}"
        # A damaged row is replaced in its own file, where the later entry wins.
        path = next((self._index[key][0] for key in rows if key in self._index), path)
        self.in_use.add(path)
        with self.cache.locked(".csvpt-rows.lock"):
            if not self.cache.make_room(len(rows) * self.entry_size, set(self.in_use)):
                return False
            path.touch()
            with path.open("r+b") as file:
                file.seek(self._end_of_entries(file))
                for key, row in rows.items():
                    offset = file.tell()
                    file.write(_header(key, row.data) + row.tobytes())
                    self._index[key] = path, offset
        return True

    def _end_of_entries(self, file: BinaryIO) -> int:
        """Return where the last complete entry ends. A killed process may have left a part."""
        return file.seek(0, os.SEEK_END) // self.entry_size * self.entry_size


def _header(key: bytes, row: memoryview) -> bytes:
    return key + zlib.crc32(row).to_bytes(_HEADER - _KEY, "little")
