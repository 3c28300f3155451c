"""Stores what the frozen part of a backbone gives for each image, and feeds it to training.

That is the image's feature or, where the early blocks are not trained, the input of the first
trained block.
"""

from collections.abc import Iterable, Iterator, Sequence
from functools import cached_property
from itertools import chain

import numpy as np
import torch
from torch import Tensor
from torch.nn import functional as F

from ..backbones import Backbone
from ..config import Settings
from ..data import augment
from ..data.domains import Domain
from ..data.feeds import Batch, BatchRequest, Feed, ImageFeed, in_batches
from ..data.images import to_floats
from ..data.splits import Indices
from ..data.store import Rows, RowStore
from ..display import notify, progress_bar
from ..features.embedding import Embedder, Fetched, Item
from ..hardware import prefetched
from ..methods.base import Method

_SHRINK = 16  # before rounding to fp16, whose range the outliers of a few ViTs exceed
_READERS = 4  # threads. Each holds a batch.

Gathered = tuple[Tensor, Tensor, dict[int, Fetched]]  # rows, labels, and the rows still missing


class Activations(Embedder):
    """Gives the domains' features or, with `block`, that block's input in 16 bits.

    View 0 is the plain image. The `views` after it are augmented, with the file's digest as seed.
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
        super().__init__(backbone, settings, device)
        self.domains, self.block, self.views = domains, block, views
        if block:
            self.function += f" block {block}"
            row = np.dtype(("<f2", (backbone.vit.tokens, backbone.vit.width)))
            self.store = RowStore(self.store.cache, self.function, row)
        self.store.keeps_overflow = not block  # features are small enough to hold in memory
        self.shape = self.store.row.shape
        self._stored: set[tuple[int, int]] = set()  # pairs of a domain and a view
        self.has_warned = False  # that the cache has no room

    @property
    def size(self) -> int:
        """The bytes that all rows take on disk."""
        return sum(map(self.size_of, self.domains))

    def size_of(self, domain: Domain) -> int:
        return len(domain.paths) * (1 + self.views) * self.store.entry_size

    def lacking(self) -> int:
        """Return how many rows are not stored yet."""
        self.store.refresh()
        pairs = np.ndindex(len(self.domains), 1 + self.views)
        return sum(len(self._missing(number, view)) for number, view in pairs)

    def rows(self, number: int, images: Indices | None = None) -> Rows:
        """Return the features of some images of that domain, or of all."""
        images = np.arange(len(self.domains[number].paths)) if images is None else images
        items = [self.item(number, image, 0) for image in images.tolist()]
        return np.concatenate([*self.batches(items)])

    def item(self, number: int, image: int, view: int) -> Item:
        """Describe a row. The first call for a domain and view stores all rows that fit."""
        if (number, view) not in self._stored:
            self._stored.add((number, view))
            self._store_all(number, view)
        return Item(self.domains[number], image, view, self._digests[number][image])

    def widened(self, rows: Tensor) -> Tensor:
        """Return stored rows in 32 bits, as the model takes them."""
        return rows.float().mul_(_SHRINK) if self.block else rows

    @cached_property
    def _digests(self) -> list[list[bytes]]:
        return [self.store.cache.digests(domain).tolist() for domain in self.domains]

    def _missing(self, number: int, view: int) -> list[Item]:
        items = [
            Item(self.domains[number], i, view, d) for i, d in enumerate(self._digests[number])
        ]
        keys = [self.key(item) for item in items]
        self.store.protect(keys)
        return [item for item, key in zip(items, keys, strict=True) if key not in self.store]

    def _store_all(self, number: int, view: int) -> None:
        cache, domain = self.store.cache, self.domains[number]
        if len(self._stored) == 1:
            self.lacking()  # which protects the stored rows of all these domains from eviction
        if not self._missing(number, view) or (self.block and self.store.is_full):
            return
        # A second process waits here, and then finds the rows stored.
        with cache.locked(f".csvpt-rows-{domain.place[:2]}.lock"):
            self.store.refresh()
            missing = self._missing(number, view)
            with progress_bar(
                desc=f"Reading {domain.name}", total=len(missing), unit="image"
            ) as bar:
                for rows in self.batches(missing):
                    bar.update(len(rows))
                    if self.block and self.store.is_full:
                        break
        if cache.limit and (self.store.is_full or self.size > cache.limit) and not self.has_warned:
            self.has_warned = True
            notify(
                f"the cache has no room for {self.size / 1e9:.3g} GB of activations, so the frozen "
                "blocks run again for those that don't fit: raise CSVPT_CACHE_GB, or free the disk"
            )

    def _pixels(self, images: Sequence[Fetched]) -> Tensor:
        if not images[0].item.view:
            return super()._pixels(images)
        views = []
        for item, _, decoded in images:
            random = np.random.default_rng((item.view, *item.digest))
            draws = augment.draw(random, decoded["extent"][None], self._augmentations)
            draws = augment.Draws(*(draw.to(self.device) for draw in draws))
            pixels = to_floats(torch.from_numpy(decoded["pixels"][None]).to(self.device))
            views.append(augment.apply(pixels, draws, self.backbone.image_size))
        return torch.cat(views)

    def _encode(self, x: Tensor) -> Tensor:
        if not self.block:
            return super()._encode(x)
        # Rounding depends on the batch's size, and a row must not depend on its batch.
        padded = F.pad(x, (0, 0) * 3 + (0, self.batch_size - len(x)))
        return (self.encoder.input_of(self.block, padded)[: len(x)] / _SHRINK).half()


class ActivationFeed:
    """Gives activations in place of images that are not augmented, or that have stored views.

    Threads read each batch ahead into one buffer, which is widened to 32 bits on the device.
    """

    def __init__(self, images: ImageFeed, activations: Activations) -> None:
        self.device, self.sizes, self.digest = images.device, images.sizes, images.digest
        self._images, self.activations = images, activations
        self._pins = self.device.type == "cuda"  # a copy of other memory waits for the device

    def labels(self, domain: int) -> Indices:
        return self._images.labels(domain)

    def batches(self, requests: Iterable[BatchRequest]) -> Iterator[Batch]:
        """Yield each request's batch. The requests of one call are all augmented, or none is."""
        requests = iter(requests)
        requests = chain([first := next(requests)], requests)
        if first.augmented and not self.activations.views:
            return self._images.batches(requests)
        items = map(self._items, requests)
        if not self.activations.block:  # for rows as small as features, threads only cost time
            return map(self._finish, map(self._gather, items))
        return map(self._finish, prefetched(self._gather, items, _READERS))

    def _items(self, request: BatchRequest) -> list[Item]:
        views, random = self.activations.views, np.random.default_rng(request.seed)
        return [
            self.activations.item(
                d, i, int(random.integers(1, 1 + views)) if request.augmented else 0
            )
            for d, part in request.parts
            for i in part.tolist()
        ]

    def _gather(self, items: Sequence[Item]) -> Gathered:
        dtype = torch.half if self.activations.block else torch.float
        x = torch.empty(len(items), *self.activations.shape, dtype=dtype, pin_memory=self._pins)
        rows, missing = x.numpy(), {}
        for place, image in enumerate(map(self.activations.fetch, items)):
            if image.row is None:
                missing[place] = image
            else:
                rows[place] = image.row
        y = torch.from_numpy(np.array([item.domain.labels[item.image] for item in items]))
        return x, y.pin_memory() if self._pins else y, missing

    def _finish(self, gathered: Gathered) -> Batch:
        x, y, missing = gathered
        for places in (
            in_batches(np.array([*missing]), self.activations.batch_size) if missing else ()
        ):
            x.numpy()[places] = self.activations.compute([missing[place] for place in places])
        x, y = (tensor.to(self.device, non_blocking=self._pins) for tensor in (x, y))
        return self.activations.widened(x), y


def activations_for(
    kind: type[Method],
    backbone: Backbone,
    settings: Settings,
    domains: Sequence[Domain],
    device: torch.device,
) -> Activations | None:
    """Return what the method can use of the store, or None if it runs the whole backbone."""
    if kind.takes_features():
        return Activations(domains, backbone, settings, device)
    if not (block := kind.first_trained_block(backbone, settings)) or settings.reference:
        return None
    return Activations(domains, backbone, settings, device, block, kind.stored_views(settings))


def with_activations(
    feed: Feed, kind: type[Method], backbone: Backbone, settings: Settings
) -> Feed:
    if isinstance(feed, ImageFeed) and (
        activations := activations_for(kind, backbone, settings, feed.domains, feed.device)
    ):
        return ActivationFeed(feed, activations)
    return feed
