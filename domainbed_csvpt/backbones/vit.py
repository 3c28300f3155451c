"""Finds the parts of an open_clip or timm ViT, and refuses what is no plain ViT."""

from dataclasses import dataclass
from typing import Any, NoReturn

from timm.layers import Attention, PatchEmbed
from timm.models import vision_transformer as timm_vit
from torch import Tensor, nn

from ..errors import InputError


@dataclass(frozen=True)
class ViT:
    """A view of a library's model. `stack` is the path of the module that runs the blocks."""

    patch_embedding: nn.Module  # gives [B, d, rows, columns]
    blocks: list[nn.Module]
    stack: str
    width: int
    patch_size: int
    tokens: int  # M + 1: the class token, any registers, and the patches
    pools_class_token: bool


@dataclass(frozen=True)
class BlockParts:
    """A pre-norm block's weights and layers, under the same names for either library."""

    heads: int
    norm1: Any
    qkv_weight: Tensor
    qkv_bias: Tensor | None
    projection: Any
    scale1: Any
    norm2: Any
    mlp: Any
    scale2: Any


def inspect_vit(model: Any) -> ViT:
    if isinstance(model, timm_vit.VisionTransformer):
        return _timm_vit(model, "blocks")
    if _is_open_clip(model, "TimmModel"):
        if isinstance(model.trunk, timm_vit.VisionTransformer):
            return _timm_vit(model.trunk, "trunk.blocks")
        model = model.trunk
    if _is_open_clip(model, "VisionTransformer"):
        return _open_clip_vit(model)
    if hasattr(model, "visual"):
        raise InputError(f"{type(model).__name__} has two towers: pass its .visual")
    if getattr(model, "rope", None) is not None:
        _refuse(model, "it has rotary position embeddings, which give prompts no position")
    _refuse(model, "it is not open_clip's or timm's VisionTransformer")


def block_parts(block: Any) -> BlockParts:
    attention = block.attn
    if isinstance(block, timm_vit.Block):
        qkv = attention.qkv.weight, attention.qkv.bias
        return BlockParts(
            attention.num_heads, block.norm1, *qkv, attention.proj, block.ls1,
            block.norm2, block.mlp, block.ls2,
        )  # fmt: skip
    qkv = attention.in_proj_weight, attention.in_proj_bias
    return BlockParts(
        attention.num_heads, block.ln_1, *qkv, attention.out_proj, block.ls_1,
        block.ln_2, block.mlp, block.ls_2,
    )  # fmt: skip


def qkv_place(block: Any) -> tuple[nn.Module, str]:
    """The module that holds the joined q, k and v weights, and their name there."""
    if isinstance(block, timm_vit.Block):
        return block.attn.qkv, "weight"
    return block.attn, "in_proj_weight"


def _timm_vit(model: Any, stack: str) -> ViT:
    if not model.has_class_token:
        _refuse(model, "it has no class token")
    if not isinstance(model.patch_embed, PatchEmbed):
        _refuse(model, f"its patches come from a {type(model.patch_embed).__name__}")
    for block in model.blocks:
        if type(block) is not timm_vit.Block:
            _refuse(model, f"its blocks are {type(block).__name__}")
        if not _is_plain(block.attn):
            _refuse(model, "its attention has extra norms or gates")
    return ViT(
        patch_embedding=model.patch_embed.proj,
        blocks=list(model.blocks),
        stack=stack,
        width=model.embed_dim,
        patch_size=model.patch_embed.patch_size[0],
        tokens=model.num_prefix_tokens + model.patch_embed.num_patches,
        pools_class_token=model.global_pool == "token",
    )


def _open_clip_vit(model: Any) -> ViT:
    blocks = list(model.transformer.resblocks)
    for block in blocks:
        if not _is_open_clip(block, "ResidualAttentionBlock"):
            _refuse(model, f"its blocks are {type(block).__name__}")
    if not getattr(model.transformer, "batch_first", True):
        _refuse(model, "its transformer is not batch-first")
    tokens, width = model.positional_embedding.shape
    return ViT(
        patch_embedding=model.conv1,
        blocks=blocks,
        stack="transformer",
        width=width,
        patch_size=model.patch_size[0],
        tokens=tokens,
        pools_class_token=model.pool_type == "tok" and model.attn_pool is None,
    )


def _is_plain(attention: Any) -> bool:
    if type(attention) is not Attention or getattr(attention, "gate", None) is not None:
        return False
    norms = attention.q_norm, attention.k_norm, attention.norm
    return all(isinstance(norm, nn.Identity) for norm in norms)


def _is_open_clip(module: object, name: str) -> bool:
    # By name, because importing open_clip takes seconds that other backbones need not pay.
    return any(
        kind.__name__ == name and kind.__module__.startswith("open_clip.")
        for kind in type(module).__mro__
    )


def _refuse(model: Any, reason: str) -> NoReturn:
    name = getattr(model, "pretrained_cfg", {}).get("architecture", type(model).__name__)
    raise InputError(f"{name} is no plain ViT: {reason}")
