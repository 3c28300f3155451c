"""Stops a run that has diverged."""

import torch
from torch import Tensor

from ..errors import RunError


def check_finite(values: Tensor, what: str) -> None:
    """This waits for the device."""
    if not torch.isfinite(values).all():
        raise RunError(f"{what} is not finite: lower lr, or set precision to fp32")
