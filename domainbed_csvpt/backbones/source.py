"""What each source of weights hands over."""

from collections.abc import Callable, Mapping, Sequence
from dataclasses import dataclass
from pathlib import Path
from typing import Any

import torch
from safetensors.torch import save
from torch import Tensor, nn
from torch.nn import functional as F

from ..files import write_json, write_whole

Writer = Callable[[Path], None]  # fills a folder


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


def writer(texts: Mapping[str, Any], name: str, tensors: Mapping[str, Tensor]) -> Writer:
    """Of those JSON files, and of the weights under `name`."""

    def write(folder: Path) -> None:
        for file, content in texts.items():
            write_json(folder / file, content)
        write_whole(folder / name, save({k: v.contiguous().clone() for k, v in tensors.items()}))

    return write


def resize_positions(table: Tensor, grid: int, *, antialias: bool, kept: int = 1) -> Tensor:
    """[kept + g², d] -> [kept + grid², d], bicubically. A class token's row is kept."""
    old = round((len(table) - kept) ** 0.5)
    if old == grid:
        return table
    patches = table[kept:].T.reshape(1, -1, old, old)
    patches = F.interpolate(patches, (grid, grid), mode="bicubic", antialias=antialias)
    return torch.cat([table[:kept], patches.flatten(2)[0].T])
