"""Computes the paired difference of two scores, with its 95% interval.

The interval has two parts. The trials differ by their seeds, which Student's t covers. They are
also scored on much the same images, so the error of that sample does not shrink with more trials.
"""

import math
from collections.abc import Collection
from contextlib import suppress
from dataclasses import dataclass
from statistics import fmean

import numpy as np
from scipy.special import ndtri, stdtrit

from ..errors import InputError
from ..runs.predictions import Predictions, read_predictions
from ..runs.records import select
from ..runs.scores import part_of
from .images import scored_images
from .metrics import Metric
from .scores import Score
from .selection import Choice

_TRIALS = 5  # that the sampling error is estimated from
_RESAMPLES = 200


@dataclass(frozen=True)
class Difference:
    mean: float
    interval: tuple[float, float] | None  # one trial gives none
    trials: int


def paired_difference(
    first: Score, second: Score, metric: Metric, *, any_draws: bool
) -> Difference | None:
    """Return the mean difference over the trials in which both searched equally many draws."""
    both = sorted(first.by_trial.keys() & second.by_trial.keys())
    trials = [t for t in both if any_draws or first.draws[t] == second.draws[t]]
    gaps = np.array([first.by_trial[trial] - second.by_trial[trial] for trial in trials])
    if len(gaps) < 2:
        return Difference(float(gaps[0]), None, 1) if trials else None
    mean = float(gaps.mean())
    of_seeds = stdtrit(len(gaps) - 1, 0.975) * gaps.std(ddof=1) / math.sqrt(len(gaps))
    of_images = ndtri(0.975) * math.sqrt(_variance(first, second, trials[:_TRIALS], metric))
    half = math.hypot(of_seeds, of_images)
    return Difference(mean, (mean - half, mean + half) if math.isfinite(half) else None, len(gaps))


def _variance(first: Score, second: Score, trials: Collection[int], metric: Metric) -> float:
    """Return the variance of the difference from one sample of test images to another."""
    if first.parts:
        pairs = zip(first.parts, second.parts, strict=False)
        parts = [_variance(a, b, trials, metric) for a, b in pairs]
        is_worst = metric.over_domains is min and not first.parts[0].parts
        return max(parts) if is_worst else sum(parts) / len(parts) ** 2
    ours, theirs = (
        {c.run.args["trial_seed"]: c for c in score.choices if c.run.args["trial_seed"] in trials}
        for score in (first, second)
    )
    return fmean(_variance_in_trial(ours[trial], theirs[trial], metric) for trial in trials)


def _variance_in_trial(first: Choice, second: Choice, metric: Metric) -> float:
    ours, theirs = map(_predictions, (first, second))
    if ours is None or theirs is None or not ours.labels.equal(theirs.labels):
        # Without predictions the two are taken as independent, as Agresti and Caffo do.
        counts = [
            scored_images(choice.run, choice.domain) or math.nan for choice in (first, second)
        ]
        shares = [
            (c.accuracy * n + 1) / (n + 2) for c, n in zip((first, second), counts, strict=True)
        ]
        return sum(p * (1 - p) / (n + 2) for p, n in zip(shares, counts, strict=True))
    count = len(ours.labels)
    if score := metric.from_predictions:
        random = np.random.default_rng(0)
        samples = (random.integers(count, size=count) for _ in range(_RESAMPLES))
        gaps = [score(part_of(ours, own)) - score(part_of(theirs, own)) for own in samples]
        return float(np.var(gaps)) + 1 / (count + 2) ** 2
    # Only the images that one of them gets right count. Agresti and Min add half an image to each.
    right, other = (found.predicted == found.labels for found in (ours, theirs))
    won, lost = int((right & ~other).sum()) + 0.5, int((other & ~right).sum()) + 0.5
    return (won + lost - (won - lost) ** 2 / (count + 2)) / (count + 2) ** 2


def _predictions(choice: Choice) -> Predictions | None:
    """Return the chosen checkpoint's predictions, if it is the one whose predictions are stored."""
    with suppress(InputError):
        if choice.step == select(choice.run.records)["step"]:
            return read_predictions(choice.run.folder, *choice.run.scored_splits(choice.domain))
    return None
