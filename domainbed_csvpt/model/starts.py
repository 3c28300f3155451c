"""The initial values of P and W. `docs/method.md` has the reasons for each start."""

import math
from typing import Literal

import torch
from torch import Tensor

from ..backbones.vit import ViT

PromptInit = Literal["tokens", "stable", "paper"]

# Without P, nothing else makes the prompts differ, so `stable` gives W this share of its range.
_STABLE_GENERATOR_SCALE = {"deep": 1e-4, "shallow": 0.1}


def common_start(
    vit: ViT, blocks: range, count: int, init: PromptInit, scale: float | None
) -> Tensor:
    """Return P, [layers, N, d]. A given `scale` replaces `init` with a random start."""
    bound = math.sqrt(6 / (3 * vit.patch_size**2 + vit.width))
    factor = float(init != "paper") if scale is None else scale
    common = _uniform(factor * bound, len(blocks), count, vit.width)
    if init == "tokens" and scale is None:
        common += _grey_tokens(vit, blocks)[:, _spaced_patches(vit, count)]
    return common


def generator_start(
    vit: ViT, layers: int, count: int, init: PromptInit, scale: float | None, alone: str | None
) -> Tensor:
    """Return W, [layers, N, M+1]. In a variant without P, `alone` is "deep" or "shallow"."""
    if scale is None and init == "tokens" and alone:
        return torch.eye(vit.tokens)[_spaced_patches(vit, count)].repeat(layers, 1, 1)
    if scale is None:
        scale = 1.0 if init == "paper" else _STABLE_GENERATOR_SCALE[alone] if alone else 0.0
    return _uniform(scale / math.sqrt(vit.tokens), layers, count, vit.tokens)


def _uniform(bound: float, *shape: int) -> Tensor:
    return torch.empty(shape).uniform_(-bound, bound) if bound else torch.zeros(shape)


def _spaced_patches(vit: ViT, count: int) -> Tensor:
    """Return the positions of `count` evenly spaced patch tokens."""
    patches = math.prod(side // vit.patch_size for side in vit.image_size)
    return vit.tokens - patches + (2 * torch.arange(count) + 1) * patches // (2 * count)


@torch.no_grad()
def _grey_tokens(vit: ViT, blocks: range) -> Tensor:
    """Return these blocks' inputs, [layers, M+1, d], for an image of the backbone's mean colour."""
    tokens: list[Tensor] = []
    like, modes = next(vit.model.parameters()), {m: m.training for m in vit.model.modules()}
    hooks = [
        vit.blocks[i].register_forward_pre_hook(lambda _, args: tokens.append(args[0][0]))
        for i in blocks
    ]
    try:
        vit.model.eval()(like.new_zeros(1, 3, *vit.image_size))
    finally:
        for hook in hooks:
            hook.remove()
        for module, training in modes.items():
            module.training = training
    return torch.stack(tokens).float().cpu()
