"""Computes the scores and confidence intervals that `evaluate` and `auto` report."""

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


def part_of(predictions: Predictions, chosen: np.ndarray) -> Predictions:
    return Predictions(*(column[torch.from_numpy(chosen)] for column in predictions))


def independent(clusters: Indices) -> float:
    """Return the effective sample size, if a cluster's images are all right or all wrong."""
    sizes = np.unique(clusters, return_counts=True)[1]
    return float(sizes.sum() ** 2 / (sizes**2).sum())


def wilson(share: float, count: float) -> list[float]:
    """Return the 95% Wilson interval of a share of `count` images."""
    middle = (share + _Z**2 / (2 * count)) / (1 + _Z**2 / count)
    half = _Z * math.sqrt(share * (1 - share) / count + (_Z / (2 * count)) ** 2)
    half /= 1 + _Z**2 / count
    return [max(middle - half, 0.0), min(middle + half, 1.0)]


def scores_of(
    predictions: Predictions, clusters: Indices, classes: Sequence[str]
) -> dict[str, Any]:
    """Return all scores. Copies, and images of one group, have the same number in `clusters`."""
    labels = predictions.labels.numpy()
    order = labels.argsort(kind="stable")
    members = np.split(order, np.flatnonzero(np.diff(labels[order])) + 1)
    return _accuracy(predictions, clusters) | {
        "balanced_accuracy": predictions.balanced_accuracy(),
        "macro_f1": predictions.macro_f1(),
        "ece": predictions.ece(),
        "by_class": {
            classes[labels[member[0]]]: _accuracy(part_of(predictions, member), clusters[member])
            for member in members
        },
    }


def _accuracy(predictions: Predictions, clusters: Indices) -> dict[str, Any]:
    accuracy = predictions.accuracy()
    interval = wilson(accuracy, independent(clusters))
    return {"images": len(clusters), "accuracy": accuracy, "interval": interval}
