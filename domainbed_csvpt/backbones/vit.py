"""A common view of the ViTs of different libraries, for prompts and for the fast block."""

from abc import ABC, abstractmethod
from collections.abc import Callable
from dataclasses import dataclass, field
from typing import Any, NoReturn

import torch
from torch import Tensor, nn

from ..errors import InputError


class NotPromptable(InputError):
    """A model that gives features, but whose blocks can't take prompts."""


@dataclass(frozen=True)
class BlockParts:
    """A pre-norm block's weights and layers, under the same names for every family."""

    heads: int
    norm1: Any
    qkv_weight: Tensor
    qkv_bias: Tensor | None
    projection: Any
    scale1: Any
    norm2: Any
    mlp: Any
    scale2: Any
    q_norm: Any = field(default_factory=nn.Identity)
    k_norm: Any = field(default_factory=nn.Identity)
    inner_norm: Any = field(default_factory=nn.Identity)  # between the heads and `projection`
    # Applies the model's rotary table to queries or keys of [B, heads, tokens, d / heads].
    rotate: Callable[[Tensor, Tensor], Tensor] | None = None


class ViT(ABC):
    """A view of a library's model. A family's `__init__` refuses what it would compute wrongly."""

    patch_embedding: nn.Module  # gives [B, d, rows, columns]
    blocks: list[nn.Module]
    stack: str  # the path of the list that holds the blocks
    width: int
    patch_size: int
    image_size: tuple[int, int]
    tokens: int  # M + 1: any class token and registers, and then the patches
    pools_class_token: bool

    def __init__(self, model: Any) -> None:
        self.model = model

    @abstractmethod
    def parts(self, block: Any) -> BlockParts: ...

    @abstractmethod
    def qkv_places(self, block: Any) -> list[tuple[nn.Module, str]]:
        """Return the module and name of the q, k and v weights: one if joined, or else three."""

    def pooling(self, tokens: Tensor) -> Tensor:
        """Return each token's weight in the image feature, from the last block's output [T, d]."""
        if self.pools_class_token:
            return torch.eye(self.tokens)[0]
        return torch.full([self.tokens], 1 / self.tokens)


def refuse(model: Any, reason: str) -> NoReturn:
    name = getattr(model, "pretrained_cfg", {}).get("architecture", type(model).__name__)
    raise NotPromptable(f"{name} is not a plain ViT: {reason}")


def fit_rotary(table: Tensor, more: int) -> Tensor:
    """Add rows for `more` tokens to a table of sines and cosines, [..., positions, 2 d].

    The new rows rotate by zero, so that prompts have no position, like registers.
    """
    still = table.new_zeros(*table.shape[:-2], more, table.shape[-1] // 2)
    return torch.cat([table, torch.cat([still, still + 1], dim=-1)], dim=-2)
