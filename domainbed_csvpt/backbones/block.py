"""Our own ViT block. It reads a library block's weights, and skips outputs that nothing reads."""

from typing import Any

import torch
from torch import Tensor, nn
from torch.nn import functional as F

from .vit import BlockParts


class FrozenLinear(nn.Module):
    """A linear layer that is stored in the working precision, so that no step casts it."""

    weight: Tensor
    bias: Tensor | None

    def __init__(self, weight: Tensor, bias: Tensor | None, dtype: torch.dtype) -> None:
        super().__init__()
        self.register_buffer("weight", weight.detach().to(dtype))
        self.register_buffer("bias", None if bias is None else bias.detach().to(dtype))

    def forward(self, x: Tensor) -> Tensor:
        return F.linear(x, self.weight, self.bias)


class Block(nn.Module):
    """Takes over the layers of `parts`, which must come from a replica of the backbone."""

    def __init__(self, parts: BlockParts, dtype: torch.dtype) -> None:
        super().__init__()
        self.heads = parts.heads
        self.norm1, self.norm2 = parts.norm1, parts.norm2
        self.scale1, self.scale2 = parts.scale1, parts.scale2
        weight, bias = parts.qkv_weight, parts.qkv_bias
        split = len(weight) // 3
        self.q = FrozenLinear(weight[:split], None if bias is None else bias[:split], dtype)
        self.kv = FrozenLinear(weight[split:], None if bias is None else bias[split:], dtype)
        self.projection = FrozenLinear(parts.projection.weight, parts.projection.bias, dtype)
        self.mlp = _frozen_mlp(parts.mlp, dtype)

    def forward(self, x: Tensor, prompts: Tensor | None, class_token_only: bool) -> Tensor:
        """[B, T, d] -> [B, T, d], or [B, 1, d] for the class token alone.

        `prompts`, [B, N, d], are attended to, but their own outputs are not computed.
        """
        mixed = F.scaled_dot_product_attention(*self._project(x, prompts, class_token_only))
        x = x[:, :1] if class_token_only else x
        x = x + self.scale1(self.projection(mixed.transpose(1, 2).flatten(2)))
        return x + self.scale2(self.mlp(self.norm2(x)))

    def attention(self, x: Tensor, prompts: Tensor | None) -> Tensor:
        """The weights that fused attention never holds whole: [B, heads, T, T + N]."""
        q, k, _ = self._project(x, prompts, False)
        return (q @ k.mT / q.shape[-1] ** 0.5).softmax(-1)

    def _project(
        self, x: Tensor, prompts: Tensor | None, class_token_only: bool
    ) -> tuple[Tensor, Tensor, Tensor]:
        """Queries, keys and values, each [B, heads, tokens, d / heads]."""
        normed = self.norm1(x).to(self.q.weight.dtype)
        attended = normed
        if prompts is not None:
            attended = torch.cat([normed, self.norm1(prompts).to(normed.dtype)], dim=1)
        q = self.q(normed[:, :1] if class_token_only else normed).unflatten(-1, (self.heads, -1))
        k, v = self.kv(attended).unflatten(-1, (2, self.heads, -1)).unbind(2)
        return q.transpose(1, 2), k.transpose(1, 2), v.transpose(1, 2)


def _frozen_mlp(mlp: Any, dtype: torch.dtype) -> nn.Module:
    if type(getattr(mlp, "gelu", None)).__name__ == "QuickGELU":
        # x sigmoid(1.702 x) is SiLU(1.702 x) / 1.702: one pass over the widest tensor, not three.
        return nn.Sequential(
            FrozenLinear(mlp.c_fc.weight * 1.702, mlp.c_fc.bias * 1.702, dtype),
            nn.SiLU(),
            FrozenLinear(mlp.c_proj.weight / 1.702, mlp.c_proj.bias, dtype),
        )
    for name, layer in list(mlp.named_children()):
        if isinstance(layer, nn.Linear):
            setattr(mlp, name, FrozenLinear(layer.weight, layer.bias, dtype))
    return mlp
