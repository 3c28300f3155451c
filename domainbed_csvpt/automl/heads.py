"""Fits the heads on frozen features, and compares them on folds."""

from contextlib import suppress
from typing import NamedTuple

import numpy as np
import torch
from torch import Tensor

from ..data.splits import Indices
from ..errors import RunError
from ..features.heads import DEFAULT_TEXT_WEIGHT, fit_logistic, fit_text_lda, mixed
from ..features.sampling import balanced_weights, held_out_masks
from ..features.sets import FeatureSet
from ..model.heads import Head

# The first word of a recipe's name is the algorithm under which its model is stored.
AVERAGE, NAMES, LDA, LOGISTIC = "TextLDA with LogisticProbe", "ZeroShot", "TextLDA", "LogisticProbe"
_NAMES_MOSTLY = 0.8  # the names' share where a class has no images, or it could never win
_LEAST_GAIN = 0.01


class Fold(NamedTuple):
    trained: Indices
    scored: Indices


def folds_of(features: FeatureSet, seed: int) -> list[Fold]:
    """Return folds that leave out whole domains or, where there is only one, whole groups.

    A group that spans folds is scored in one of them, and is not trained on there. An image is
    scored only if its fold trains on its class.
    """
    if not (masks := held_out_masks(features)):
        return []
    assert features.groups is not None
    order, y = np.random.default_rng(seed).permutation(len(features)), features.y.numpy()
    _, firsts, members = np.unique(features.groups[order], return_index=True, return_inverse=True)
    leaders = order[firsts][members][order.argsort()]  # one random image stands for each group
    sides = [(~mask & ~mask[leaders], mask & mask[leaders]) for mask in masks]
    folds = [Fold(np.flatnonzero(a), np.flatnonzero(b & np.isin(y, y[a]))) for a, b in sides]
    return [fold for fold in folds if len(fold.scored) and len(set(y[fold.trained])) > 1]


def fit_heads(
    features: FeatureSet, n_classes: int, names: Head | None, strength: float, is_complete: bool
) -> dict[str, Head]:
    """Return the heads by name, with the default first. `names` is the zero-shot head.

    The default averages the two heads that learn from images, and mixes in the names. Their share
    is a half where they label these images perfectly, and zero where they do no better than chance.
    `is_complete` says that no class is known by its name alone.
    """
    x, y, heads = features.x, features.y, {}
    image_head = fit_text_lda(features, n_classes, None, 0.0)
    with suppress(RunError):  # the probe did not converge
        if is_complete:
            heads[LOGISTIC] = fit_logistic(features, n_classes, strength)
    average = mixed(x, image_head, heads.get(LOGISTIC, image_head), 0.5)
    if names is None:
        return {AVERAGE: average, LDA: image_head, **heads}
    accuracy = np.average(names(x).argmax(1) == y, weights=balanced_weights(y.numpy()))
    skill = max(n_classes * float(accuracy) - 1, 0) / (n_classes - 1)
    default = mixed(x, average, names, skill**2 / 2 if is_complete else _NAMES_MOSTLY)
    lda = {LDA: mixed(x, image_head, names, DEFAULT_TEXT_WEIGHT)} if is_complete else {}
    return {AVERAGE: default, NAMES: names, **lda, **heads}


class Scored(NamedTuple):
    """A recipe's logits for the images of one fold."""

    images: Indices
    logits: Tensor


def joined(folds: list[Scored]) -> Scored:
    return Scored(np.concatenate([f.images for f in folds]), torch.cat([f.logits for f in folds]))


def clear_gain(features: FeatureSet, new: list[Scored], old: list[Scored], errors: float) -> float:
    """Return the gain of `new` in balanced accuracy, or 0 if luck could explain it.

    It must gain a point, and this many standard errors, and lose in no fold.
    """
    if not new:
        return 0.0
    scored = features[joined(new).images]
    hits = [(joined(side).logits.argmax(1) == scored.y).double().numpy() for side in (new, old)]
    weights = balanced_weights(scored.y.numpy())
    gains = (hits[0] - hits[1]) * weights / weights.sum()
    assert scored.groups is not None
    error = np.linalg.norm(np.bincount(scored.groups, gains))
    by_fold = np.bincount(np.repeat(range(len(new)), [len(fold.images) for fold in new]), gains)
    is_clear = gains.sum() > max(_LEAST_GAIN, errors * float(error)) and by_fold.min() > -1e-9
    return float(gains.sum()) if is_clear else 0.0
