"""MIRO: Cha et al., "Domain Generalization by Mutual-Information Regularization with Pre-trained
Models" (ECCV 2022). The whole backbone is trained, and held near a frozen copy of itself."""

import math
from collections.abc import Mapping, Sequence
from contextlib import ExitStack
from typing import Any

import torch
from pydantic import Field
from torch import Tensor, nn
from torch.nn import functional as F

from ..backbones import Backbone
from ..backbones.families import inspect_vit
from ..config import Settings
from ..model.classifier import TunedClassifier
from ..model.tower import Tower
from .base import Method

_FIRST_VARIANCE = 0.1
_LEAST_VARIANCE = 1e-5
_VARIANCE_LR_SCALE = 10


def regulariser(tuned: Sequence[Tensor], frozen: Sequence[Tensor], b: Tensor) -> Tensor:
    """Return MIRO's penalty for each layer's features, [..., d], and b, [layers, d]."""
    variances = F.softplus(b) + _LEAST_VARIANCE
    terms = [
        ((f.to(b.dtype) - f0.to(b.dtype)) ** 2 / variance + variance.log()).mean() / 2
        for f, f0, variance in zip(tuned, frozen, variances, strict=True)
    ]
    return torch.stack(terms).sum()


def compared_blocks(depth: int) -> list[int]:
    """Return the last block of each quarter, counted from 1, such as 3, 6, 9 and 12."""
    return sorted({math.ceil(depth * quarter / 4) for quarter in (1, 2, 3, 4)})


class MiroSettings(Settings):
    miro_lambda: float = Field(default=1.0, ge=0)


class MIRO(Method):
    Settings = MiroSettings
    defaults = {"lr": 5e-5}
    search = {"lr": {"log_uniform": [1e-5, 10**-3.5]}}  # DomainBed's for its fine-tuned baselines
    needs = "vit"

    def __init__(self, backbone: Backbone, classes: Sequence[str], settings: MiroSettings) -> None:
        shape = 1 + len(compared_blocks(len(backbone.vit.blocks))), backbone.vit.width
        super().__init__(backbone, classes, settings)
        start = math.log(math.expm1(_FIRST_VARIANCE - _LEAST_VARIANCE))
        self.b = nn.Parameter(torch.full(shape, start))
        self.optimizer.add_param_group({"params": [self.b], "lr": settings.lr * _VARIANCE_LR_SCALE})
        self._pretrained = _Pretrained(backbone, settings)

    @classmethod
    def ignores(cls, values: Mapping[str, Any]) -> set[str]:
        return {"compile"}

    def make_model(self, classes: Sequence[str]) -> TunedClassifier:
        head = self.make_head(self.backbone.n_features, len(classes))
        return TunedClassifier(self.backbone, classes, self.settings, head)

    def losses(self, x: Tensor, y: Tensor) -> dict[str, Tensor]:
        assert isinstance(self.model, TunedClassifier)
        features, layers = _with_layers(self.model.tower, x)
        cross_entropy = F.cross_entropy(self.model.head(features), y)
        penalty = regulariser(layers, self._pretrained.layers(x), self.b)
        return {"loss": cross_entropy + self.settings.miro_lambda * penalty, "penalty": penalty}


class _Pretrained:
    """Holds the frozen copy. It is not an nn.Module, so that it is never stored."""

    def __init__(self, backbone: Backbone, settings: Settings) -> None:
        self._tower = Tower(backbone, settings.precision, frozen=True)

    @torch.no_grad()
    def layers(self, x: Tensor) -> list[Tensor]:
        if self._tower.adapt.gain.device != x.device:
            self._tower.to(x.device)
        return _with_layers(self._tower, x)[1]


def _with_layers(tower: Tower, x: Tensor) -> tuple[Tensor, list[Tensor]]:
    """Return the image features, and the compared layers' outputs with their channels last."""
    vit = inspect_vit(tower.vit)
    outputs: list[Tensor] = []
    with ExitStack() as hooks:
        blocks = [vit.blocks[number - 1] for number in compared_blocks(len(vit.blocks))]
        for layer in (vit.patch_embedding, *blocks):
            hooks.enter_context(layer.register_forward_hook(lambda _, __, y: outputs.append(y)))
        features = tower(x)
    return features, [outputs[0].movedim(1, -1), *outputs[1:]]
