"""Solves multinomial logistic regression with an L2 penalty, to convergence."""

from collections.abc import Iterator, Sequence

import torch
from torch import Tensor

from ..errors import RunError

STRENGTHS = (1e-2, 1e-3, 1e-4, 1e-5)
_MOST_ITERATIONS = 5000
_MOST_LOGITS = 2**24  # in memory at a time
_TOLERANCE = 1e-6  # of the largest entry of the preconditioned gradient


def solutions(
    x: Tensor, y: Tensor, shares: Tensor, n_classes: int, strengths: Sequence[float]
) -> Iterator[tuple[Tensor, Tensor]]:
    """Yield W, [classes, features], and b for each strength. Each starts from the one before.

    They minimise Σ shares · cross-entropy(x Wᵀ + b, y) + strength / 2 · |W|². Shares sum to 1.
    """
    x, shares = x.double(), shares.double()[:, None]
    # Pretrained features vary along a few axes far more than along the rest. On those axes, each
    # scaled by its curvature, L-BFGS needs several times fewer steps to the same minimum.
    centre = (shares * x).sum(0)
    x = x - centre
    variances, axes = torch.linalg.eigh(x.T @ (shares * x))
    x = torch.cat([x @ axes, torch.ones_like(shares)], dim=1)
    variances = torch.cat([variances.clamp(min=0), variances.new_ones(1)])
    weights = x.new_zeros(n_classes, x.shape[1])
    for strength in strengths:
        penalty = torch.full_like(variances, strength)
        penalty[-1] = 0  # the bias
        squares = [(part @ weights.T).softmax(1).square().sum(1) for part in _chunks(x, n_classes)]
        curvature = (shares[:, 0] @ (1 - torch.cat(squares)) / n_classes).clamp(min=1e-6)
        scales = (curvature * variances + penalty).rsqrt()
        weights = _minimise(x, y, shares, penalty, weights, scales)
        rotated = weights[:, :-1] @ axes.T
        yield rotated, weights[:, -1] - rotated @ centre


def _chunks(rows: Tensor, n_classes: int) -> tuple[Tensor, ...]:
    return rows.split(max(_MOST_LOGITS // n_classes, 1))


def _minimise(
    x: Tensor, y: Tensor, shares: Tensor, penalty: Tensor, start: Tensor, scales: Tensor
) -> Tensor:
    scaled = start / scales
    optimizer = torch.optim.LBFGS(
        [scaled],
        max_iter=_MOST_ITERATIONS,
        tolerance_grad=_TOLERANCE,
        tolerance_change=1e-14,
        history_size=10,
        line_search_fn="strong_wolfe",
    )

    def objective() -> Tensor:
        weights = scaled * scales
        loss, gradient = (penalty * weights**2).sum() / 2, penalty * weights
        for part, labels, share in zip(
            *(_chunks(t, len(start)) for t in (x, y, shares)), strict=True
        ):
            logs, rows = (part @ weights.T).log_softmax(1), torch.arange(len(part), device=x.device)
            loss -= share[:, 0] @ logs[rows, labels]
            errors = logs.exp_()
            errors[rows, labels] -= 1
            gradient.addmm_(errors.mul_(share).T, part)
        scaled.grad = gradient * scales
        return loss

    optimizer.step(objective)
    assert scaled.grad is not None
    if not scaled.grad.abs().max() < 100 * _TOLERANCE:
        raise RunError(f"the probe did not converge in {_MOST_ITERATIONS} iterations")
    return scaled * scales
