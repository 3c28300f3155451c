"""Fits linear heads to features: from class names, by logistic regression, and TextLDA."""

import math
from collections.abc import Callable, Sequence
from functools import partial

import numpy as np
import torch
from scipy.optimize import minimize_scalar
from torch import Tensor
from torch.nn import functional as F

from ..model.heads import Head
from .logistic import solutions
from .sampling import balanced_weights, splits
from .sets import FeatureSet

TEXT_WEIGHTS = (0.0, 0.1, 0.2, 0.35, 0.5, 0.8)
DEFAULT_TEXT_WEIGHT = 0.2
DEFAULT_STRENGTH = 1e-4
UNIT_SPREAD_TEMPERATURE = 0.25  # for logits of unit spread, where no folds can choose one
_LEAST_TEXT_SKILL = 0.25  # of the way from chance to perfect accuracy
_STANDARD_ERRORS = 2  # by which another candidate must beat the default


def fit_text(text: Tensor, scale: float) -> Head:
    """Return the zero-shot head for the class names' embeddings and the model's logit scale."""
    return Head.of(F.normalize(text, dim=1), torch.zeros(len(text)), 1 / scale)


def fit_logistic(features: FeatureSet, n_classes: int, strength: float = DEFAULT_STRENGTH) -> Head:
    """Fit class-balanced logistic regression with this L2 penalty."""
    weights = torch.from_numpy(balanced_weights(features.y.numpy()))
    path = solutions(features.unit, features.y, weights / weights.sum(), n_classes, [strength])
    return Head.of(*next(path))


def fit_text_lda(
    features: FeatureSet, n_classes: int, text: Tensor | None = None, weight: float | None = None
) -> Head:
    """Fit a linear discriminant, and mix it with the zero-shot head of the embeddings `text`.

    `weight` is the text's share. Without it, cross-validation chooses it and the temperature.
    """
    factor = 1.0
    if weight is None:
        weight, factor = _choose_text_weight(features, n_classes, text)
    [head] = _text_lda_heads(n_classes, text, features, [weight])
    return head.with_temperature(factor * UNIT_SPREAD_TEMPERATURE)


def _choose_text_weight(
    features: FeatureSet, n_classes: int, text: Tensor | None
) -> tuple[float, float]:
    fit = partial(_text_lda_heads, n_classes, text)
    if text is None:
        return _cross_validate(features, fit, [0.0], 0.0)
    # Names that label the training images little better than chance have no weight by default.
    weights = balanced_weights(features.y.numpy())
    accuracy = np.average((features.unit @ text.T).argmax(1) == features.y, weights=weights)
    error = np.linalg.norm(weights) / weights.sum() / 2
    skill = (n_classes * (accuracy + _STANDARD_ERRORS * error) - 1) / (n_classes - 1)
    default = DEFAULT_TEXT_WEIGHT if skill > _LEAST_TEXT_SKILL else 0.0
    return _cross_validate(features, fit, TEXT_WEIGHTS, default)


def _text_lda_heads(
    n_classes: int, text: Tensor | None, features: FeatureSet, weights: Sequence[float]
) -> list[Head]:
    x = features.unit
    means, counts, covariance = class_moments(x, features.y, n_classes)
    image_head = _discriminant(means, counts, shrunk(covariance, counts))
    text_head = image_head if text is None else fit_text(text, 1)
    return [mixed(x, image_head, text_head, weight) for weight in weights]


def class_moments(x: Tensor, y: Tensor, n_classes: int) -> tuple[Tensor, Tensor, Tensor]:
    """Return the class means, the class counts and the pooled within-class covariance."""
    counts = y.bincount(minlength=n_classes)
    means = x.new_zeros(n_classes, x.shape[1]).index_add_(0, y, x) / counts.clamp(min=1)[:, None]
    residuals = x - means[y]
    return means, counts, residuals.T @ residuals / max(len(x) - int((counts > 0).sum()), 1)


def shrunk(covariance: Tensor, counts: Tensor) -> Tensor:
    """Move a covariance towards a multiple of the identity, the more the fewer images it had."""
    width = len(covariance)
    share = width / (width + int(counts.sum()) - int((counts > 0).sum()))
    variance = float(covariance.trace()) / width
    # With one image a class, or only copies of it, there is no variance to estimate.
    variance = variance if variance > 1e-12 else 1 / width
    return (1 - share) * covariance + share * variance * torch.eye(width)


def _discriminant(means: Tensor, counts: Tensor, covariance: Tensor) -> Head:
    """Return the linear discriminant. A class with no images gets the others' mean logit."""
    weight = torch.linalg.solve(covariance.double(), means.double().T).T
    bias, seen = -(weight * means).sum(1) / 2, counts > 0
    weight, bias = weight - weight[seen].mean(0), bias - bias[seen].mean()
    return Head.of(weight * seen[:, None], bias * seen)


def spread(logits: Tensor) -> float:
    """Return the standard deviation of logits that are centred by row and by column."""
    logits = logits - logits.mean(1, keepdim=True)
    deviation = float((logits - logits.mean(0)).square().mean().sqrt())
    return deviation if deviation > 1e-6 else 1.0


def mixed(x: Tensor, first: Head, second: Head, share: float) -> Head:
    """Average two heads, each scaled to unit spread on `x`. The second has the weight `share`."""
    a, b = (
        weight / spread(head(x)) / head.temperature
        for head, weight in ((first, 1 - share), (second, share))
    )
    weight, bias = a * first.weight + b * second.weight, a * first.bias + b * second.bias
    return Head.of(weight, bias, UNIT_SPREAD_TEMPERATURE)


def fit_temperature(logits: Tensor, labels: Tensor) -> float:
    """Return the temperature that gives the lowest class-balanced log loss.

    Labels are smoothed as in Platt scaling, so that a few right answers give no certainty.
    """
    weights = torch.from_numpy(balanced_weights(labels.numpy())).float()

    def loss(log_temperature: float) -> float:
        scaled, smoothing = logits / math.exp(log_temperature), 1 / (len(labels) + 2)
        losses = F.cross_entropy(scaled, labels, reduction="none", label_smoothing=smoothing)
        return float(losses @ weights)

    return math.exp(minimize_scalar(loss, bounds=(-7, 7), options={"xatol": 1e-2}).x)


def top1_temperature(logits: Tensor, labels: Tensor) -> float:
    """Fit a temperature to top-1 correctness, by binary cross-entropy with Platt's targets."""
    gaps = logits.double() - logits.amax(1, keepdim=True)
    right = logits.argmax(1) == labels
    hits, misses = int(right.sum()), int((~right).sum())
    targets = torch.where(right, (hits + 1) / (hits + 2), 1 / (misses + 2)).double()
    others = gaps.scatter(1, logits.argmax(1, keepdim=True), -torch.inf)

    def loss(log_temperature: float) -> float:
        odds = -(others / math.exp(log_temperature)).logsumexp(1)
        return float(F.binary_cross_entropy_with_logits(odds, targets))

    return math.exp(minimize_scalar(loss, bounds=(-7, 7), method="bounded").x)


def _cross_validate(
    features: FeatureSet,
    fit: Callable[[FeatureSet, Sequence[float]], list[Head]],
    candidates: Sequence[float],
    default: float,
) -> tuple[float, float]:
    """Return the chosen candidate, and the factor that calibrates its temperature.

    It is `default`, unless another has a lower log loss in every fold, and clearly so over all.
    """
    by_fold, labels = [], []
    for rest, held in splits(features):
        by_fold.append([head(held.x) for head in fit(rest, candidates)])
        labels.append(held.y)
    if not labels:
        return default, 1.0
    y, logits = torch.cat(labels), [torch.cat(parts) for parts in zip(*by_fold, strict=True)]
    temperatures = [fit_temperature(own, y) for own in logits]
    scaled = zip(logits, temperatures, strict=True)
    losses = torch.stack([F.cross_entropy(own / t, y, reduction="none") for own, t in scaled])
    chosen = candidates.index(default)
    gains = (losses[chosen] - losses) * torch.from_numpy(balanced_weights(y.numpy()))
    is_clear = gains.sum(1) > _STANDARD_ERRORS * gains.square().sum(1).sqrt()
    for fold in gains.split([len(own) for own in labels], dim=1):
        is_clear &= fold.sum(1) > 0
    if is_clear.any():
        chosen = int((gains.sum(1) * is_clear).argmax())
    return candidates[chosen], temperatures[chosen]
