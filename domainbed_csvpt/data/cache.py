"""Manages the cache's folder and size limit, and keeps each domain's decoded images there."""

import hashlib
import math
import os
import shutil
import zlib
from collections.abc import Collection, Iterator, Sequence
from concurrent.futures import ThreadPoolExecutor
from contextlib import contextmanager, suppress
from dataclasses import dataclass, replace
from pathlib import Path
from typing import Any

import numpy as np
from filelock import FileLock
from numpy.typing import NDArray
from platformdirs import user_cache_path

from ..errors import InputError
from ..files import file_digest, replacing
from ..hardware import usable_cores
from .domains import Domain
from .images import decode, row_type
from .splits import Indices

DEFAULT_GB = 50
_PREFIX = "csvpt-images-"
ROWS_PREFIX = "csvpt-rows-"
_LOCK = ".csvpt-images.lock"
_VERSION = 4  # changes with what `decode` gives
_FIELDS = ("plain", "large", "extent")  # in the order of a row's checksums
_CHUNK = 256  # images in memory at a time


@dataclass(frozen=True)
class ImageCache:
    folder: Path
    limit: int  # bytes

    @classmethod
    def from_environment(cls) -> "ImageCache":
        place = os.environ.get("CSVPT_CACHE", "")
        text = os.environ.get("CSVPT_CACHE_GB") or str(DEFAULT_GB)
        gigabytes = math.nan
        with suppress(ValueError):
            gigabytes = float(text)
        if not 0 <= gigabytes < math.inf:
            raise InputError(f"CSVPT_CACHE_GB is {text!r}, but should be a number, such as 20")
        if place.lower() in ("off", "0", "false", "no", "none"):
            place, gigabytes = "", 0
        folder = Path(place).expanduser() if place else user_cache_path("domainbed-csvpt")
        return cls(folder, int(gigabytes * 1e9))

    def fill(self, domains: Sequence[Domain], size: int) -> list[Path | None]:
        """Return each domain's file of decoded images, or None where it can't be cached."""
        if not self.limit:
            return [None] * len(domains)
        paths = [self._path(domain, size) for domain in domains]
        for path, domain in zip(paths, domains, strict=True):
            if mapped(path, domain, size) is None:
                with self.locked(_LOCK):
                    needed = len(domain.paths) * row_type(size).itemsize
                    is_missing = mapped(path, domain, size) is None  # after waiting for the lock
                    if is_missing and self._has_room_for(path, needed, domains, paths):
                        _decode_into(path, domain, size)
            with suppress(OSError):  # the time of last use orders eviction
                os.utime(path)
        return [path if path.exists() else None for path in paths]

    @contextmanager
    def locked(self, name: str) -> Iterator[None]:
        """Hold the lock `name` while writing to the cache. If it is deleted, the writing ends."""
        try:
            self.folder.mkdir(parents=True, exist_ok=True)
            with FileLock(self.folder / name), suppress(FileNotFoundError):
                yield
        except OSError as error:
            raise InputError(
                f"the cache {self.folder} can't be written ({error.strerror or error}): "
                "set CSVPT_CACHE to another folder, or to off"
            ) from error

    def digests(self, domain: Domain) -> NDArray[np.void]:
        """Return each file's SHA-256. A `Domain` reads its files only once for that."""
        if not domain.known_digests:
            domain.known_digests.append(self._read_digests(domain))
        return np.frombuffer(domain.known_digests[0], "V32")

    def _read_digests(self, domain: Domain) -> bytes:
        """Return the joined digests. With the cache on, unchanged files are not read again."""
        memo = self.folder / f"csvpt-digests-1-{domain.place}"
        state = bytes.fromhex(domain.signature.state)
        with suppress(OSError):
            body, checksum = (content := memo.read_bytes())[:-32], content[-32:]
            if checksum == hashlib.sha256(state + body).digest():
                return body
        with ThreadPoolExecutor(usable_cores()) as pool:
            body = b"".join(pool.map(file_digest, domain.paths))
        with suppress(OSError):  # the memo only saves time
            if self.limit and _is_unchanged(domain):
                self.folder.mkdir(parents=True, exist_ok=True)
                memo.write_bytes(body + hashlib.sha256(state + body).digest())
        return body

    def _path(self, domain: Domain, size: int) -> Path:
        name = f"{_PREFIX}{_VERSION}-{domain.place}-{size}-{domain.signature.state[:32]}"
        return self.folder / name

    def _has_room_for(
        self, path: Path, needed: int, dataset: Sequence[Domain], kept: Sequence[Path]
    ) -> bool:
        place, size = path.name.split("-")[-3:-1]
        outdated = self.folder.glob(f"{_PREFIX}*-{place}-{size}-*")
        for leftover in [*outdated, *self.folder.glob(f".{_PREFIX}*.partial")]:
            with suppress(PermissionError):  # on Windows, while a job has it open
                leftover.unlink(missing_ok=True)
        # Features cost far more to compute again than pixels.
        places = tuple(domain.place for domain in dataset)
        rows = [file for file in self.folder.glob(f"{ROWS_PREFIX}*") if file.name.endswith(places)]
        return self.make_room(needed, [*kept, *rows])

    def make_room(self, needed: int, in_use: Collection[Path]) -> bool:
        """Evict the oldest files, pixels first, until `needed` bytes fit. Return if they do."""
        stats = {}
        for file in [*self.folder.glob(f"{_PREFIX}*"), *self.folder.glob(f"{ROWS_PREFIX}*")]:
            with suppress(FileNotFoundError):  # another process has just evicted it
                stats[file] = file.stat()
        used = sum(stat.st_size for stat in stats.values())
        # Half of the disk's space is left for the runs' own files.
        limit = min(self.limit, (shutil.disk_usage(self.folder).free + used) // 2)
        # A dataset never evicts its own domains, or each job would decode them all again.
        if needed + sum(stats[file].st_size for file in in_use if file in stats) > limit:
            return False
        ages = {f: (f.name.startswith(ROWS_PREFIX), stat.st_mtime_ns) for f, stat in stats.items()}
        for file in sorted(stats.keys() - set(in_use), key=ages.__getitem__):
            if used + needed > limit:
                with suppress(PermissionError):
                    file.unlink(missing_ok=True)
                    used -= stats[file].st_size
        return used + needed <= limit


def mapped(path: Path, domain: Domain, size: int) -> NDArray[Any] | None:
    """Map a file of decoded images into memory. It stays open for as long as the array lives."""
    try:
        return np.memmap(path, row_type(size), "r", shape=len(domain.paths))
    except (OSError, ValueError):  # it is missing or cut short
        return None


def read_cached(
    path: Path, domain: Domain, size: int, indices: Indices, fields: Sequence[str]
) -> list[NDArray[Any]] | None:
    """Return these fields of some images, or None if the file is missing or damaged.

    The file is mapped for each call, because hundreds of domains would use up the open files.
    """
    if (rows := mapped(path, domain, size)) is None:
        return None
    found, checksums = [rows[field][indices] for field in fields], rows["checksums"][indices]
    del rows  # Windows can't remove a file that is mapped
    for field, values in zip(fields, found, strict=True):
        if list(map(_checksum, values, indices)) != checksums[:, _FIELDS.index(field)].tolist():
            with suppress(OSError):  # the next job decodes it again
                path.unlink()
            return None
    return found


def _checksum(values: NDArray[Any], index: int) -> int:
    """Return a checksum that also depends on the image's place in the file."""
    return zlib.crc32(values.data, int(index))


def _is_unchanged(domain: Domain) -> bool:
    """Return whether the files are still those that the domain's signature was taken of."""
    return replace(domain).signature == domain.signature


def _decode_into(path: Path, domain: Domain, size: int) -> None:
    def as_bytes(index: int) -> bytes:
        row = decode(domain.paths[index], size, domain)
        row["checksums"] = [_checksum(row[field], index) for field in _FIELDS]
        return row.tobytes()

    everything = range(len(domain.paths))
    with replacing(path) as file, ThreadPoolExecutor(usable_cores()) as pool:
        for start in everything[::_CHUNK]:
            file.writelines(pool.map(as_bytes, everything[start : start + _CHUNK]))
    if not _is_unchanged(domain):
        path.unlink()
