"""The prompts of Li et al., "Learning Common and Specific Visual Prompts for Domain
Generalization" (ACCV 2022). `Prompts.forward` is equations 6 to 8.

B is the batch size, N the number of prompts, M the number of patches, and d the token width.
"""

from typing import NamedTuple

import torch
from torch import Tensor, nn


class Placement(NamedTuple):
    """Where the prompts go."""

    blocks: range  # the blocks that get prompts of their own
    flows_on: bool  # True: their outputs go through the later blocks (9). False: dropped (10).


class Prompts(nn.Module):
    """Holds P (`common`) and W (`generator`) for each prompted layer. A variant may lack one."""

    def __init__(
        self, placement: Placement, n_prompts: int, common: Tensor | None, generator: Tensor | None
    ) -> None:
        """`common` is [layers, N, d], and `generator` is [layers, N, M+1]."""
        super().__init__()
        self.placement, self.layers, self.n_prompts = placement, len(placement.blocks), n_prompts
        self.common = None if common is None else nn.Parameter(common)
        self.generator: nn.Parameter | nn.ModuleList | None = None
        if generator is not None:
            self.generator = nn.Parameter(generator)

    def forward(self, context: Tensor, block: int) -> Tensor:
        """Return the block's prompts, [B, N, d], for the tokens [c, t_1 ... t_M], [B, M+1, d]."""
        layer = block - self.placement.blocks.start
        prompts = context.new_zeros(context.shape[0], self.n_prompts, context.shape[-1])
        if isinstance(self.generator, nn.ModuleList):  # a user's own modules replace W
            prompts = prompts + self.generator[layer](context)
        elif self.generator is not None:
            weights = self.generator[layer].expand(context.shape[0], -1, -1)  # [B, N, M+1]
            prompts = prompts + torch.bmm(weights.to(context.dtype), context)  # (6), (7)
        if self.common is not None:
            prompts = prompts + self.common[layer].to(context.dtype)  # (8)
        return prompts
