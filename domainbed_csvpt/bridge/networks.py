"""Gives a stock algorithm our ViT to fine-tune, when `backbone` is among its settings."""

from collections.abc import Sequence
from functools import wraps
from typing import Any

import torch
from domainbed import networks
from torch import Tensor, nn

from ..model.tower import Tower
from .settings import check_images, resolve, uses_our_backbone


class ViTFeaturizer(Tower):
    def __init__(self, input_shape: Sequence[int], hparams: dict[str, Any]) -> None:
        check_images(input_shape, f"backbone {hparams['backbone']}")
        backbone, settings = resolve(hparams)
        super().__init__(backbone, settings.precision)
        self.n_outputs = backbone.n_features
        self.dropout = nn.Dropout(hparams.get("vit_dropout", 0.0))

    def forward(self, images: Tensor) -> Tensor:
        return self.dropout(super().forward(images))

    def precision_on(self, device: torch.device) -> str:
        precision = super().precision_on(device)
        return "fp32" if precision == "fp16" else precision  # no stock algorithm scales its loss


_stock_featurizer = networks.Featurizer


@wraps(_stock_featurizer)
def _featurizer(input_shape: Sequence[int], hparams: dict[str, Any], *more: Any, **kw: Any) -> Any:
    if uses_our_backbone(hparams):
        return ViTFeaturizer(input_shape, hparams)
    return _stock_featurizer(input_shape, hparams, *more, **kw)


networks.Featurizer = _featurizer
