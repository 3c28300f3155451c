"""Adapts a head to a new site by expectation-maximisation, with few labels or none."""

import math
from collections.abc import Iterator
from dataclasses import dataclass, replace
from functools import cached_property
from typing import NamedTuple

import numpy as np
import torch
from torch import Tensor
from torch.nn import functional as F

from ..model.heads import Head
from .familiar import cells_of, mixture
from .heads import (
    UNIT_SPREAD_TEMPERATURE,
    fit_text_lda,
    shrunk,
    spread,
    text_weight,
    top1_temperature,
)
from .sampling import balanced_weights, even_order, held_out_masks, occurrences, splits
from .sets import FeatureSet
from .statistics import Sources

UNLABELLED = -1  # in place of a label
SITE_SHARES = (0.5, 1.0)  # of the site's discriminant in the new head. The rest is the old head.
_ITERATIONS = 10
_REFRESH_EVERY = 3  # iterations, for the covariance, which takes most of the time
_PRIOR_IMAGES = 4  # that a source class mean counts as
_LABEL_WEIGHT = 4  # how many unlabelled images a labelled one counts as
_PRIOR_POWER = 0.5  # of the site's class shares, which keeps absent classes from taking images
_TRIAL_IMAGES = 500  # at most, in a trial on a source domain
_TRIALS_WORTH = 50  # the trials on source domains count as this many labelled images of the site


class Adaptation(NamedTuple):
    head: Head | None  # None where no gain is expected
    site_share: float


@dataclass(frozen=True)
class _Start:
    """A head and the statistics of its training images. Classes after the head's are new."""

    head: Head
    statistics: Sources

    def adapted(self, site: FeatureSet, share: float) -> Head:
        """Return the head for the site, whose labels are `UNLABELLED` where they are not known."""
        statistics, x, y = self.statistics, site.unit, site.y
        n_classes, width = statistics.means.shape
        old, is_labelled, is_source = self._rebalanced, y != UNLABELLED, statistics.counts > 0
        in_head = torch.arange(n_classes) < self.head.out_features
        has_mean = is_source | (y[is_labelled].bincount(minlength=n_classes) > 0)
        shares = torch.where(in_head, share * has_mean, 1.0)[:, None]
        prior = width * shrunk(statistics.covariance, statistics.counts)
        prior_counts, sample = _PRIOR_IMAGES * is_source, statistics.sample.x
        weights = torch.where(is_labelled, 1 if is_labelled.all() else _LABEL_WEIGHT, 1.0)[:, None]
        centre = (weights * x).sum(0) / weights.sum()
        centred = x - centre
        scatter = centred.T @ (weights * centred)
        # Labels are a better start than the old head, so with any the first step uses them alone.
        q = (F.linear(x, old[:, :-1], old[:, -1]) / UNIT_SPREAD_TEMPERATURE).softmax(1)
        q = q * ~is_labelled.any()
        for step in range(1 if is_labelled.all() else _ITERATIONS):
            q[is_labelled] = F.one_hot(y[is_labelled], n_classes).float()
            counts, sums = (weights * q).sum(0), (weights * q).T @ centred
            offsets = sums + counts[:, None] * (centre - statistics.means)
            shift = offsets[is_source].sum(0) / counts[is_source].sum().clamp(min=1e-6)
            # The means are relative to `centre`, and the covariance is that of the residuals.
            pulls = prior_counts[:, None] * (statistics.means + shift - centre)
            means = (sums + pulls) / (counts + prior_counts).clamp(min=1e-6)[:, None]
            if step % _REFRESH_EVERY == 0:
                cross = (sums - counts[:, None] * means / 2).T @ means
                factors = torch.linalg.lu_factor(scatter - cross - cross.T + prior)
            weight = torch.linalg.lu_solve(*factors, means.T).T
            new = torch.cat([weight, -(weight * (means / 2 + centre)).sum(1, keepdim=True)], dim=1)
            shifted = torch.cat([old[:, :-1], old[:, -1:] - old[:, :-1] @ shift[:, None]], dim=1)
            new, shifted = (rows - rows[is_source].mean(0) for rows in (new, shifted))
            scale = spread(sample @ new[is_source, :-1].T)
            rows = shares * has_mean[:, None] * new / scale + (1 - shares) * shifted
            head = Head.of(rows[:, :-1], rows[:, -1], UNIT_SPREAD_TEMPERATURE)
            q = (head(x) + _PRIOR_POWER * (counts + 0.5).log()).softmax(1)
        return head

    def logits(self, x: Tensor) -> Tensor:
        """Return the old head's logits. It never predicts a new class."""
        n_new = len(self.statistics.means) - self.head.out_features
        return F.pad(self.head(x), (0, n_new), value=-torch.inf)

    @cached_property
    def _rebalanced(self) -> Tensor:
        """Return the old head as rows of [weight, bias], at unit spread, and favouring no class.

        A text head often favours some classes, and the iterations would amplify that.
        """
        sample, head = self.statistics.sample, self.head
        scale = spread(head(sample.x)) * head.temperature
        logits = F.linear(sample.x, head.weight, head.bias) / scale / UNIT_SPREAD_TEMPERATURE
        weights = torch.from_numpy(balanced_weights(sample.y.numpy())).float()
        bias, seen = -weights @ logits / weights.sum(), sample.y.unique()
        for _ in range(30):
            bias[seen] -= (weights @ (logits + bias)[:, seen].softmax(1)).clamp(min=1e-6).log()
        bias = head.bias / scale + bias * UNIT_SPREAD_TEMPERATURE
        rows = torch.cat([head.weight / scale, bias[:, None]], dim=1)
        return F.pad(rows, (0, 0, 0, len(self.statistics.means) - len(rows)))


class _Trial(NamedTuple):
    logits: list[Tensor]  # before adapting, and then for each of `SITE_SHARES`
    labels: Tensor


@torch.no_grad()
def adapt(head: Head, statistics: Sources, site: FeatureSet) -> Adaptation:
    """Adapt `head` as far as pays on source domains left out in turn, and on the site's labels.

    `statistics` may have classes after the head's, which the site's labels then introduce.
    """
    start, is_labelled = _Start(head, statistics), site.y.numpy() != UNLABELLED
    adds_classes = len(statistics.means) > head.out_features
    if not is_labelled.any() and _may_be_one_class(statistics, site):
        return Adaptation(None, 0.0)
    drifted = _has_drifted(statistics.sample, site)
    on_sources = list(_source_trials(start, site)) if drifted else []
    on_site = [
        _trial(start, site[~np.isin(np.arange(len(site)), held)], site[held])
        for mask in (held_out_masks(site[is_labelled]) if is_labelled.any() else ())
        for held in [np.flatnonzero(is_labelled)[mask]]
    ]
    evidence = [
        (worth, np.mean([_balanced_accuracies(trial) for trial in trials], axis=0))
        for worth, trials in ((_TRIALS_WORTH, on_sources), (is_labelled.sum(), _pooled(on_site)))
        if trials
    ]
    gain, best = None, 0
    if evidence:
        worths, scores = zip(*evidence, strict=True)
        before, *after = np.average(scores, axis=0, weights=worths)
        best = int(np.argmax(after))
        # Trials that every head gets wholly right tell nothing.
        gain = float(after[best] - before) if before < 1 or after[best] < 1 else None
    if not adds_classes and (not drifted if gain is None else gain <= 0):
        return Adaptation(None, 0.0)
    adapted = start.adapted(site, SITE_SHARES[best])
    for trial in _pooled(on_sources + on_site):
        temperature = top1_temperature(trial.logits[1 + best], trial.labels)
        adapted = adapted.with_temperature(temperature * UNIT_SPREAD_TEMPERATURE)
    return Adaptation(adapted, SITE_SHARES[best])


def with_classes(statistics: Sources, n_classes: int) -> Sources:
    """Return the statistics with further classes, which have no training images and no text."""
    extra = n_classes - len(statistics.means)
    means, counts = F.pad(statistics.means, (0, 0, 0, extra)), F.pad(statistics.counts, (0, extra))
    return replace(statistics, means=means, counts=counts, text=None if extra else statistics.text)


def _may_be_one_class(sources: Sources, site: FeatureSet) -> bool:
    """Return whether the site varies along the class means about as little as one class does.

    Its shift can't then be told from its class, and the iterations would split that class up.
    """
    root = torch.linalg.cholesky(shrunk(sources.covariance, sources.counts).double())
    residuals = sources.sample.unit - sources.means[sources.sample.y]
    means, own, usual = (
        torch.linalg.solve_triangular(root, (x - x.mean(0)).double().T, upper=False).T
        for x in (sources.means[sources.counts > 0], site.unit, residuals)
    )
    axes = torch.linalg.svd(means, full_matrices=False)[2][: min(len(means) - 1, len(root) // 2)].T
    along = [(x @ axes).square().sum() for x in (own, usual)]
    odds = [a / (x.square().sum() - a) for a, x in zip(along, (own, usual), strict=True)]
    by_chance = math.sqrt(2 / len(site) / axes.shape[1])
    return bool(odds[0] / odds[1] < max(1 + by_chance, (means @ axes).square().mean() / 4))


def _has_drifted(known: FeatureSet, site: FeatureSet) -> bool:
    cells = torch.from_numpy(cells_of(known.y.numpy(), known.domains))
    return mixture(known.unit, torch.ones(len(known)), cells, site.unit)[1]


def _source_trials(start: _Start, site: FeatureSet) -> Iterator[_Trial]:
    """Adapt to each drifted source domain, left out and cut to the site's size and class shares.

    TextLDA stands in for the old head, which can't be trained again without that domain.
    """
    sources, text = start.statistics.sample, start.statistics.text
    n_classes, is_labelled = start.head.out_features, site.y != UNLABELLED
    weight = text_weight(sources, n_classes, text)
    predicted = start.adapted(site, SITE_SHARES[0])(site.x).argmax(1)
    labelled, unlabelled = (
        labels.bincount(minlength=n_classes)[:n_classes].numpy()
        for labels in (site.y[is_labelled], predicted[~is_labelled])
    )
    for rest, held in splits(sources) if len(np.unique(sources.domains)) > 1 else ():
        if not _has_drifted(rest, held):
            continue
        held = held[even_order(held.y.numpy(), held.domains)]
        y = held.y.numpy()
        place, sizes = occurrences(y), np.bincount(y, minlength=n_classes)
        keeps_label = place < np.minimum(labelled, sizes // 2)[y]
        wanted = unlabelled if unlabelled.any() else labelled
        scale = min(sizes.max() / max(wanted.max(), 1), _TRIAL_IMAGES / max(wanted.sum(), 1))
        # With unlabelled images, the trial is scored on those. Else all the others are scored.
        limit = np.minimum(labelled, sizes // 2) + np.round(wanted * min(scale, 1))
        scored = ~keeps_label & (place < limit[y] if unlabelled.any() else True)
        given = replace(held, labels=np.where(keeps_label, y, UNLABELLED))
        given = given[keeps_label | (scored & unlabelled.any())]
        if len(given) > 1 and scored.any():
            head = fit_text_lda(rest, n_classes, text, weight)
            own = Sources.of(rest, len(start.statistics.means))
            yield _trial(_Start(head, own), given, held[scored])


def _trial(start: _Start, given: FeatureSet, scored: FeatureSet) -> _Trial:
    after = [start.adapted(given, share)(scored.x) for share in SITE_SHARES]
    return _Trial([start.logits(scored.x), *after], scored.y)


def _pooled(trials: list[_Trial]) -> list[_Trial]:
    """Join the trials into one, if there are any."""
    logits = [torch.cat(parts) for parts in zip(*(trial.logits for trial in trials), strict=True)]
    return [_Trial(logits, torch.cat([trial.labels for trial in trials]))] if trials else []


def _balanced_accuracies(trial: _Trial) -> list[float]:
    """Return each candidate's balanced accuracy. A class with very few images counts less."""
    y = trial.labels.numpy()
    weights = 1 / (np.bincount(y)[y] + _PRIOR_IMAGES)
    return [float(np.average(x.argmax(1).numpy() == y, weights=weights)) for x in trial.logits]
