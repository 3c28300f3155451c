"""A linear head on the frozen backbone's features."""

from collections.abc import Sequence

from torch import Tensor

from ..backbones import Backbone
from ..config import Settings
from ..model import Classifier
from .base import Method


class LinearProbe(Method):
    """Takes images, or their features, [B, F], where the caller has kept them."""

    def __init__(self, backbone: Backbone, classes: Sequence[str], settings: Settings) -> None:
        super().__init__(Classifier(backbone, None, classes, settings), backbone, settings)

    def predict(self, x: Tensor) -> Tensor:
        return self.model.head(x) if x.ndim == 2 else self.model(x)
