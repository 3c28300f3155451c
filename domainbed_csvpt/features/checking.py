"""Finds from unlabelled features whether a site is like the labelled training images.

It estimates no accuracy: every estimate without labels is at times far too high.
"""

import math
from typing import Any

import numpy as np
import torch
from torch import Tensor

from .familiar import DOMAINS, Familiar
from .sets import FeatureSet

_Z = 1.2816  # for a range that holds 8 times in 10
_TO_LABEL, _LEAST_SURE = 10, 1000


def check(
    familiar: Familiar, held_out: Tensor | None, site: FeatureSet, logits: Tensor
) -> dict[str, Any]:
    """Return the findings of `csvpt check` for a site without copies, and the model's logits."""
    (mix, drifted), accuracy, ends = familiar.compare(site.x), None, None
    if held_out is not None and not drifted:
        accuracy, ends = _expected(held_out, mix, len(site))
    confidence = logits.softmax(1).amax(1)
    return {
        "expected_accuracy": accuracy,
        "expected_range": ends,
        "trusted": accuracy is not None,
        "drifted": drifted,
        "unfamiliar_share": float((familiar(site.x) > familiar.threshold).double().mean()),
        "to_label": [site.paths[i] for i in _worth_labelling(site.unit, confidence)],
    }


def _expected(held_out: Tensor, mix: dict[int, float], n: int) -> tuple[float, list[float]]:
    """Return the mean over the domains, and a range that allows for the site's `mix` of cells."""
    cells, right, counts = held_out.numpy().T
    domains = np.unique(cells % DOMAINS, return_inverse=True)[1]
    accuracy = float(np.mean(np.bincount(domains, right) / np.bincount(domains, counts)))
    by_cell = dict(zip(map(int, cells), zip(right / counts, counts, strict=True), strict=True))
    scores, sizes = np.array([by_cell.get(cell, (accuracy, math.inf)) for cell in mix]).T
    shares = np.array([*mix.values()])
    low, high = sorted([accuracy, float(shares @ scores)])
    noise = max((shares**2 / sizes).sum(), 1 / counts.sum()) + 1 / n
    middle = min(max(0.5, low - noise), high + noise)  # a flawless few give no certainty
    margin = _Z * math.sqrt(middle * (1 - middle) * noise)
    return accuracy, [max(low - margin, 0.0), min(high + margin, 1.0)]


def _worth_labelling(x: Tensor, confidence: Tensor) -> list[int]:
    """Choose images greedily, each to be near the uncertain images that the others are not near."""
    candidates = confidence.argsort(stable=True)[:_LEAST_SURE]
    distances, weights = torch.cdist(x[candidates], x[candidates]), 1.001 - confidence[candidates]
    nearest, chosen = torch.full([len(candidates)], 2.0), list[int]()
    for _ in range(min(_TO_LABEL, len(candidates))):
        costs = torch.minimum(distances, nearest) @ weights
        costs[chosen] = torch.inf
        chosen.append(int(costs.argmin()))
        nearest = torch.minimum(nearest, distances[chosen[-1]])
    return candidates[chosen].tolist()
