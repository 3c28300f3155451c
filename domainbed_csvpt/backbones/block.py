"""Our own ViT block. It reads a library block's weights, and skips outputs that nothing reads."""

from typing import Any, NamedTuple

import torch
from torch import Tensor, nn
from torch.nn import functional as F

from ..hardware import cpu_has
from .vit import BlockParts

# Up to here, whole attention weights take about as much memory as the rest of a block.
_MAX_KEYS_UNFUSED = 300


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


class Changes(NamedTuple):
    """The trained tensors of one block's attention: a gate and a low-rank update, if any."""

    gate: Tensor | None = None  # how much the context tokens attend to the prompts
    tokens: int = 0  # the context tokens, which come first
    down: Tensor | None = None  # [r, d]
    up: Tensor | None = None  # [3 d, r]
    merged: bool = False  # faster, unless the update's gradient is needed

    def added_to(self, qkv: Tensor, first_row: int = 0) -> Tensor:
        assert self.up is not None and self.down is not None
        with torch.autocast(qkv.device.type, enabled=False):  # 16 bits would round the update off
            return torch.addmm(qkv, self.up[first_row : first_row + len(qkv)], self.down)


class Block(nn.Module):
    """A ViT block made of the layers of `parts`, which must come from a backbone's replica."""

    exact_qkv: Tensor

    def __init__(self, parts: BlockParts, dtype: torch.dtype, *, updated: bool = False) -> None:
        super().__init__()
        self.heads = parts.heads
        self.norm1, self.norm2 = parts.norm1, parts.norm2
        self.scale1, self.scale2 = parts.scale1, parts.scale2
        self.q_norm, self.k_norm, self.inner_norm = parts.q_norm, parts.k_norm, parts.inner_norm
        self.rotate = parts.rotate
        weight, bias = parts.qkv_weight, parts.qkv_bias
        split = len(weight) // 3
        self.q = FrozenLinear(weight[:split], None if bias is None else bias[:split], dtype)
        self.kv = FrozenLinear(weight[split:], None if bias is None else bias[split:], dtype)
        self.register_buffer("exact_qkv", weight.detach() if updated else None)
        self.projection = FrozenLinear(parts.projection.weight, parts.projection.bias, dtype)
        self.mlp = _frozen_mlp(parts.mlp, dtype)
        # On a CPU without AMX, the fused kernel's bf16 gradient is slower than plain products.
        is_slow = dtype == torch.bfloat16 and not cpu_has("amx_tile")
        self.trains_unfused = is_slow and isinstance(self.inner_norm, nn.Identity)

    def forward(
        self,
        x: Tensor,
        prompts: Tensor | None,
        changes: Changes,
        rope: Tensor | None,
        class_token_only: bool,
    ) -> Tensor:
        """Return [B, T, d] for an input of that shape, or [B, 1, d] for the class token alone.

        `prompts`, [B, N, d], are attended to, but their own outputs are not computed.
        """
        q, k, v = self._project(x, prompts, changes, rope, class_token_only)
        unfused = self.trains_unfused and v.requires_grad and v.device.type == "cpu"
        if unfused and k.shape[2] <= _MAX_KEYS_UNFUSED:
            mixed = (_weights(q, k, changes).to(v.dtype) @ v).transpose(1, 2).flatten(2)
        else:
            mixed = self._attend(q, k, v)
            if changes.gate is not None:
                alone = self._attend(*(part[:, :, : changes.tokens] for part in (q, k, v)))
                mixed = gated(alone, mixed, changes.gate)
        x = x[:, :1] if class_token_only else x
        x = x + self.scale1(self.projection(mixed))
        return x + self.scale2(self.mlp(self.norm2(x)))

    def _attend(self, q: Tensor, k: Tensor, v: Tensor) -> Tensor:
        if k.device.type == "mps":  # some versions of torch compute it wrongly there otherwise
            q, k, v = q.contiguous(), k.contiguous(), v.contiguous()
        return self.inner_norm(F.scaled_dot_product_attention(q, k, v).transpose(1, 2).flatten(2))

    def attention(
        self, x: Tensor, prompts: Tensor | None, changes: Changes, rope: Tensor | None
    ) -> Tensor:
        """Return the attention weights, [B, heads, T, T + N]."""
        q, k, _ = self._project(x, prompts, changes, rope, False)
        return _weights(q, k, changes)

    def _project(
        self,
        x: Tensor,
        prompts: Tensor | None,
        changes: Changes,
        rope: Tensor | None,
        class_token_only: bool,
    ) -> tuple[Tensor, Tensor, Tensor]:
        """Return queries, keys and values, each [B, heads, tokens, d / heads]."""
        normed = self.norm1(x).to(self.q.weight.dtype)
        attended, width = normed, x.shape[-1]
        if prompts is not None:
            attended = torch.cat([normed, self.norm1(prompts).to(normed.dtype)], dim=1)
        querying = normed[:, :1] if class_token_only else normed
        if changes.up is None or changes.down is None:
            q, kv = self.q(querying), self.kv(attended)
        elif changes.merged:
            weight = changes.added_to(self.exact_qkv).to(normed.dtype)
            q = F.linear(querying, weight[:width], self.q.bias)
            kv = F.linear(attended, weight[width:], self.kv.bias)
        else:
            low = F.linear(attended, changes.down)
            q = self.q(querying) + F.linear(low[:, : querying.shape[1]], changes.up[:width])
            kv = self.kv(attended) + F.linear(low, changes.up[width:])
        k, v = (part.transpose(1, 2) for part in kv.unflatten(-1, (2, self.heads, -1)).unbind(2))
        q, k = self.q_norm(q.unflatten(-1, (self.heads, -1)).transpose(1, 2)), self.k_norm(k)
        if rope is not None:
            assert self.rotate is not None
            q, k = self.rotate(q, rope), self.rotate(k, rope)
        return q.to(v.dtype), k.to(v.dtype), v


def _weights(q: Tensor, k: Tensor, changes: Changes) -> Tensor:
    exact = torch.promote_types(q.dtype, torch.float32)  # rounded scores double a gradient's error
    with torch.autocast(q.device.type, enabled=False):
        scores = q.to(exact) / q.shape[-1] ** 0.5 @ k.to(exact).mT
    if changes.gate is None:
        return scores.softmax(-1)
    alone = scores[:, :, : changes.tokens, : changes.tokens].softmax(-1)
    alone = F.pad(alone, (0, k.shape[2] - changes.tokens))
    return gated(alone, scores.softmax(-1), changes.gate)


def gated(alone: Tensor, prompted: Tensor, gate: Tensor) -> Tensor:
    """Mix attention without and with the prompts by `gate`. The prompts' own rows are not mixed."""
    context = alone.shape[-2]
    mixed = torch.lerp(alone, prompted[..., :context, :], gate.to(alone.dtype))
    if context == prompted.shape[-2]:
        return mixed
    return torch.cat([mixed, prompted[..., context:, :]], dim=-2)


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
