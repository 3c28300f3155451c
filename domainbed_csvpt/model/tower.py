"""A backbone whose every weight is trained."""

import copy

import torch
from torch import Tensor, nn

from ..backbones import Backbone
from ..hardware import resolve_precision, run_in
from .encoder import InputAdapter


class Tower(nn.Module):
    """Computes the features of ImageNet-normalised images with its own copy of the backbone."""

    def __init__(self, backbone: Backbone, precision: str, *, frozen: bool = False) -> None:
        super().__init__()
        self.precision = precision
        self.adapt = InputAdapter(backbone)
        self.vit = backbone.replica() if frozen else copy.deepcopy(backbone.model).requires_grad_()

    def forward(self, images: Tensor) -> Tensor:
        return run_in(self.precision_on(images.device), self.vit, self.adapt(images))

    def precision_on(self, device: torch.device) -> str:
        return resolve_precision(self.precision, device)

    def train(self, mode: bool = True) -> "Tower":
        """Set the mode, but keep dropout and patch dropout off, as they are with prompts."""
        super().train(mode)
        self.vit.eval()
        return self
