"""Computes attention as in equations 11 and 12, and its rollout (Abnar and Zuidema, 2020)."""

from collections.abc import Sequence
from dataclasses import dataclass

import torch
from torch import Tensor

from ..backbones import Backbone
from ..model.adapters import AttentionChanges
from ..model.encoder import Cut, InputAdapter, use_fast_layers
from ..model.prompts import Prompts


@dataclass(frozen=True)
class Attention:
    """The attention weights for one image. Each layer is [heads, queries, keys], prompts last.

    Deep prompts are only keys. Shallow prompts pass through all layers, so they are queries too.
    """

    layers: Sequence[Tensor]
    tokens: int  # the context tokens: the class token, any registers, and the patches
    grid: int  # patches along a side
    pooling: Tensor  # how much the image feature reads of each context token

    def context_share(self) -> Tensor:
        """Return λ of equation 12, as [layers, heads, context tokens]. The prompts take 1 - λ."""
        return torch.stack([a[:, : self.tokens, : self.tokens].sum(-1) for a in self.layers])

    def rollout(self) -> Tensor:
        """Return how much of the image feature comes from each patch, as [grid, grid]."""
        size = self.layers[0].shape[1]
        identity = flow = torch.eye(size)
        for layer in self.layers:
            # Deep prompts have no query row to follow back, so their columns are dropped.
            mixing = layer.mean(0)[:, :size] + identity
            flow = mixing / mixing.sum(-1, keepdim=True) @ flow
        patches = flow[: self.tokens, self.tokens - self.grid**2 : self.tokens]
        return (self.pooling @ patches).reshape(self.grid, self.grid)


@torch.no_grad()
def attention_of(
    backbone: Backbone,
    prompts: Prompts | None,
    image: Tensor,
    changes: AttentionChanges | None = None,
) -> Attention:
    """Return the attention for one ImageNet-normalised image, [3, H, W]."""
    vit, model = backbone.vit, backbone.replica()
    stack = use_fast_layers(model, prompts, changes, torch.float32, Cut())
    layers, outputs = [], []
    for block in (layer.block for layer in stack):
        block.register_forward_pre_hook(lambda b, args: layers.append(b.attention(*args[:4])[0]))
    stack[-1].register_forward_hook(lambda _, __, tokens: outputs.append(tokens[0]))
    model(InputAdapter(backbone)(image[None]))
    grid = backbone.image_size // vit.patch_size
    return Attention(layers, vit.tokens, grid, vit.pooling(outputs[0]))
