"""The class names' text embeddings as a head. Nothing is trained."""

import torch
from torch import Tensor

from ..heads import CosineHead
from ..words import text_head
from .base import Minibatches, joined
from .linear_probe import LinearProbe


class ZeroShot(LinearProbe):
    def begin(self) -> None:
        assert isinstance(self.model.head, CosineHead)
        self.model.head.start(*text_head(self.backbone, self.model.classes, self.settings))

    @torch.no_grad()
    def update(self, minibatches: Minibatches, unlabeled: object = None) -> dict[str, Tensor]:
        return self.losses(*joined(minibatches))
