"""One temperature, so that a probability says how often such a label is right at a new domain."""

import math

import torch
from scipy.optimize import minimize_scalar
from torch import Tensor

_BOUNDS = math.log(1e-3), math.log(1e3)


def temperature_for(logits: Tensor, labels: Tensor) -> float:
    """It makes the top label's probability the likeliest account of which were right.

    The other classes play no part, since a few far-off errors would cloud every answer. As in
    Platt's scaling, the targets lie inside 0 and 1, so a flawless sample gives no certainty.
    """
    gaps = logits.double() - logits.amax(1, keepdim=True)
    right = logits.argmax(1) == labels
    hits, misses = int(right.sum()), int((~right).sum())
    targets = torch.where(right, (hits + 1) / (hits + 2), 1 / (misses + 2)).double()
    others = gaps.scatter(1, logits.argmax(1, keepdim=True), -torch.inf)

    def loss(log_temperature: float) -> float:
        odds = -(others / math.exp(log_temperature)).logsumexp(1)
        return float(torch.nn.functional.binary_cross_entropy_with_logits(odds, targets))

    return math.exp(minimize_scalar(loss, bounds=_BOUNDS, method="bounded").x)


def with_temperature(tensors: dict[str, Tensor], temperature: float) -> dict[str, Tensor]:
    """It goes into the head, so every way of loading or exporting the model has it."""
    names = ["head.scale"] if "head.scale" in tensors else ["head.weight", "head.bias"]
    return tensors | {name: tensors[name] / temperature for name in names}
