"""Decoded images in memory-mapped files, one for each domain and image size, that jobs share."""

import hashlib
import math
import os
import shutil
from collections.abc import Callable, Sequence
from concurrent.futures import ThreadPoolExecutor
from contextlib import suppress
from dataclasses import dataclass
from pathlib import Path
from typing import Any

import numpy as np
from filelock import FileLock
from numpy.typing import NDArray
from platformdirs import user_cache_path

from ..errors import InputError
from ..files import replacing
from ..hardware import usable_cores
from .domains import Domain
from .images import decode, row_type

DEFAULT_GB = 50
_PREFIX = "csvpt-images-"
_LOCK = ".csvpt-images.lock"
_VERSION = 2  # changes with what `decode` gives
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
            gigabytes = 0
        folder = Path(place).expanduser() if place else user_cache_path("domainbed-csvpt")
        return cls(folder, int(gigabytes * 1e9))

    def open(self, domains: Sequence[Domain], size: int) -> list[NDArray[Any] | None]:
        """Each domain's rows, or None for one that there is no room for."""
        if not self.limit:
            return [None] * len(domains)
        paths = [self._path(domain, size) for domain in domains]
        found = [_map(path, domain, size) for path, domain in zip(paths, domains, strict=True)]
        for i, (path, domain) in enumerate(zip(paths, domains, strict=True)):
            if found[i] is not None:
                continue
            self.folder.mkdir(parents=True, exist_ok=True)
            with FileLock(self.folder / _LOCK):
                needed = len(domain.paths) * row_type(size).itemsize
                if _map(path, domain, size) is None and self._make_room(path, needed, paths):
                    _fill(path, domain, size)
                found[i] = _map(path, domain, size)
        return found

    def derived(
        self, domain: Domain, size: int, maker: str, make: Callable[[], NDArray[Any]]
    ) -> NDArray[Any]:
        """What `make` computes from the domain's images. `maker` holds all else it depends on."""
        if not self.limit:
            return make()
        path = self._path(domain, f"{size}.{hashlib.sha256(maker.encode()).hexdigest()[:32]}")
        with suppress(OSError, ValueError, EOFError):  # not made yet, or cut short
            return np.load(path)
        rows = make()
        self.folder.mkdir(parents=True, exist_ok=True)
        with FileLock(self.folder / _LOCK):
            if self._make_room(path, rows.nbytes, [self._path(domain, size)]):
                with replacing(path) as file:
                    np.save(file, rows)
        return rows

    def _path(self, domain: Domain, size: int | str) -> Path:
        name = f"{_PREFIX}{_VERSION}-{domain.place}-{size}-{domain.signature.state[:32]}"
        return self.folder / name

    def _make_room(self, path: Path, needed: int, in_use: Sequence[Path]) -> bool:
        outdated = self.folder.glob(path.name.rpartition("-")[0] + "-*")
        for leftover in [*outdated, *self.folder.glob(f".{_PREFIX}*.partial")]:
            leftover.unlink()
        stats = {file: file.stat() for file in self.folder.glob(f"{_PREFIX}*")}
        used = sum(stat.st_size for stat in stats.values())
        # Half of the disk's room is left to the runs' own files.
        limit = min(self.limit, (shutil.disk_usage(self.folder).free + used) // 2)
        # A dataset never evicts its own domains, or each job would decode them all again.
        if needed + sum(stats[file].st_size for file in in_use if file in stats) > limit:
            return False
        for file in sorted(stats.keys() - set(in_use), key=lambda file: stats[file].st_mtime_ns):
            if used + needed > limit:
                file.unlink()
                used -= stats[file].st_size
        return True


def _map(path: Path, domain: Domain, size: int) -> NDArray[Any] | None:
    try:
        rows = np.memmap(path, row_type(size), "r", shape=len(domain.paths))
    except (FileNotFoundError, ValueError):  # not made yet, or cut short
        return None
    with suppress(OSError):  # the time of last use orders eviction; the file may be another user's
        os.utime(path)
    return rows


def _fill(path: Path, domain: Domain, size: int) -> None:
    with replacing(path) as file, ThreadPoolExecutor(usable_cores()) as pool:
        for start in range(0, len(domain.paths), _CHUNK):
            chunk = domain.paths[start : start + _CHUNK]
            for row in pool.map(lambda image: decode(image, size, domain.as_domainbed), chunk):
                file.write(row.tobytes())
