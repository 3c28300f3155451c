"""Estimates from unlabelled features how well a model does at a new site."""

import math
from dataclasses import replace
from typing import Any

import numpy as np
import torch
from scipy import stats
from scipy.optimize import minimize_scalar, nnls
from torch import Tensor

from .heads import class_moments, fit_text_lda, text_weight
from .sampling import splits
from .sets import FeatureSet
from .statistics import Statistics

_COVERAGE = 0.8  # of the range
_DRIFT = 0.005  # the least squared shift that counts, as a share of the variance around the means
_FAR_SHARE = 0.5  # of unfamiliar images, above which the estimate is not trusted
_TO_LABEL, _LEAST_SURE = 10, 1000


def check(statistics: Statistics, site: FeatureSet, logits: Tensor) -> dict[str, Any]:
    """Return the findings of `csvpt check` for the site's features and the model's logits."""
    unfamiliarity, sources = statistics.unfamiliarity.cpu(), statistics.sources
    unfamiliar_share = float((unfamiliarity(site.x) > unfamiliarity.threshold).float().mean())
    drifted = unfamiliar_share > _FAR_SHARE or has_drifted(statistics.sample, site)
    # At a site like the training domains, held-out images are the right guide, and not domains.
    if not (is_new := drifted or has_drifted(sources, site)):
        sources = replace(sources, domains=np.zeros_like(sources.domains))
    reference, errors = _reference_probabilities(statistics, sources, site)
    own, predicted = logits.softmax(1).max(1)
    # The reference head knows only the classes that have training images.
    takes_own = (statistics.counts[predicted] == 0) | (statistics.calibrated and is_new)
    confidence = torch.where(takes_own, own, reference.gather(1, predicted[:, None])[:, 0])
    estimate = float(confidence.mean())
    # It can be as wrong as it was on the folds, or by chance, and on unfamiliar images by more.
    chance = max(estimate * (1 - estimate), 1 / len(site)) / len(site)
    variance = (np.mean(np.square(errors)) if errors else 1 / 12) + chance
    margin = stats.t.ppf((1 + _COVERAGE) / 2, max(len(errors), 1)) * math.sqrt(variance)
    below = math.hypot(margin, estimate * unfamiliar_share / 2) if drifted else margin
    has_domains = len(np.unique(sources.domains)) > 1
    return {
        "expected_accuracy": estimate,
        "expected_range": [max(estimate - below, 0.0), min(estimate + float(margin), 1.0)],
        "trusted": bool(errors) and unfamiliar_share <= _FAR_SHARE and (has_domains or not is_new),
        "drifted": drifted,
        "unfamiliar_share": unfamiliar_share,
        "to_label": [site.paths[i] for i in _worth_labelling(site.unit, confidence)],
    }


def has_drifted(known: FeatureSet, site: FeatureSet) -> bool:
    """Return whether the site's mean feature differs from every mixture of the known images.

    The mixtures are of the means of each class in each domain. So a site is not drifted merely
    because it has few of the classes, or is like only one of the domains.
    """
    cells = np.unique(np.c_[known.domains, known.y], axis=0, return_inverse=True)[1].ravel()
    means, counts, _ = class_moments(known.unit, torch.from_numpy(cells), int(cells.max()) + 1)
    offsets = (means - site.unit.mean(0)).T.double().numpy()
    # The last equation makes the shares sum to about 1.
    system = np.vstack([offsets, np.ones(len(means))])
    shares = nnls(system, np.eye(len(system))[-1], maxiter=30 * len(means))[0]
    shares /= shares.sum()
    variance = float(torch.cdist(site.unit, means).amin(1).square().mean())
    by_chance = 1 / len(site) + (shares**2 / counts.numpy()).sum()
    return bool(np.square(offsets @ shares).sum() > (_DRIFT + 2 * by_chance) * variance + 1e-10)


def matching_temperature(logits: Tensor, labels: Tensor) -> float:
    """Return the temperature at which the mean confidence equals the accuracy."""
    accuracy = (int((logits.argmax(1) == labels).sum()) + 1) / (len(labels) + 2)
    grid = torch.logspace(-3, 3, 25)  # far from the answer the confidence is flat, so bracket it

    def gap(temperature: float) -> float:
        return abs(float((logits / temperature).softmax(1).amax(1).mean()) - accuracy)

    start = min(grid.tolist(), key=gap)
    return float(minimize_scalar(gap, bounds=(start / 2, start * 2)).x)


def _reference_probabilities(
    statistics: Statistics, sources: FeatureSet, site: FeatureSet
) -> tuple[Tensor, list[float]]:
    """Return a calibrated TextLDA's probabilities at the site, and its estimate's error by fold.

    It stands in for the model, which can't be trained again with each source domain left out.
    """
    n_classes = len(statistics.means)
    weight = text_weight(sources, n_classes, statistics.text)
    head = fit_text_lda(sources, n_classes, statistics.text, weight)
    folds = [
        (fit_text_lda(rest, n_classes, statistics.text, weight)(held.x), held.y)
        for rest, held in splits(sources)
    ]
    if not folds:
        return head(site.x).softmax(1), []
    temperature = matching_temperature(*map(torch.cat, zip(*folds, strict=True)))
    # The temperature was fitted to these folds, which makes their errors look smaller.
    correction = len(folds) / max(len(folds) - 1, 1)
    errors = [
        correction
        * float(((x / temperature).softmax(1).amax(1) - (x.argmax(1) == y).float()).mean())
        for x, y in folds
    ]
    return (head(site.x) / temperature).softmax(1), errors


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
