"""What the frozen part of a backbone gives for each image, computed once and kept in the store.

That is the image feature or, for a model whose early blocks are not trained, the input of its
first trained block.
"""

from collections.abc import Callable, Iterable, Iterator, Sequence
from functools import cached_property, partial
from itertools import chain
from pathlib import Path

import numpy as np
import torch
from torch.nn import functional as F
from tqdm import tqdm

from ..backbones import Backbone
from ..config import AUGMENTATIONS, EVAL_BATCH_SIZE, Settings
from ..data.cache import ImageCache
from ..data.domains import Domain
from ..data.feeds import Batch, BatchRequest, Feed, ImageFeed, in_batches, plain_requests
from ..data.splits import Indices
from ..data.store import FeatureCache, Rows
from ..display import notify
from ..errors import RunError
from ..files import file_digest
from ..hardware import resolve_precision
from ..methods.base import Method
from ..model.encoder import Encoder

_CPU_BATCH_SIZE = 8  # its activations stay in the processor's cache
_SHRINK = 16  # before rounding to fp16, whose range a few ViTs' outliers pass


class Activations:
    """With `block`, they are [tokens, width] an image, in 16 bits. Else they are the features.

    View 0 is the plain image. The `views` after it are augmented, by draws that its bytes seed.
    """

    def __init__(
        self,
        domains: Sequence[Domain],
        backbone: Backbone,
        settings: Settings,
        device: torch.device,
        block: int = 0,
        views: int = 0,
    ) -> None:
        precision = resolve_precision(settings.precision, device)
        self._settings = Settings.model_validate(
            {"precision": precision, "reference": settings.reference, "compile": False}
        )
        self.domains, self.block, self._backbone, self._device = domains, block, backbone, device
        maker = f"{backbone.function_digest} {precision} {settings.reference}"
        row = np.dtype(("<f4", (backbone.n_features,)))
        if block:
            maker += f" block {block}"
            row = np.dtype(("<f2", (backbone.vit.tokens, backbone.vit.width)))
        self._augmentations = settings.augmentations
        off = "".join(f" no {kind}" for kind in AUGMENTATIONS if kind not in self._augmentations)
        self.caches = [
            FeatureCache(
                f"{maker} view {view}{off}" if view else maker, row, partial(self._compute, view)
            )
            for view in range(1 + views)
        ]
        self._cache = ImageCache.from_environment()
        self._opened: dict[tuple[int, int], Callable[[Indices], Rows]] = {}
        self._has_warned = False

    def rows(self, number: int, images: Indices | None = None, view: int = 0) -> Rows:
        """Of some images of that domain, or of all."""
        if (number, view) not in self._opened:
            self._opened[number, view] = self._open(self.domains[number], self.caches[view])
        rows = self._opened[number, view](_all(self.domains[number]) if images is None else images)
        return rows.astype(np.float32) * _SHRINK if self.block else rows

    @property
    def size(self) -> int:
        """On disk, in bytes."""
        return sum(
            feature_cache.size(domain) for feature_cache in self.caches for domain in self.domains
        )

    def lacking(self) -> int:
        return sum(
            feature_cache.lacking(self._cache, d)
            for feature_cache in self.caches
            for d in self.domains
        )

    @cached_property
    def encoder(self) -> Encoder:
        like = torch.empty(0, device=self._device)
        with torch.random.fork_rng(devices=[]):
            return Encoder(self._backbone, None, None, self._settings, like)

    @cached_property
    def _paths(self) -> list[Path]:
        return [
            feature_cache.path(self._cache, d)
            for feature_cache in self.caches
            for d in self.domains
        ]

    def _open(self, domain: Domain, feature_cache: FeatureCache) -> Callable[[Indices], Rows]:
        def compute(images: Indices) -> Rows:
            return np.concatenate([*feature_cache.compute(domain, images)])

        if self._cache.limit:
            if self.size > self._cache.limit:
                self._warn()
            if stored := feature_cache.open(self._cache, domain, self._paths):
                return stored.__getitem__
            self._warn()
        # Features are small enough to hold.
        return compute if self.block else compute(_all(domain)).__getitem__

    def _warn(self) -> None:
        if not self._has_warned:
            self._has_warned = True
            notify(
                f"the cache has no room for {self.size / 1e9:.3g} GB of activations, so the frozen "
                "blocks run again for those that don't fit: raise CSVPT_CACHE_GB, or free the disk"
            )

    def _compute(self, view: int, domain: Domain, images: Indices) -> Iterator[Rows]:
        size = _CPU_BATCH_SIZE if self._device.type == "cpu" else EVAL_BATCH_SIZE
        title, total = f"Reading {domain.name}", len(images)
        with tqdm(desc=title, total=total, unit="image", delay=3, leave=False) as bar:
            for x in self._pixels(view, domain, images, size):
                # Sums round by the batch's size, and a row must not depend on who asked for it.
                padded = F.pad(x, (0, 0) * 3 + (0, size - len(x))) if self.block else x
                with torch.no_grad():
                    if self.block:
                        rows = (self.encoder.input_of(self.block, padded) / _SHRINK).half()
                    else:
                        rows = self.encoder(padded, False)
                if not (rows := rows[: len(x)].cpu()).isfinite().all():
                    raise RunError("an image's activations are not finite: set precision to fp32")
                bar.update(len(x))
                yield rows.numpy()

    def _pixels(
        self, view: int, domain: Domain, images: Indices, size: int
    ) -> Iterator[torch.Tensor]:
        feed = ImageFeed(
            [domain], self._backbone.image_size, self._device, self._augmentations, cached=False
        )
        if not view:
            yield from (x for x, _ in feed.batches(plain_requests(0, images, size)))
            return
        singles = feed.batches(
            BatchRequest([(0, one)], True, (view, *file_digest(domain.paths[one[0]])))
            for one in in_batches(images, 1)
        )
        for part in in_batches(images, size):
            yield torch.cat([next(singles)[0] for _ in part])


class ActivationFeed:
    """Gives activations in place of images that are not augmented, or that have stored views."""

    def __init__(self, images: ImageFeed, activations: Activations) -> None:
        self.device, self.sizes, self.digest = images.device, images.sizes, images.digest
        self._images, self.activations = images, activations

    def labels(self, domain: int) -> Indices:
        return self._images.labels(domain)

    def batches(self, requests: Iterable[BatchRequest]) -> Iterator[Batch]:
        """The requests of one call are all augmented, or none is."""
        requests = iter(requests)
        first = next(requests)
        if first.augmented and len(self.activations.caches) == 1:
            return self._images.batches(chain([first], requests))
        return map(self._look_up, chain([first], requests))

    def _look_up(self, request: BatchRequest) -> Batch:
        read, parts = self.activations.rows, request.parts
        if request.augmented:
            draw = partial(
                np.random.default_rng(request.seed).integers, 1, len(self.activations.caches)
            )
            rows = [read(d, one, int(draw())) for d, part in parts for one in in_batches(part, 1)]
        else:
            rows = [read(d, part) for d, part in parts]
        labels = np.concatenate([self.labels(d)[part] for d, part in parts])
        x, y = torch.from_numpy(np.concatenate(rows)), torch.from_numpy(labels)
        if self.device.type == "cuda":  # or the copy would wait for the device
            x, y = x.pin_memory(), y.pin_memory()
        return x.to(self.device, non_blocking=x.is_pinned()), y.to(
            self.device, non_blocking=y.is_pinned()
        )


def activations_for(
    kind: type[Method],
    backbone: Backbone,
    settings: Settings,
    domains: Sequence[Domain],
    device: torch.device,
) -> Activations | None:
    """None for a method that runs the whole backbone."""
    if kind.takes_features():
        return Activations(domains, backbone, settings, device)
    if not (block := kind.first_trained_block(backbone, settings)) or settings.reference:
        return None
    views = settings.recorded()["views"] if settings.data_augmentation else 0
    return Activations(domains, backbone, settings, device, block, views)


def with_activations(
    feed: Feed, kind: type[Method], backbone: Backbone, settings: Settings
) -> Feed:
    if isinstance(feed, ImageFeed) and (
        activations := activations_for(kind, backbone, settings, feed.domains, feed.device)
    ):
        return ActivationFeed(feed, activations)
    return feed


def _all(domain: Domain) -> Indices:
    return np.arange(len(domain.paths))
