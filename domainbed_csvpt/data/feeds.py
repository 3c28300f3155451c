"""Feeds turn requests for images into batches on the device.

A batch depends on its request alone, so a run can resume from any step.
"""

from collections.abc import Iterable, Iterator, Sequence
from dataclasses import dataclass
from functools import cached_property, partial
from typing import Protocol

import numpy as np
import torch
from torch import Tensor

from ..config import AUGMENTATIONS, EVAL_BATCH_SIZE
from ..hardware import prefetched
from . import augment
from .domains import Domain, digest, sizes_of
from .images import Plane, large_plane, normalise, to_floats
from .pixels import Pixels
from .splits import Indices

Batch = tuple[Tensor, Tensor]


@dataclass(frozen=True)
class BatchRequest:
    parts: Sequence[tuple[int, Indices]]  # (domain, its images), joined in this order
    augmented: bool
    seed: tuple[int, ...]


def in_batches(indices: Indices, size: int = EVAL_BATCH_SIZE) -> list[Indices]:
    return np.split(indices, range(size, len(indices), size))


def plain_requests(domain: int, images: Indices, size: int = EVAL_BATCH_SIZE) -> list[BatchRequest]:
    return [BatchRequest([(domain, part)], False, (0,)) for part in in_batches(images, size)]


class Feed(Protocol):
    device: torch.device
    sizes: dict[str, int]  # each domain's number of images, by its name
    digest: str  # identifies the data

    def labels(self, domain: int) -> Indices: ...

    def batches(self, requests: Iterable[BatchRequest]) -> Iterator[Batch]: ...


class ImageFeed:
    """Reads image files through the cache. Threads read ahead, and the device augments."""

    def __init__(
        self,
        domains: Sequence[Domain],
        size: int,
        device: torch.device,
        augmentations: Sequence[str] = AUGMENTATIONS,
        *,
        cached: bool = True,
        augments: bool = True,
    ) -> None:
        self._augmentations = augmentations
        self.domains, self.size, self.device = domains, size, device
        self.sizes = sizes_of(domains)
        self.digest = digest(domains)
        self._planes, self._fills = [Plane(size), large_plane(size)][: 1 + augments], cached

    def labels(self, domain: int) -> Indices:
        return self.domains[domain].labels

    def batches(self, requests: Iterable[BatchRequest]) -> Iterator[Batch]:
        yield from map(self._finish, prefetched(partial(self._gather, self._pixels), requests))

    @cached_property
    def _pixels(self) -> Pixels:
        """The cache is filled only now, because a job on stored features needs no pixels."""
        pixels = Pixels(self.domains, self._planes)
        for domain in self.domains if self._fills else ():
            pixels.fill(domain, self._planes)
        return pixels

    def _gather(self, source: Pixels, request: BatchRequest) -> list[Tensor]:
        plane = self._planes[request.augmented]
        rows = [source.read(self.domains[d], images, plane) for d, images in request.parts]
        pixels, extents = (np.concatenate([r[f] for r in rows]) for f in ("pixels", "extent"))
        labels = np.concatenate([self.labels(domain)[indices] for domain, indices in request.parts])
        tensors = [torch.from_numpy(pixels), torch.from_numpy(labels)]
        if request.augmented:
            random = np.random.default_rng(request.seed)
            tensors += augment.draw(random, extents, self._augmentations)
        return [tensor.pin_memory() for tensor in tensors] if self._pins else tensors

    def _finish(self, tensors: list[Tensor]) -> Batch:
        pixels, labels, *draws = (t.to(self.device, non_blocking=self._pins) for t in tensors)
        images = to_floats(pixels)
        if draws:
            images = augment.apply(images, augment.Draws(*draws), self.size)
        return normalise(images), labels

    @property
    def _pins(self) -> bool:
        return self.device.type == "cuda"
