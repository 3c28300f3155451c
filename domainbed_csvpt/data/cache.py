"""Manages the cache's folder and size limit, and remembers each file's digest."""

import hashlib
import math
import os
import shutil
from collections.abc import Collection, Iterator
from contextlib import contextmanager, nullcontext, suppress
from dataclasses import dataclass, replace
from pathlib import Path

import numpy as np
from filelock import FileLock
from numpy.typing import NDArray
from platformdirs import user_cache_path

from ..errors import InputError
from ..files import file_digest
from ..hardware import prefetched
from .domains import Domain

DEFAULT_GB = 50
PIXELS_PREFIX = "csvpt-images-"
ROWS_PREFIX = "csvpt-rows-"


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

    @contextmanager
    def locked(self, name: str) -> Iterator[None]:
        """Hold the lock `name` while writing to the cache. If it is deleted, the writing ends."""
        try:
            lock = (
                FileLock(self.folder / name) if self.limit else nullcontext()
            )  # it makes the folder
            with lock, suppress(FileNotFoundError):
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
        body = b"".join(prefetched(file_digest, domain.paths))
        with suppress(OSError):  # the memo only saves time
            if self.limit and replace(domain).signature == domain.signature:  # none has changed
                self.folder.mkdir(parents=True, exist_ok=True)
                memo.write_bytes(body + hashlib.sha256(state + body).digest())
        return body

    def files(self) -> list[Path]:
        return [f for start in (PIXELS_PREFIX, ROWS_PREFIX) for f in self.folder.glob(f"{start}*")]

    def make_room(self, needed: int, in_use: Collection[Path]) -> bool:
        """Evict the oldest files, pixels first, until `needed` bytes fit. Return if they do."""
        stats = {}
        for file in self.files():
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
