"""A model's attention, equations 11 and 12 of the paper, and rollout (Abnar and Zuidema, 2020)."""

from collections.abc import Sequence
from dataclasses import dataclass

import torch
from torch import Tensor

from ..attention import AttentionChanges
from ..backbones import Backbone
from ..backbones.vit import inspect_vit
from ..encoder import FastBlocks, InputAdapter
from ..prompts import Prompts


@dataclass(frozen=True)
class Attention:
    """For one image. Each layer is [heads, queries, keys], context tokens first, prompts last.

    Deep prompts are keys only. Shallow ones flow on, so they are queries too.
    """

    layers: Sequence[Tensor]
    tokens: int  # the context tokens: the class token, any registers, and the patches
    grid: int  # patches along a side

    def context_share(self) -> Tensor:
        """λ of equation 12, as [layers, heads, context tokens]. The prompts take 1 - λ."""
        return torch.stack([a[:, : self.tokens, : self.tokens].sum(-1) for a in self.layers])

    def rollout(self) -> Tensor:
        """How much of the last class token comes from each patch, as [grid, grid]."""
        size = self.layers[0].shape[1]
        identity = flow = torch.eye(size)
        for layer in self.layers:
            # Prompts that live for one layer have no row to follow back, so their columns go.
            mixing = layer.mean(0)[:, :size] + identity
            flow = mixing / mixing.sum(-1, keepdim=True) @ flow
        return flow[0, self.tokens - self.grid**2 : self.tokens].reshape(self.grid, self.grid)


@torch.no_grad()
def attention_of(
    backbone: Backbone,
    prompts: Prompts | None,
    image: Tensor,
    changes: AttentionChanges | None = None,
) -> Attention:
    """`image` is ImageNet-normalised, [3, H, W]."""
    model = backbone.replica()
    vit = inspect_vit(model)
    stack = FastBlocks(vit, prompts, changes, torch.float32)
    model.set_submodule(vit.stack, stack)
    layers = []
    for block in stack.blocks:
        block.register_forward_pre_hook(lambda b, args: layers.append(b.attention(*args[:3])[0]))
    model(InputAdapter(backbone)(image[None]))
    return Attention(layers, vit.tokens, backbone.image_size // vit.patch_size)
