"""What the readers of open_clip, timm and Hugging Face weights return, and helpers they share."""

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
    """An image tower as its weights were published, with its preprocessing."""

    model: nn.Module
    mean: Sequence[float]
    std: Sequence[float]
    image_size: int  # what its own preprocessing gives
    resize: Callable[[int], None]  # fits `model` to an image size, as its library would
    has_text_tower: bool = False
    logit_shift: float = 0.0  # what SigLIP adds to its scaled cosines
    revision: str | None = None  # the hub's commit, where it is known
    english_only: bool = False  # its text tower has CLIP's English vocabulary
    white: float = 1.0  # the value of a white pixel, before `mean` and `std` are applied
    fault: str | None = None  # why no new run should start on it


def writer(texts: Mapping[str, Any], name: str, tensors: Mapping[str, Tensor]) -> Writer:
    """Return a function that writes the JSON files in `texts`, and the weights as `name`."""

    def write(folder: Path) -> None:
        for file, content in texts.items():
            write_json(folder / file, content)
        write_whole(folder / name, save({k: v.contiguous().clone() for k, v in tensors.items()}))

    return write


def uses_quickgelu(model: nn.Module) -> bool:
    return any(type(layer).__name__ == "QuickGELU" for layer in model.modules())


def resize_positions(table: Tensor, grid: int, *, antialias: bool, kept: int = 1) -> Tensor:
    """Resize a position table bicubically to [kept + grid², d]. The first `kept` rows stay."""
    old = round((len(table) - kept) ** 0.5)
    if old == grid:
        return table
    patches = table[kept:].T.reshape(1, -1, old, old)
    patches = F.interpolate(patches, (grid, grid), mode="bicubic", antialias=antialias)
    return torch.cat([table[:kept], patches.flatten(2)[0].T])
