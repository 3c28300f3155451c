"""The cache's folder and its limit, and in it the decoded images of each domain and size."""

import hashlib
import math
import os
import shutil
from collections.abc import Collection, Iterator, Sequence
from concurrent.futures import ThreadPoolExecutor
from contextlib import contextmanager, suppress
from dataclasses import dataclass
from pathlib import Path
from typing import Any, BinaryIO

import numpy as np
from filelock import FileLock
from numpy.typing import NDArray
from platformdirs import user_cache_path

from ..errors import InputError
from ..files import file_digest, replacing
from ..hardware import usable_cores
from .domains import Domain
from .images import decode, row_type

DEFAULT_GB = 50
_PREFIX = "csvpt-images-"
ROWS_PREFIX = "csvpt-rows-"
_LOCK = ".csvpt-images.lock"
_VERSION = 3  # changes with what `decode` gives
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
            with self.locked(_LOCK):
                needed = len(domain.paths) * row_type(size).itemsize
                if _map(path, domain, size) is None and self._has_room_for(
                    path, needed, domains, paths
                ):
                    _fill(path, domain, size)
                found[i] = _map(path, domain, size)
        return found

    @contextmanager
    def locked(self, name: str) -> Iterator[None]:
        """For writing to it."""
        try:
            self.folder.mkdir(parents=True, exist_ok=True)
            with FileLock(self.folder / name):
                yield
        except OSError as error:
            raise InputError(
                f"the cache {self.folder} can't be written ({error.strerror or error}): "
                "set CSVPT_CACHE to another folder, or to off"
            ) from error

    def reserve(self, path: Path, size: int, kept: Sequence[Path]) -> BinaryIO | None:
        """The file `path`, open and `size` bytes long, if there is room without losing `kept`."""
        with self.locked(_LOCK):
            held = path.stat().st_size if path.exists() else 0
            if not self.make_room(size - held, kept):
                return None
            path.touch()
            file = path.open("r+b")
            file.truncate(size)
            return file

    def digests(self, domain: Domain) -> NDArray[np.void]:
        """The SHA-256 of each file. They are not read again until one of them changes."""
        memo = self.folder / f"csvpt-digests-1-{domain.place}"
        state = bytes.fromhex(domain.signature.state)
        with suppress(OSError):
            body, seal = (content := memo.read_bytes())[:-32], content[-32:]
            if seal == hashlib.sha256(state + body).digest():
                return np.frombuffer(body, "V32")
        with ThreadPoolExecutor(usable_cores()) as pool:
            body = b"".join(pool.map(file_digest, domain.paths))
        with suppress(OSError):  # it only saves time
            self.folder.mkdir(parents=True, exist_ok=True)
            memo.write_bytes(body + hashlib.sha256(state + body).digest())
        return np.frombuffer(body, "V32")

    def content_name(self, domain: Domain) -> str:
        return hashlib.sha256(self.digests(domain).tobytes()).hexdigest()[:32]

    def _path(self, domain: Domain, size: int) -> Path:
        name = f"{_PREFIX}{_VERSION}-{domain.place}-{size}-{domain.signature.state[:32]}"
        return self.folder / name

    def _has_room_for(
        self, path: Path, needed: int, dataset: Sequence[Domain], kept: Sequence[Path]
    ) -> bool:
        outdated = self.folder.glob(path.name.rpartition("-")[0] + "-*")
        for leftover in [*outdated, *self.folder.glob(f".{_PREFIX}*.partial")]:
            with suppress(PermissionError):  # on Windows, while a job has it open
                leftover.unlink()
        # Features cost far more to make again than pixels.
        if rows := list(self.folder.glob(f"{ROWS_PREFIX}*")):
            contents = tuple(map(self.content_name, dataset))
            kept = [*kept, *(file for file in rows if file.name.endswith(contents))]
        return self.make_room(needed, kept)

    def make_room(self, needed: int, in_use: Collection[Path]) -> bool:
        files = [*self.folder.glob(f"{_PREFIX}*"), *self.folder.glob(f"{ROWS_PREFIX}*")]
        stats = {file: file.stat() for file in files}
        used = sum(stat.st_size for stat in stats.values())
        # Half of the disk's room is left to the runs' own files.
        limit = min(self.limit, (shutil.disk_usage(self.folder).free + used) // 2)
        # A dataset never evicts its own domains, or each job would decode them all again.
        if needed + sum(stats[file].st_size for file in in_use if file in stats) > limit:
            return False
        ages = {f: (f.name.startswith(ROWS_PREFIX), stat.st_mtime_ns) for f, stat in stats.items()}
        for file in sorted(stats.keys() - set(in_use), key=ages.__getitem__):
            if used + needed > limit:
                with suppress(PermissionError):
                    file.unlink()
                    used -= stats[file].st_size
        return used + needed <= limit


def _map(path: Path, domain: Domain, size: int) -> NDArray[Any] | None:
    try:
        rows = np.memmap(path, row_type(size), "r", shape=len(domain.paths))
    except (OSError, ValueError):  # not made yet, or cut short
        return None
    with suppress(OSError):  # the time of last use orders eviction; the file may be another user's
        os.utime(path)
    return rows


def _fill(path: Path, domain: Domain, size: int) -> None:
    with replacing(path) as file, ThreadPoolExecutor(usable_cores()) as pool:
        for start in range(0, len(domain.paths), _CHUNK):
            chunk = domain.paths[start : start + _CHUNK]
            for row in pool.map(lambda image: decode(image, size, domain), chunk):
                file.write(row.tobytes())
