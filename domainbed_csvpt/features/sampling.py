"""Class-balanced sampling, and folds for cross-validation."""

from collections.abc import Iterator

import numpy as np
from numpy.typing import NDArray

from ..data.splits import Indices, fifths
from .sets import FeatureSet

_MOST_FOLDS = 5


def balanced_weights(labels: Indices) -> NDArray[np.float64]:
    """Return a weight for each image, such that the weights of each class sum to 1."""
    return 1 / np.bincount(labels)[labels]


def even_order(labels: Indices, domains: Indices, seed: int = 0) -> Indices:
    """Shuffle the images so that every prefix is even over classes, and in each over domains."""
    order = np.random.default_rng(seed).permutation(len(labels))
    for kinds in (labels * (domains.max(initial=0) + 1) + domains, labels):
        order = order[np.argsort(occurrences(kinds[order]), kind="stable")]
    return order


def held_out_masks(features: FeatureSet) -> list[NDArray[np.bool_]]:
    """Return the held-out images of each fold: whole domains, or else parts of the only one.

    There are no folds if there are too few images for any class to be on both sides.
    """
    labels, units = features.y.numpy(), np.unique(features.domains, return_inverse=True)[1]
    units = units if units.any() else fifths(labels, units, features.groups)
    masks = [units % _MOST_FOLDS == fold for fold in range(_MOST_FOLDS)]
    masks = [mask for mask in masks if len(np.unique(labels[~mask])) > 1]
    return [mask for mask in masks if np.isin(labels[mask], labels[~mask]).any()]


def splits(features: FeatureSet) -> Iterator[tuple[FeatureSet, FeatureSet]]:
    """Yield each fold's training images, and its held-out images of the same classes."""
    labels = features.y.numpy()
    for mask in held_out_masks(features):
        yield features[~mask], features[mask & np.isin(labels, labels[~mask])]


def occurrences(values: Indices) -> Indices:
    """Return, for each value, how many equal values come before it."""
    order = np.argsort(values, kind="stable")
    counts = np.empty_like(order)
    counts[order] = np.arange(len(values)) - np.searchsorted(values[order], values[order])
    return counts
