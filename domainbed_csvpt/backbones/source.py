"""What each source of weights hands over."""

from collections.abc import Callable, Sequence
from dataclasses import dataclass

import torch
from torch import Tensor, nn
from torch.nn import functional as F


@dataclass(frozen=True)
class Pretrained:
    """An image tower as its weights were published, and what travels with them."""

    model: nn.Module
    mean: Sequence[float]
    std: Sequence[float]
    image_size: int  # what its own preprocessing gives
    resize: Callable[[int], None]  # fits `model` to an image size, as its makers would
    has_text_tower: bool = False
    logit_shift: float = 0.0  # what SigLIP adds to its scaled cosines
    revision: str | None = None  # the hub's commit, where it is known


def resize_positions(table: Tensor, grid: int, *, antialias: bool, kept: int = 1) -> Tensor:
    """[kept + g², d] -> [kept + grid², d], bicubically. A class token's row is kept."""
    old = round((len(table) - kept) ** 0.5)
    if old == grid:
        return table
    patches = table[kept:].T.reshape(1, -1, old, old)
    patches = F.interpolate(patches, (grid, grid), mode="bicubic", antialias=antialias)
    return torch.cat([table[:kept], patches.flatten(2)[0].T])
