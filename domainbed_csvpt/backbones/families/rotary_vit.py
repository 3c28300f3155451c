"""timm's Eva, the ViT with rotary positions: EVA-02, DINOv3 and Perception Encoder."""

from functools import partial
from typing import Any

import torch
from timm.layers import AttentionRope, LayerScale, apply_rot_embed_cat
from timm.models.eva import EvaAttention, EvaBlock
from torch import Tensor, nn

from ..vit import BlockParts, fit_rotary
from .timm_vit import TimmViT


class RotaryViT(TimmViT):
    block_kind = EvaBlock
    attention_kinds = (EvaAttention, AttentionRope)

    def parts(self, block: Any) -> BlockParts:
        attention = block.attn
        layers: list[Any] = [layer for layer, _ in self.qkv_places(block)]
        biases = [x.weight.new_zeros(len(x.weight)) if x.bias is None else x.bias for x in layers]
        if getattr(attention, "q_bias", None) is not None:
            biases = [attention.q_bias, attention.k_bias, attention.v_bias]
        weight = layers[0].weight if len(layers) == 1 else torch.cat([x.weight for x in layers])
        return BlockParts(
            attention.num_heads, block.norm1, weight, torch.cat(biases),
            attention.proj, _scale(block.gamma_1), block.norm2, block.mlp, _scale(block.gamma_2),
            attention.q_norm, attention.k_norm, attention.norm,
            partial(_rotate, attention.num_prefix_tokens, attention.rotate_half),
        )  # fmt: skip

    def qkv_places(self, block: Any) -> list[tuple[nn.Module, str]]:
        names = ["q_proj", "k_proj", "v_proj"] if block.attn.qkv is None else ["qkv"]
        return [(getattr(block.attn, name), "weight") for name in names]


def _scale(gamma: Tensor | None) -> nn.Module:
    if gamma is None:
        return nn.Identity()
    scale = LayerScale(len(gamma))
    scale.gamma = gamma
    return scale


def _rotate(prefix: int, half: bool, x: Tensor, table: Tensor) -> Tensor:
    """Rotate the patch tokens only. They come after `prefix` tokens, and before any prompts."""
    if x.shape[2] <= prefix:
        return x
    table = fit_rotary(table, x.shape[2] - prefix - table.shape[-2])
    turned = apply_rot_embed_cat(x[:, :, prefix:], table, half=half)
    return torch.cat([x[:, :, :prefix], turned.to(x.dtype)], dim=2)
