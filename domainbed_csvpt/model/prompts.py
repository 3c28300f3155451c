"""Equations 6 to 8 of Li et al., "Learning Common and Specific Visual Prompts for Domain
Generalization" (ACCV 2022). B is the batch, N the prompts, M the context tokens, d the width."""

import math
from typing import Literal, NamedTuple

import torch
from torch import Tensor, nn

PromptInit = Literal["stable", "paper"]

# With no P to tell the prompts apart, W starts at this fraction of nn.Linear's range.
# results/svpt-init/ has the source-domain validation that chose them.
LONE_GENERATOR_SCALE = {"deep": 1e-4, "shallow": 0.1}


class Placement(NamedTuple):
    """Where prompts go."""

    blocks: range  # those that get prompts of their own
    flows_on: bool  # (9): the prompts' outputs go through the later blocks; (10): they are dropped


class Prompts(nn.Module):
    """P (`common`) and W (`generator`) for each prompted layer. A variant may lack either."""

    def __init__(
        self,
        placement: Placement,
        n_prompts: int,
        *,
        tokens: int,
        width: int,
        common: bool,
        specific: bool,
    ) -> None:
        super().__init__()
        layers = len(placement.blocks)
        self.placement, self.layers, self.n_prompts = placement, layers, n_prompts
        self.common = nn.Parameter(torch.zeros(layers, n_prompts, width)) if common else None
        self.generator = nn.Parameter(torch.zeros(layers, n_prompts, tokens)) if specific else None

    def forward(self, context: Tensor, block: int) -> Tensor:
        """[c, t_1 ... t_M] as [B, M+1, d] -> the block's prompts, [B, N, d]."""
        layer = block - self.placement.blocks.start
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
            depth = "shallow" if self.placement.flows_on else "deep"
            scale = 1.0 if init == "paper" else LONE_GENERATOR_SCALE[depth]
            bound = scale / math.sqrt(self.generator.shape[-1])
            self.generator.uniform_(-bound, bound)
