"""The one pass over image files. It decodes each once, which checks it, and caches its planes."""

import hashlib
import math
import time
from collections.abc import Iterable, Sequence
from functools import partial
from typing import Any

import numpy as np

from ..display import progress_bar
from ..errors import InputError
from ..hardware import prefetched
from .cache import PIXELS_PREFIX, ImageCache
from .decoding import open_image, read_file, refusing_truncated_files
from .domains import Domain
from .images import FACTS, THUMBNAIL, Plane
from .store import Rows, RowStore

_CHUNK = 64  # images that are written at a time


class Pixels:
    """Gives planes of the domains' images. What the cache lacks is decoded from the file."""

    def __init__(self, domains: Sequence[Domain], planes: Iterable[Plane]) -> None:
        self._cache = cache = ImageCache.from_environment()
        self._stores = {p: RowStore(cache, repr(p), p.row, PIXELS_PREFIX) for p in planes}
        places = tuple(domain.place for domain in domains)
        own = {file for file in cache.files() if file.name.endswith(places)}
        for plane, store in self._stores.items():
            store.in_use, store.keeps_overflow = own, plane in (FACTS, THUMBNAIL)
        self.refresh()

    def refresh(self) -> None:
        for store in self._stores.values():
            store.refresh()

    def fill(
        self, domain: Domain, needed: Sequence[Plane], deadline: float = math.inf
    ) -> tuple[dict[int, str], int]:
        """Decode the images that lack a `needed` plane, and store all their planes that fit.

        Return the error of each unreadable image, and how many were reached by the deadline.
        """
        causes, pending = {}, {}
        if not self._lacking(domain, needed):
            return {}, len(domain.paths)
        # A second process waits here, and then finds the planes stored.
        with (
            self._cache.locked(f".csvpt-images-{domain.place[:2]}.lock"),
            refusing_truncated_files(),
        ):
            self.refresh()
            lacking = self._lacking(domain, needed)
            found = zip(lacking, prefetched(partial(self._decoded, domain), lacking), strict=True)
            for image, result in progress_bar(found, desc="Checking", total=len(lacking)):
                if isinstance(result, str):
                    causes[image] = result
                else:
                    pending[result[0]] = result[1]
                is_late = time.monotonic() >= deadline
                if is_late or len(pending) == _CHUNK or image == lacking[-1]:
                    for p, store in self._stores.items():
                        store.write(
                            domain, {k: own[p] for k, own in pending.items() if k not in store}
                        )
                    pending.clear()
                if is_late or not any(map(self._has_room, needed)):
                    return causes, image + 1
        return causes, len(domain.paths)

    def read(self, domain: Domain, images: Iterable[int], plane: Plane) -> Rows:
        digests = self._cache.digests(domain)
        rows = [self.row(domain, i, plane, digests[i].tobytes()) for i in images]
        return np.array(rows, plane.row)

    def row(
        self, domain: Domain, image: int, plane: Plane, digest: bytes, content: bytes | None = None
    ) -> Any:
        if (row := self._stores[plane].read(domain.key(digest))) is not None:
            return row
        return plane.of(open_image(domain.paths[image], *domain.reading, content))

    def _has_room(self, plane: Plane) -> bool:
        return self._stores[plane].keeps_overflow or not self._stores[plane].is_full

    def _lacking(self, domain: Domain, planes: Sequence[Plane]) -> list[int]:
        keys = list(map(domain.key, self._cache.digests(domain).tolist()))
        for store in self._stores.values():
            store.protect(keys)
        stores = [self._stores[plane] for plane in planes if self._has_room(plane)]
        return [i for i, key in enumerate(keys) if any(key not in store for store in stores)]

    def _decoded(self, domain: Domain, image: int) -> tuple[bytes, dict[Plane, Any]] | str:
        try:  # the bytes are read once, so that the key is that of what was decoded
            content = read_file(path := domain.paths[image])
            found = open_image(path, *domain.reading, content)
        except InputError as error:
            return str(error)
        planes = {p: p.of(found) if self._has_room(p) else None for p in self._stores}
        return domain.key(hashlib.sha256(content).digest()), planes


def thumbnails_of(domains: Sequence[Domain]) -> Rows:
    """Return [images, side, side, 3] bytes for the search for copies."""
    pixels = Pixels(domains, [THUMBNAIL])
    for domain in domains:
        pixels.fill(domain, [THUMBNAIL])
    rows = (
        pixels.read(d, [i], THUMBNAIL)["pixels"][0] for d in domains for i in range(len(d.paths))
    )
    return np.fromiter(rows, THUMBNAIL.row["pixels"], sum(len(d.paths) for d in domains))
