"""Turns predictions for left-out images into the estimates and warnings of `auto.json`."""

import math
from collections.abc import Mapping, Sequence
from typing import Any

import numpy as np
from scipy import special, stats

from ..features.sets import FeatureSet
from ..runs.predictions import Predictions
from ..runs.scores import independent, part_of, scores_of
from ..training.prepare import RunData
from .sample import class_counts

RANGE = 0.8  # of new domains should fall in the range
NO_ESTIMATES: dict[str, Any] = {
    **dict.fromkeys(["expected_accuracy", "expected_range", "expected_balanced_accuracy"]),
    **dict.fromkeys(["worst_domain", "worst_class", "left_out", "ece_before"]),
    **{"by_domain": {}, "by_class": {}, "reliability": [], "coverage": [], "warnings": []},
}
_LEAST_GAP = 0.05  # between two accuracies, for it to matter
_BINS = 10
_THRESHOLDS = (0.0, 0.3, 0.4, 0.5, 0.6, 0.7, 0.8, 0.9, 0.95, 0.99)


def estimate(found: Predictions, images: FeatureSet, data: RunData) -> dict[str, Any]:
    """Return the estimates. With one domain, there is none for a new domain."""
    assert images.groups is not None
    pooled = scores_of(found, images.groups, data.classes)
    by_class = {name: scores["accuracy"] for name, scores in pooled.pop("by_class").items()}
    confidences = found.confidences.numpy()
    bins = np.ceil(confidences * _BINS).clip(1, _BINS)
    estimates = {
        "by_class": by_class,
        "worst_class": min(by_class, key=by_class.__getitem__),
        "left_out": pooled,
        "reliability": [
            {
                "confidence": float(p.confidences.mean()),
                "accuracy": p.accuracy(),
                "images": len(p[0]),
            }
            for p in (part_of(found, bins == number) for number in np.unique(bins))
        ],
        "coverage": [
            {
                "min_confidence": t,
                "coverage": kept.mean(),
                "accuracy": part_of(found, kept).accuracy(),
            }
            for t in _THRESHOLDS
            if (kept := confidences >= t).any()
        ],
        "warnings": _near_guessing(found, independent(images.groups), data.classes),
    }
    if len(parts := {d: images.domains == d for d in np.unique(images.domains)}) < 2:
        return estimates
    # The sample is even over classes, so each image is weighted by its class's true share.
    cells, drawn = (images.domains, images.y.numpy()), np.zeros_like(listed := class_counts(data))
    np.add.at(drawn, cells, 1)
    weights, hits = listed[cells] / drawn[cells], (found.predicted == found.labels).numpy()
    by_domain = {data.names[d]: np.average(hits[p], weights=weights[p]) for d, p in parts.items()}
    counts = [independent(images.groups[own]) for own in parts.values()]
    balanced = [part_of(found, own).balanced_accuracy() for own in parts.values()]
    return estimates | {
        "expected_accuracy": float(np.mean([*by_domain.values()])),
        "expected_range": expected_range([*by_domain.values()], counts),
        "expected_balanced_accuracy": float(np.mean(balanced)),
        "by_domain": by_domain,
        "worst_domain": min(by_domain, key=by_domain.__getitem__),
    }


def expected_range(accuracies: Sequence[float], counts: Sequence[float]) -> list[float]:
    """Return Student's prediction interval for one more domain, computed on the log odds."""
    sizes, mean = np.array(counts), float(np.mean(accuracies))
    shares = (np.array(accuracies) * sizes + 0.5) / (sizes + 1)
    odds = special.logit(shares)
    # A few domains may agree by luck, so the variance is at least that of sampling their images.
    variance = max(odds.var(ddof=1), np.mean(1 / ((sizes + 1) * shares * (1 - shares))))
    half = stats.t.ppf((1 + RANGE) / 2, len(odds) - 1) * math.sqrt(variance * (1 + 1 / len(odds)))
    low, high = special.expit([odds.mean() - half, odds.mean() + half]).tolist()
    return [min(low, mean), max(high, mean)]


def below_estimate(found: Mapping[str, Any]) -> list[str]:
    """Return a warning for each test domain that scored clearly less than the folds did."""
    expected = found["expected_accuracy"] or (found["left_out"] or {}).get("accuracy", 0)
    return [
        f"{name} scored {scores['accuracy']:.1%}, well below the {expected:.1%} of the folds. "
        "Do not rely on the estimates or on the confidence thresholds for images like those."
        for name, scores in found["test"].items()
        if expected > max(scores["interval"][1], scores["accuracy"] + _LEAST_GAP)
    ]


def _near_guessing(found: Predictions, count: float, classes: Sequence[str]) -> list[str]:
    totals = found.labels.bincount()
    commonest, accuracy = int(totals.max()) / len(found.labels), found.accuracy()
    if accuracy - commonest > max(_LEAST_GAP, 2 * math.sqrt(commonest * (1 - commonest) / count)):
        return []
    return [
        f"the model {'barely beats' if accuracy > commonest else 'does not beat'} always naming "
        f"the commonest class, {classes[int(totals.argmax())]}: {accuracy:.1%} against "
        f"{commonest:.1%}. Its balanced accuracy is {found.balanced_accuracy():.1%}, where chance "
        f"gives {1 / int((totals > 0).sum()):.1%}."
    ]
