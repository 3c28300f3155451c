"""CoOp (Zhou et al., 2022): learned context vectors stand before each class name.

It is PromptFL without a server. It uses only what `docs/own-methods.md` offers to any method.
"""

import math
from collections.abc import Mapping
from typing import Any, Self

import torch
from torch import Tensor, nn
from torch.nn import functional as F

from .base import Method, Minibatches

_WARM_UP_LR = 1e-5
_WARM_UP_SHARE = 1 / 50  # its authors warm up for one epoch, and train for 50 or more


class TextHead(nn.Module):
    """Compares unit features with one vector for each class. It stores no text tower."""

    def __init__(self, n_features: int, n_classes: int) -> None:
        super().__init__()
        self.weight = nn.Parameter(torch.zeros(n_classes, n_features), requires_grad=False)

    def forward(self, features: Tensor) -> Tensor:
        return F.normalize(features, dim=1) @ self.weight.T


class CoOp(Method):
    class Settings(Method.named("PromptFL").Settings):  # type: ignore[misc]
        pass

    defaults = {"lr": 2e-3, "batch_size": 32, "data_augmentation": False}
    needs = "text"
    baselines = ["ZeroShot"]

    @classmethod
    def conditions(cls, hparams: Mapping[str, Any]) -> dict[str, Any]:
        return {} if hparams.get("total_steps") else {"schedule": "constant"}

    def make_head(self, n_features: int, n_classes: int) -> TextHead:
        return TextHead(n_features, n_classes)

    def begin(self) -> None:
        shape, decay = (self.settings.n_context, self.text_tower.width), self.settings.weight_decay
        self.context, self.steps_taken = nn.Parameter(0.02 * torch.randn(shape)), 0
        self.optimizer = torch.optim.SGD([self.context], momentum=0.9, weight_decay=decay)
        self._class_vectors()

    def predict(self, x: Tensor) -> Tensor:
        if not self.training:
            return super().predict(x)
        return F.normalize(self.features(x), dim=1) @ self._class_vectors().T

    def update(self, minibatches: Minibatches, unlabeled: object = None) -> dict[str, Tensor]:
        self.optimizer.param_groups[0]["lr"] = self._learning_rate()
        self.steps_taken += 1
        return super().update(minibatches)

    def train(self, mode: bool = True) -> Self:
        """Switch the mode. Before scoring, this brings the head up to date."""
        if not mode:
            with torch.no_grad():
                self._class_vectors()
        return super().train(mode)

    def _class_vectors(self) -> Tensor:
        """Return the scaled embeddings of the class names, and copy them into the head."""
        tower = self.text_tower
        vectors = tower.scale * tower([f"{words}." for words in tower.words], self.context)
        self.model.head.weight.copy_(vectors.detach())
        return vectors

    def _learning_rate(self) -> float:
        """Return the cosine schedule's rate. It is flat where the run's length is unknown."""
        if (total := self.settings.total_steps) is None:
            return self.settings.lr
        if self.steps_taken < _WARM_UP_SHARE * total:
            return _WARM_UP_LR
        return self.settings.lr * (1 + math.cos(math.pi * self.steps_taken / total)) / 2
