"""Computes a frozen model's features of unaugmented images once, for every job of a process."""

from collections.abc import Iterable, Iterator
from itertools import chain

import numpy as np
import torch
from torch import Tensor

from ..data.feeds import Batch, Feed, ImageFeed, Request, in_batches
from ..data.splits import Indices
from ..methods.linear_probe import LinearProbe

# Settings that leave the features as they are, to the last bit.
_HEAD_ONLY = {"lr", "weight_decay", "class_balanced", "data_augmentation"}
_kept: dict[object, dict[str, Tensor]] = {}  # for the latest model only


def with_kept_features(feed: Feed, algorithm: object) -> Feed:
    if isinstance(algorithm, LinearProbe) and isinstance(feed, ImageFeed):
        return _FeatureFeed(feed, algorithm)
    return feed


class _FeatureFeed:
    def __init__(self, images: ImageFeed, probe: LinearProbe) -> None:
        self.device, self.sizes, self.digest = images.device, images.sizes, images.digest
        self._images, self._model = images, probe.model
        settings = probe.settings.model_dump_json(exclude=_HEAD_ONLY)
        key = probe.backbone.fingerprint, settings, self.device
        if key not in _kept:
            _kept.clear()
        self._features = _kept.setdefault(key, {})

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
        features = torch.cat([self._of_domain(d)[indices] for d, indices in request.parts])
        labels = np.concatenate([self.labels(d)[indices] for d, indices in request.parts])
        return features.to(self.device), torch.from_numpy(labels).to(self.device)

    @torch.no_grad()
    def _of_domain(self, domain: int) -> Tensor:
        # The whole domain in file order, so that the result is the same whichever job asks first.
        files = self._images.domains[domain]
        if (key := files.signature.state) not in self._features:
            parts = in_batches(np.arange(len(files.paths)))
            batches = self._images.batches(Request([(domain, part)], False, ()) for part in parts)
            training = self._model.training
            self._model.eval()
            self._features[key] = torch.cat([self._model.features(x) for x, _ in batches]).cpu()
            self._model.train(training)
        return self._features[key]
