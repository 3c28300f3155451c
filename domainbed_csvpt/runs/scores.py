"""Predictions -> scores with intervals, as `evaluate` and `auto` report them."""

import math
from collections.abc import Sequence
from typing import Any

import numpy as np
import torch
from torch import Tensor

from ..data.splits import Indices
from .predictions import Predictions

_Z = 1.959964  # for 95%


def from_logits(logits: Tensor, labels: Indices) -> Predictions:
    confidences, predicted = logits.float().softmax(1).max(1)
    return Predictions(torch.from_numpy(labels), predicted, confidences)


def part_of(found: Predictions, chosen: np.ndarray) -> Predictions:
    return Predictions(*(column[torch.from_numpy(chosen)] for column in found))


def independent(clusters: Indices) -> float:
    """How many unrelated images these are worth, if each cluster is right or wrong as one."""
    sizes = np.unique(clusters, return_counts=True)[1]
    return float(sizes.sum() ** 2 / (sizes**2).sum())


def wilson(share: float, count: float) -> list[float]:
    middle = (share + _Z**2 / (2 * count)) / (1 + _Z**2 / count)
    half = _Z * math.sqrt(share * (1 - share) / count + (_Z / (2 * count)) ** 2)
    half /= 1 + _Z**2 / count
    return [max(middle - half, 0.0), min(middle + half, 1.0)]


def scores_of(found: Predictions, clusters: Indices, classes: Sequence[str]) -> dict[str, Any]:
    """`clusters` are the same for images that are copies, or of one group."""
    labels = found.labels.numpy()
    order = labels.argsort(kind="stable")
    members = np.split(order, np.flatnonzero(np.diff(labels[order])) + 1)
    return _accuracy(found, clusters) | {
        "balanced_accuracy": found.balanced_accuracy(),
        "macro_f1": found.macro_f1(),
        "ece": found.ece(),
        "by_class": {
            classes[labels[own[0]]]: _accuracy(part_of(found, own), clusters[own])
            for own in members
        },
    }


def _accuracy(found: Predictions, clusters: Indices) -> dict[str, Any]:
    accuracy = found.accuracy()
    interval = wilson(accuracy, independent(clusters))
    return {"images": len(clusters), "accuracy": accuracy, "interval": interval}
