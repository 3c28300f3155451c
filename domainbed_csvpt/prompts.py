"""Equations 6 to 8 of Li et al., "Learning Common and Specific Visual Prompts for Domain
Generalization" (ACCV 2022). B is the batch, N the prompts, M the context tokens, d the width."""

import math

import torch
from torch import Tensor, nn

from .config import PromptInit

# With no P to tell the prompts apart, W starts at this fraction of nn.Linear's range.
# results/svpt-init/ has the source-domain validation that chose them.
LONE_GENERATOR_SCALE = {"deep": 1e-4, "shallow": 0.1}


class Prompts(nn.Module):
    """P (`common`) and W (`generator`) for each prompted layer. A variant may lack either."""

    def __init__(
        self, *, layers: int, n_prompts: int, tokens: int, width: int, common: bool, specific: bool
    ) -> None:
        super().__init__()
        self.layers, self.n_prompts = layers, n_prompts
        self.common = nn.Parameter(torch.zeros(layers, n_prompts, width)) if common else None
        self.generator = nn.Parameter(torch.zeros(layers, n_prompts, tokens)) if specific else None

    def forward(self, context: Tensor, layer: int) -> Tensor:
        """[c, t_1 ... t_M] as [B, M+1, d] -> the layer's prompts, [B, N, d]."""
        prompts = context.new_zeros(context.shape[0], self.n_prompts, context.shape[-1])
        if self.generator is not None:
            weights = self.generator[layer].expand(context.shape[0], -1, -1)  # [B, N, M+1]
            prompts = prompts + torch.bmm(weights.to(context.dtype), context)  # (6), (7)
        if self.common is not None:
            prompts = prompts + self.common[layer].to(context.dtype)  # (8)
        return prompts

    @torch.no_grad()
    def initialise(self, init: PromptInit, patch_size: int) -> None:
        """Prompts that start equal get equal gradients, so "stable" draws them apart."""
        if self.common is not None and init == "stable":
            bound = math.sqrt(6 / (3 * patch_size**2 + self.common.shape[-1]))
            self.common.uniform_(-bound, bound)
        if self.generator is not None and (init == "paper" or self.common is None):
            depth = "deep" if self.layers > 1 else "shallow"
            scale = 1.0 if init == "paper" else LONE_GENERATOR_SCALE[depth]
            bound = scale / math.sqrt(self.generator.shape[-1])
            self.generator.uniform_(-bound, bound)
