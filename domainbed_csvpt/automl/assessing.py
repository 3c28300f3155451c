"""Predictions on left-out images -> what to expect of the model, as `auto.json` has it."""

import math
from collections.abc import Sequence
from typing import Any

import numpy as np
from scipy import special, stats

from ..data.splits import Indices
from ..runs.predictions import Predictions
from ..runs.scores import independent, part_of, scores_of

RANGE = 0.8  # of new domains should fall in the range
_LEAST_LEAD = 0.05  # over always naming the commonest class
_BINS = 10
_THRESHOLDS = (0.0, 0.3, 0.4, 0.5, 0.6, 0.7, 0.8, 0.9, 0.95, 0.99)


def assess(
    found: Predictions,
    owners: Indices,
    clusters: Indices,
    domains: Sequence[str],
    classes: Sequence[str],
) -> dict[str, Any]:
    """With one domain, the images were only held out, which says nothing of another."""
    pooled = scores_of(found, clusters, classes)
    by_class = {name: scores["accuracy"] for name, scores in pooled["by_class"].items()}
    parts = {domains[d]: owners == d for d in np.unique(owners)}
    accuracies = {name: part_of(found, own).accuracy() for name, own in parts.items()}
    expected: dict[str, Any] = dict.fromkeys(
        ["expected_accuracy", "expected_range", "expected_balanced_accuracy", "worst_domain"]
    )
    if len(parts) > 1:
        counts = [independent(clusters[own]) for own in parts.values()]
        balanced = [part_of(found, own).balanced_accuracy() for own in parts.values()]
        expected = {
            "expected_accuracy": float(np.mean([*accuracies.values()])),
            "expected_range": expected_range([*accuracies.values()], counts),
            "expected_balanced_accuracy": float(np.mean(balanced)),
            "worst_domain": min(accuracies, key=accuracies.__getitem__),
        }
    return expected | {
        "by_domain": accuracies if len(parts) > 1 else {},
        "by_class": by_class,
        "worst_class": min(by_class, key=by_class.__getitem__),
        "left_out": {key: value for key, value in pooled.items() if key != "by_class"},
        "reliability": _reliability(found),
        "coverage": _coverage(found),
        "warnings": _warnings(found, independent(clusters), classes),
    }


def expected_range(accuracies: Sequence[float], counts: Sequence[float]) -> list[float]:
    """Student's prediction interval for one more domain, on the scale of log odds."""
    sizes, mean = np.array(counts), float(np.mean(accuracies))
    shares = (np.array(accuracies) * sizes + 0.5) / (sizes + 1)
    odds = special.logit(shares)
    # A few domains may agree by luck, but can't be surer than their images allow.
    variance = max(odds.var(ddof=1), np.mean(1 / ((sizes + 1) * shares * (1 - shares))))
    half = stats.t.ppf((1 + RANGE) / 2, len(odds) - 1) * math.sqrt(variance * (1 + 1 / len(odds)))
    low, high = special.expit([odds.mean() - half, odds.mean() + half]).tolist()
    return [min(low, mean), max(high, mean)]


def _warnings(found: Predictions, count: float, classes: Sequence[str]) -> list[str]:
    totals = found.labels.bincount()
    commonest, accuracy = int(totals.max()) / len(found.labels), found.accuracy()
    if accuracy - commonest > max(_LEAST_LEAD, 2 * math.sqrt(commonest * (1 - commonest) / count)):
        return []
    return [
        f"the model {'barely beats' if accuracy > commonest else 'does not beat'} always naming "
        f"the commonest class, {classes[int(totals.argmax())]}: {accuracy:.1%} against "
        f"{commonest:.1%}. Its balanced accuracy is {found.balanced_accuracy():.1%}, where chance "
        f"gives {1 / int((totals > 0).sum()):.1%}."
    ]


def _reliability(found: Predictions) -> list[dict[str, float]]:
    bins = (found.confidences * _BINS).ceil().clamp(1, _BINS).numpy()
    return [
        {
            "confidence": float(part.confidences.mean()),
            "accuracy": part.accuracy(),
            "images": len(part.labels),
        }
        for part in (part_of(found, bins == number) for number in np.unique(bins))
    ]


def _coverage(found: Predictions) -> list[dict[str, float]]:
    """What `predict --min-confidence` would answer, and how well."""
    return [
        {
            "min_confidence": threshold,
            "coverage": float(kept.mean()),
            "accuracy": part_of(found, kept).accuracy(),
        }
        for threshold in _THRESHOLDS
        if (kept := found.confidences.numpy() >= threshold).any()
    ]
