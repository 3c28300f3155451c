"""Adapts a head to a new site by expectation-maximisation, with few labels or none."""

import math
from dataclasses import dataclass, replace
from functools import cached_property
from typing import NamedTuple

import numpy as np
import torch
from torch import Tensor
from torch.nn import functional as F

from ..data.splits import Indices
from ..model.heads import Head
from .heads import UNIT_SPREAD_TEMPERATURE, shrunk, spread, top1_temperature
from .sampling import balanced_weights, held_out_masks
from .sets import FeatureSet
from .statistics import Sources

UNLABELLED = -1  # in place of a label
SITE_SHARES = (0.5, 1.0)  # of the site's discriminant in the new head. The rest is the old head.
_ITERATIONS = 10
_REFRESH_EVERY = 3  # iterations, for the covariance, which takes most of the time
_PRIOR_IMAGES = 4  # that a source class mean counts as
_LABEL_WEIGHT = 4  # how many unlabelled images a labelled one counts as
_PRIOR_POWER = 0.5  # of the site's class shares, which keeps absent classes from taking images


class Adaptation(NamedTuple):
    head: Head | None  # None where adapting is not safe
    site_share: float


@dataclass(frozen=True)
class _Start:
    """A head and a summary of its training images. Classes after the head's are new."""

    head: Head
    sources: Sources

    def adapted(self, site: FeatureSet, share: float) -> Head:
        """Return the head for the site, whose labels are `UNLABELLED` where they are not known."""
        sources, x, y = self.sources, site.unit, site.y
        n_classes, width = sources.means.shape
        old, is_labelled, is_source = self._rebalanced, y != UNLABELLED, sources.counts > 0
        in_head = torch.arange(n_classes) < self.head.out_features
        has_mean = is_source | (y[is_labelled].bincount(minlength=n_classes) > 0)
        shares = torch.where(in_head, share * has_mean, 1.0)[:, None]
        prior = width * shrunk(sources.covariance, sources.counts)
        prior_counts, sample = _PRIOR_IMAGES * is_source, sources.sample.x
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
            offsets = sums + counts[:, None] * (centre - sources.means)
            shift = offsets[is_source].sum(0) / counts[is_source].sum().clamp(min=1e-6)
            # The means are relative to `centre`, and the covariance is that of the residuals.
            pulls = prior_counts[:, None] * (sources.means + shift - centre)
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

    def tried(self, site: FeatureSet, held: Indices) -> list[Tensor]:
        """Return logits of the `held` images: the old head's, then those adapted on the others."""
        rest, x = site[~np.isin(np.arange(len(site)), held)], site.x[held]
        n_new = len(self.sources.means) - self.head.out_features
        old = F.pad(self.head(x), (0, n_new), value=-torch.inf)  # it never predicts a new class
        return [old, *(self.adapted(rest, share)(x) for share in SITE_SHARES)]

    @cached_property
    def _rebalanced(self) -> Tensor:
        """Return the old head as rows of [weight, bias], at unit spread, and favouring no class.

        A text head often favours some classes, and the iterations would amplify that.
        """
        sample, head = self.sources.sample, self.head
        scale = spread(head(sample.x)) * head.temperature
        logits = F.linear(sample.x, head.weight, head.bias) / scale / UNIT_SPREAD_TEMPERATURE
        weights = torch.from_numpy(balanced_weights(sample.y.numpy())).float()
        bias, seen = -weights @ logits / weights.sum(), sample.y.unique()
        for _ in range(30):
            bias[seen] -= (weights @ (logits + bias)[:, seen].softmax(1)).clamp(min=1e-6).log()
        bias = head.bias / scale + bias * UNIT_SPREAD_TEMPERATURE
        rows = torch.cat([head.weight / scale, bias[:, None]], dim=1)
        return F.pad(rows, (0, 0, 0, len(self.sources.means) - len(rows)))


@torch.no_grad()
def adapt(head: Head, sources: Sources, site: FeatureSet, drifted: bool) -> Adaptation:
    """Adapt `head` as far as pays on the site's labels or, without enough of those, half way.

    `sources` may have classes after the head's, which the site's labels then introduce.
    """
    start, known = _Start(head, sources), np.flatnonzero(site.y != UNLABELLED)
    folds = [known[mask] for mask in held_out_masks(site[known])] if len(known) else []
    best, gain, temperature = 0, None, None
    if folds:
        y = site.y[np.concatenate(folds)]
        before, *after = map(torch.cat, zip(*(start.tried(site, f) for f in folds), strict=True))
        weights = 1 / (y.bincount()[y] + _PRIOR_IMAGES)  # a class with very few images counts less
        old, *new = (float(weights @ (z.argmax(1) != y).float()) for z in (before, *after))
        best = int(np.argmin(new))
        # Folds that every head gets wholly right tell nothing.
        gain = old - new[best] if old or new[best] else None
        temperature = top1_temperature(after[best], y)
    is_safe = drifted and not _may_be_one_class(sources, site) if gain is None else gain > 0
    if not is_safe and len(sources.means) == head.out_features:
        return Adaptation(None, 0.0)
    adapted = start.adapted(site, SITE_SHARES[best])
    # Without labels to calibrate on, it is as sure of its answers as the old head was.
    temperature = temperature or spread(adapted(site.x)) / spread(head(site.x))
    calibrated = adapted.with_temperature(temperature * UNIT_SPREAD_TEMPERATURE)
    return Adaptation(calibrated, SITE_SHARES[best])


def with_classes(sources: Sources, n_classes: int) -> Sources:
    """Return the sources with further classes, which have no training images."""
    extra = n_classes - len(sources.means)
    means, counts = F.pad(sources.means, (0, 0, 0, extra)), F.pad(sources.counts, (0, extra))
    return replace(sources, means=means, counts=counts)


def _may_be_one_class(sources: Sources, site: FeatureSet) -> bool:
    """Return whether the site varies along the class means about as little as one class does.

    Its shift can't then be told from its class, and the iterations would split that class up.
    """
    if site.y.min() == site.y.max() != UNLABELLED:
        return True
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
