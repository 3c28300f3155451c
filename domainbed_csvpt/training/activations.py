"""A frozen backbone's features of unaugmented images, computed once and kept in the store."""

from collections.abc import Iterable, Iterator, Sequence
from functools import cached_property
from itertools import chain

import numpy as np
import torch
from tqdm import tqdm

from ..backbones import Backbone
from ..config import EVAL_BATCH_SIZE, Settings
from ..data.domains import Domain
from ..data.feeds import Batch, ImageFeed, Request, plain_requests
from ..data.splits import Indices
from ..data.store import Rows, Shelf
from ..errors import RunError
from ..hardware import resolve_precision
from ..model.encoder import Encoder

_CPU_BATCH_SIZE = 8  # its activations stay in the processor's cache


class Features:
    """`features[i]` is domain i's, [images, F]."""

    def __init__(
        self,
        domains: Sequence[Domain],
        backbone: Backbone,
        settings: Settings,
        device: torch.device,
    ) -> None:
        precision = resolve_precision(settings.precision, device)
        self._settings = Settings.model_validate(
            {"precision": precision, "reference": settings.reference, "compile": False}
        )
        self._domains, self._backbone, self._device = domains, backbone, device
        maker = f"{backbone.function_digest} {precision} {settings.reference}"
        self.shelf = Shelf(maker, np.dtype(("<f4", (backbone.n_features,))), self._compute)
        self._opened: dict[int, Rows] = {}

    def __getitem__(self, number: int) -> Rows:
        if number not in self._opened:
            self._opened[number] = self.shelf.rows(self._domains[number], self._domains)
        return self._opened[number]

    @cached_property
    def encoder(self) -> Encoder:
        like = torch.empty(0, device=self._device)
        with torch.random.fork_rng(devices=[]):
            return Encoder(self._backbone, None, None, self._settings, like)

    def _compute(self, domain: Domain, images: Indices) -> Iterator[Rows]:
        feed = ImageFeed([domain], self._backbone.image_size, self._device, cached=False)
        size = _CPU_BATCH_SIZE if self._device.type == "cpu" else EVAL_BATCH_SIZE
        total = len(domain.paths)
        title, done = f"Features of {domain.name}", total - len(images)
        with tqdm(desc=title, total=total, initial=done, unit="image", delay=3, leave=False) as bar:
            for x, _ in feed.batches(plain_requests(0, images, size)):
                with torch.no_grad():
                    features = self.encoder(x, False).cpu()
                if not features.isfinite().all():
                    raise RunError("an image's feature is not finite: set precision to fp32")
                bar.update(len(x))
                yield features.numpy()


class FeatureFeed:
    """Gives features in place of images that are not augmented."""

    def __init__(self, images: ImageFeed, backbone: Backbone, settings: Settings) -> None:
        self.device, self.sizes, self.digest = images.device, images.sizes, images.digest
        self._images = images
        self.features = Features(images.domains, backbone, settings, images.device)

    def labels(self, domain: int) -> Indices:
        return self._images.labels(domain)

    def batches(self, requests: Iterable[Request]) -> Iterator[Batch]:
        """The requests of one call are all augmented, or none is."""
        requests = iter(requests)
        first = next(requests)
        if first.augmented:
            return self._images.batches(chain([first], requests))
        return map(self._look_up, chain([first], requests))

    def _look_up(self, request: Request) -> Batch:
        features = np.concatenate([self.features[d][indices] for d, indices in request.parts])
        labels = np.concatenate([self.labels(d)[indices] for d, indices in request.parts])
        return torch.from_numpy(features).to(self.device), torch.from_numpy(labels).to(self.device)
