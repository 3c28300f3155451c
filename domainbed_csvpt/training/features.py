"""Computes a frozen model's features of unaugmented images once."""

from collections.abc import Callable, Iterable, Iterator
from functools import cache
from itertools import chain

import numpy as np
import torch
from torch import Tensor

from ..backbones import Backbone
from ..config import Settings
from ..data.cache import ImageCache
from ..data.feeds import Batch, Feed, ImageFeed, Request, in_batches
from ..data.splits import Indices
from ..hardware import describe_device, resolve_precision
from ..methods.linear_probe import LinearProbe
from ..model import Classifier

# Settings that leave the features as they are, to the last bit.
_HEAD_ONLY = {"lr", "weight_decay", "class_balanced", "data_augmentation"}
_kept: dict[object, dict[str, Tensor]] = {}  # for the latest model only


class FeatureFeed:
    """Gives features in place of images that are not augmented."""

    def __init__(self, images: ImageFeed, of_domain: Callable[[int], Tensor]) -> None:
        self.device, self.sizes, self.digest = images.device, images.sizes, images.digest
        self._images, self._of_domain = images, cache(of_domain)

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


def with_kept_features(feed: Feed, algorithm: object) -> Feed:
    """For a head on a frozen backbone, they are kept for every job of a process."""
    if not (isinstance(algorithm, LinearProbe) and isinstance(feed, ImageFeed)):
        return feed
    settings = algorithm.settings.model_dump_json(exclude=_HEAD_ONLY)
    if (key := (algorithm.backbone.fingerprint, settings, feed.device)) not in _kept:
        _kept.clear()
    features = _kept.setdefault(key, {})

    def of_domain(domain: int) -> Tensor:
        if (state := feed.domains[domain].signature.state) not in features:
            features[state] = _compute(feed, domain, algorithm.model)
        return features[state]

    return FeatureFeed(feed, of_domain)


def cached_features(feed: ImageFeed, domain: int, backbone: Backbone, settings: Settings) -> Tensor:
    """The pretrained backbone's, [images, F]. They are kept on disk, beside the images."""
    precision = resolve_precision(settings.precision, feed.device)
    plain = Settings.model_validate({"precision": precision, "reference": settings.reference})
    with torch.random.fork_rng(devices=[]):
        model = Classifier(backbone, None, "ab", plain).to(feed.device)
    maker = backbone.fingerprint, backbone.name, backbone.mean, backbone.std, plain.reference
    rows = ImageCache.from_environment().derived(
        feed.domains[domain],
        feed.size,
        ascii((*maker, precision, describe_device())),
        lambda: _compute(feed, domain, model).numpy(),
    )
    return torch.from_numpy(rows)


@torch.no_grad()
def _compute(feed: ImageFeed, domain: int, model: Classifier) -> Tensor:
    # The whole domain in file order, so that the result is the same whichever job asks first.
    parts = in_batches(np.arange(len(feed.domains[domain].paths)))
    batches = feed.batches(Request([(domain, part)], False, ()) for part in parts)
    training = model.training
    features = torch.cat([model.eval().features(x) for x, _ in batches]).cpu()
    model.train(training)
    return features
