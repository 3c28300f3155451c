"""Scores a method on batches while it trains."""

from collections.abc import Callable, Iterable, Iterator

import torch
from torch import Tensor
from torch.nn import functional as F

from ..data.feeds import Batch
from ..errors import NOT_FINITE, Diverged
from ..hardware import within_memory
from ..runs.predictions import Predictions


@torch.no_grad()
def evaluate(predict: Callable[[Tensor], Tensor], batches: Iterable[Batch]) -> Iterator[Batch]:
    """Yield each batch's logits and labels. A single logit is that of the second of two classes."""
    for x, y in batches:
        logits = within_memory(predict, x)
        yield F.pad(logits, (1, 0)) if logits.shape[1] == 1 else logits, y


def predictions(predict: Callable[[Tensor], Tensor], batches: Iterable[Batch]) -> Predictions:
    parts = [
        (y, logits.argmax(1), logits.float().softmax(1).amax(1), logits.abs().amax(1))
        for logits, y in evaluate(predict, batches)
    ]
    *columns, peaks = (torch.cat(column).cpu() for column in zip(*parts, strict=True))
    check_finite(peaks, "a prediction")
    return Predictions(*columns)


def check_finite(values: Tensor, what: str) -> None:
    """Raise if a value is not finite. This waits for the device."""
    if not torch.isfinite(values).all():
        raise Diverged(f"{what} {NOT_FINITE}: lower lr, or set precision to fp32")
