"""What each source of weights hands over."""

from collections.abc import Callable, Sequence
from dataclasses import dataclass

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


def resize_positions(table: Tensor, grid: int, *, antialias: bool) -> Tensor:
    """[1 + g², d] -> [1 + grid², d], bicubically. The class token's row is kept."""
    old = round((len(table) - 1) ** 0.5)
    if old == grid:
        return table
    patches = table[1:].T.reshape(1, -1, old, old)
    patches = F.interpolate(patches, (grid, grid), mode="bicubic", antialias=antialias)
    resized = table.new_empty(1 + grid * grid, table.shape[1])
    resized[0], resized[1:] = table[0], patches.flatten(2)[0].T
    return resized
