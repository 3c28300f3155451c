"""Logistic regression on unit features of unaugmented images, solved to convergence."""

from collections.abc import Mapping, Sequence
from typing import Any, ClassVar

import torch
from torch import Tensor
from torch.nn import functional as F

from ..backbones import Backbone
from ..config import STOCK_TRAIN_KEY
from ..model.heads import UnitLinear
from .base import Method, Minibatches, Sources, joined
from .probe import Probe, ProbeSettings


class LogisticProbe(Method):
    """It is fitted to the whole splits. Under stock `train`, it gathers the minibatches."""

    Settings: ClassVar[Any] = ProbeSettings
    fixed = {"data_augmentation": False}
    needs = "features"
    baselines = ["ZeroShot"]
    default_steps = 1

    def __init__(self, backbone: Backbone, classes: Sequence[str], settings: Any) -> None:
        super().__init__(backbone, classes, settings)
        self.probe = self.make_probe()
        self.register_state_dict_pre_hook(_before_storing)

    @classmethod
    def conditions(cls, hparams: Mapping[str, Any]) -> dict[str, Any]:
        return Probe.conditions(hparams)

    @classmethod
    def ignores(cls, values: Mapping[str, Any]) -> set[str]:
        length = () if values.get(STOCK_TRAIN_KEY) else ("batch_size", "steps", "checkpoint_freq")
        return {"lr", "weight_decay", "compile", "patience", "score_step_0", *length}

    def make_head(self, n_features: int, n_classes: int) -> UnitLinear:
        return UnitLinear(n_features, n_classes)

    def make_probe(self) -> Probe:
        return Probe(self.settings.class_balanced, self.settings.probe_strength)

    def fit_before_training(self, sources: Sources) -> None:
        self.probe.fit_splits(self.model.head, self.features, sources)

    @torch.no_grad()
    def update(self, minibatches: Minibatches, unlabeled: object = None) -> dict[str, Tensor]:
        if (strength := self.probe.strength) is not None:
            recorded = {"strength": torch.tensor(strength, dtype=torch.double)}
            return self.losses(*joined(minibatches)) | (recorded if strength else {})
        features, labels = self.probe.gather(self.features, minibatches)
        return {"loss": F.cross_entropy(self.model.head(features), labels)}

    def predict(self, x: Tensor) -> Tensor:
        self.probe.solve_gathered(self.model.head)
        return super().predict(x)


def _before_storing(method: LogisticProbe, *_: object) -> None:
    method.probe.solve_gathered(method.model.head)
