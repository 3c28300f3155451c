"""A gate and low-rank updates inside attention. Neither is in the paper."""

import math
from functools import partial
from typing import Any

import torch
from torch import Tensor, nn
from torch.nn.utils.parametrize import register_parametrization

from ..backbones.block import Changes, gated
from ..backbones.vit import ViT


class AttentionChanges(nn.Module):
    """Holds a gate and a low-rank update for each block from `first` on. Both start inactive.

    `gate` goes from 0 (the prompts are ignored) to 1 (the paper's attention). `up @ down` is added
    to the joined q, k and v weights.
    """

    not_saved = ("first",)

    def __init__(self, vit: ViT, *, gate: bool, rank: int, first: int = 0) -> None:
        super().__init__()
        depth, width, bound = len(vit.blocks) - first, vit.width, 1 / math.sqrt(vit.width)
        self.tokens, self.first = vit.tokens, first
        self.gate = nn.Parameter(torch.zeros(depth)) if gate else None
        self.down = self.up = None
        if rank:
            self.down = nn.Parameter(torch.empty(depth, rank, width).uniform_(-bound, bound))
            self.up = nn.Parameter(torch.zeros(depth, 3 * width, rank))

    def forward(self, block: int) -> Changes:
        if (layer := block - self.first) < 0:
            return Changes()
        gate, down, up = (None if x is None else x[layer] for x in (self.gate, self.down, self.up))
        return Changes(gate, self.tokens, down, up, merged=not self.training)

    @torch.no_grad()
    def merge_into(self, vit: ViT) -> None:
        """Give a replica's blocks new weights, with the low-rank updates in them."""
        if self.up is not None and self.down is not None:
            for block, update in zip(
                vit.blocks[self.first :], (self.up @ self.down).cpu(), strict=True
            ):
                places = vit.qkv_places(block)
                for (owner, name), rows in zip(places, update.chunk(len(places)), strict=True):
                    weight = getattr(owner, name)
                    setattr(owner, name, nn.Parameter(weight + rows.to(weight.dtype), False))

    def hook(self, vit: ViT) -> None:
        """Add hooks to a replica's own attention modules, for the reference model."""
        for layer, block in enumerate(vit.blocks[self.first :], self.first):
            for number, place in enumerate(vit.qkv_places(block) if self.up is not None else ()):
                update = _Updated(partial(self, layer), first_row=number * vit.width)
                register_parametrization(*place, update, unsafe=True)
            if self.gate is not None:
                attention = block.get_submodule("attn")
                attention.register_forward_hook(partial(self._gated, layer), with_kwargs=True)

    def _gated(self, layer: int, attention: Any, args: Any, kwargs: Any, output: Any) -> Any:
        def context(value: Any) -> Any:
            return value[:, : self.tokens] if isinstance(value, Tensor) else value

        own = {key: context(value) for key, value in kwargs.items()}
        if (rope := kwargs.get("rope")) is not None:
            own["rope"] = rope[..., : self.tokens - attention.num_prefix_tokens, :]
        alone = attention.forward(*map(context, args), **own)
        # nn.MultiheadAttention gives a pair.
        pair = isinstance(output, tuple)
        alone, both = (alone[0], output[0]) if pair else (alone, output)
        mixed = gated(alone, both, self(layer).gate)
        return (mixed, *output[1:]) if pair else mixed


class _Updated(nn.Module):
    def __init__(self, changes: partial[Changes], first_row: int) -> None:
        super().__init__()
        self._changes, self._first_row = changes, first_row

    def forward(self, weight: Tensor) -> Tensor:
        return self._changes().added_to(weight, self._first_row)
