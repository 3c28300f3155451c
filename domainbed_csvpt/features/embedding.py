"""Computes the features of image files, through the store."""

import hashlib
import math
import time
from collections.abc import Iterator, Sequence
from dataclasses import replace
from functools import cached_property
from typing import Any, NamedTuple

import numpy as np
import torch
from torch import Tensor

from ..backbones import Backbone
from ..config import EVAL_BATCH_SIZE, Settings
from ..data.cache import ImageCache
from ..data.decoding import read_file
from ..data.domains import Domain
from ..data.images import Plane, large_plane, normalise, to_floats
from ..data.pixels import Pixels
from ..data.splits import Indices
from ..data.store import Rows, RowStore
from ..display import progress_bar
from ..errors import RunError
from ..hardware import default_device, prefetched, resolve_precision, within_memory
from ..model.classifier import Classifier, TunedClassifier
from ..model.encoder import Encoder
from .sets import FeatureSet

_CPU_BATCH_SIZE = 8  # its activations stay in the processor's cache
_blanks: dict[str, Tensor] = {}  # by feature function, because `auto` fits many heads for one


class Item(NamedTuple):
    """One row to look up or to compute."""

    domain: Domain
    image: int
    view: int = 0  # 0 is the plain image, and the others are augmented
    digest: bytes = b""  # of the file, if it is known already


class Fetched(NamedTuple):
    """An item with its stored row, or else with its decoded image."""

    item: Item
    row: Rows | None
    decoded: Any = None


class Embedder:
    """Computes the features of a backbone or of a model. Keep one for repeated calls."""

    def __init__(
        self,
        source: Backbone | Classifier,
        settings: Settings | None = None,
        device: torch.device | None = None,
    ) -> None:
        """`settings` gives a backbone its precision. A model has its own, and its own device."""
        cache, function = ImageCache.from_environment(), ""
        self._model, self.device = None, device or default_device()
        if isinstance(source, Classifier):
            self._model, self.device = source, next(source.parameters()).device
            if type(source) not in (Classifier, TunedClassifier):
                cache = replace(cache, limit=0)  # a user's code can change at any time
            settings, function = source._settings, _trained_parts(source)
            source = source._backbone
        settings = settings or Settings()
        precision = resolve_precision(settings.precision, self.device)
        self._settings = Settings(reference=settings.reference).changed(
            precision=precision, compile=False
        )
        self.backbone, self._augmentations = source, settings.augmentations
        self.batch_size = _CPU_BATCH_SIZE if self.device.type == "cpu" else EVAL_BATCH_SIZE
        self.function = f"{source.function_digest} {precision} {settings.reference}{function}"
        self.store = RowStore(cache, self.function, np.dtype(("<f4", (source.n_features,))))
        self._planes = Plane(source.image_size), large_plane(source.image_size)
        self.computed = 0  # how many images were not found in the store

    @cached_property
    def _files(self) -> Pixels:
        return Pixels([], self._planes)

    @cached_property
    def encoder(self) -> Encoder:
        like = torch.empty(0, device=self.device)
        with torch.random.fork_rng(devices=[]):
            return Encoder(self.backbone, None, None, self._settings, like)

    def embed(
        self, domains: Sequence[Domain], images: Indices | None = None, deadline: float = math.inf
    ) -> FeatureSet:
        """Return the features of `images`, which are numbered through all the domains.

        After `deadline`, by `time.monotonic`, it returns the first images: one batch at least.
        """
        starts = np.cumsum([0, *(len(domain.paths) for domain in domains)])
        images = np.arange(starts[-1]) if images is None else images
        domain_ids = starts.searchsorted(images, side="right") - 1
        places = zip(domain_ids, images - starts[domain_ids], strict=True)
        items = [Item(domains[number], image) for number, image in places]
        parts: list[Rows] = []
        self.store.refresh()
        self._files.refresh()
        with progress_bar(desc="Reading", total=len(items), unit="image") as bar:
            for rows in self.batches(items):
                parts += rows
                bar.update(len(rows))
                if time.monotonic() >= deadline:
                    break
        items = items[: len(parts)]
        x = torch.from_numpy(np.stack(parts) if parts else np.empty(0, self.store.row))
        labels = np.array([item.domain.labels[item.image] for item in items], np.int64)
        paths = [item.domain.paths[item.image] for item in items]
        return FeatureSet(x, labels, domain_ids[: len(x)], None, paths)

    def batches(self, items: Sequence[Item]) -> Iterator[list[Rows]]:
        """Yield the items' rows a batch at a time, and store those that are new."""
        size = self.batch_size
        parts = (items[start : start + size] for start in range(0, len(items), size))
        for batch in prefetched(lambda part: list(map(self.fetch, part)), parts):
            new = [image for image in batch if image.row is None]
            computed = iter(self.compute(new) if new else ())
            yield [next(computed) if image.row is None else image.row for image in batch]

    def key(self, item: Item) -> bytes:
        """Return the key of a row: the file's content, and how the file is turned into pixels."""
        return item.domain.key(item.digest, item.view and (item.view, *self._augmentations))

    def fetch(self, item: Item) -> Fetched:
        """Read the item's row from the store, or else its pixels. Threads may call it."""
        if item.digest and (row := self.store.read(self.key(item))) is not None:
            return Fetched(item, row)
        # The bytes are read once, so that a row's key is that of what was decoded.
        content = read_file(item.domain.paths[item.image])
        item = item._replace(digest=hashlib.sha256(content).digest())
        if (row := self.store.read(self.key(item))) is not None:
            return Fetched(item, row)
        plane = self._planes[item.view > 0]
        return Fetched(item, None, self._files.row(*item[:2], plane, item.digest, content))

    @torch.no_grad()
    def compute(self, images: Sequence[Fetched]) -> Rows:
        """Compute and store the rows of one batch of decoded images, all plain or all augmented."""
        rows = self._encode(normalise(self._pixels(images))).cpu()
        if not rows.isfinite().all():
            raise RunError("an image's activations are not finite: set precision to fp32")
        self.computed += len(images)
        keys = [self.key(image.item) for image in images]
        self.store.write(images[0].item.domain, dict(zip(keys, rows.numpy(), strict=True)))
        return rows.numpy()

    def _pixels(self, images: Sequence[Fetched]) -> Tensor:
        pixels = torch.from_numpy(np.stack([image.decoded["pixels"] for image in images]))
        return to_floats(pixels.to(self.device))

    def _encode(self, x: Tensor) -> Tensor:
        if self._model is not None:
            return self._model.features(x).float()
        return within_memory(lambda part: self.encoder(part, False), x).float()


def embed(
    source: Backbone | Classifier,
    domains: Sequence[Domain],
    images: Indices | None = None,
    settings: Settings | None = None,
) -> FeatureSet:
    """Return the features of `images`, or of all images. See `Embedder` for repeated calls."""
    return Embedder(source, settings).embed(domains, images)


@torch.no_grad()
def blank_features(model: Classifier) -> Tensor:
    """Return the model's unit features of a black, a grey and a white frame."""
    if (function := Embedder(model).function) not in _blanks:
        frames = torch.tensor([0, 0.5, 1]).view(3, 1, 1, 1).expand(3, 3, *[model.image_size] * 2)
        x = model.features(normalise(frames.to(next(model.parameters()).device)))
        _blanks[function] = torch.nn.functional.normalize(x.float().cpu(), dim=1)
    return _blanks[function]


@torch.no_grad()
def logits_of(model: Classifier, features: FeatureSet) -> Tensor:
    """Return the model's logits, on the CPU, for features that `embed` got from it."""
    like = next(model.parameters())
    logits = model.head(features.x.to(like.device, like.dtype)).float().cpu()
    if not logits.isfinite().all():
        raise RunError("a prediction is not finite")
    return logits


def _trained_parts(model: Classifier) -> str:
    """Describe all that was trained before the head. It is empty for a frozen backbone."""
    tensors = {k: v for k, v in model.state_dict().items() if not k.startswith("head.")}
    if not tensors:
        return ""
    digest = hashlib.sha256(repr(model.prompts and model.prompts.placement).encode())
    digest.update(getattr(model._settings, "head_input", "").encode())
    for name, tensor in sorted(tensors.items()):
        digest.update(f"{name} {tensor.shape}".encode() + tensor.cpu().double().numpy().tobytes())
    return f" {digest.hexdigest()}"
