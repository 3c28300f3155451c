"""Gated prompts and low-rank updates in the last blocks alone, starting as the converged probe."""

from collections.abc import Mapping, Sequence
from typing import Any

import torch
from torch import Tensor
from torch.nn import functional as F

from ..backbones import Backbone
from ..model.heads import UnitLinear
from .base import Minibatches, Sources, joined
from .csvpt import CSVPT, PromptSettings
from .probe import Probe, ProbeSettings

# Under stock `train`, the probe is fitted to the first minibatches.
_IMAGES_PER_CLASS = 64
_MOST_STEPS = 100


class FastSettings(PromptSettings, ProbeSettings):
    pass


class CSVPTFast(CSVPT):
    Settings = FastSettings
    defaults = {"prompt_layers": 4, "gate": True, "lora_rank": 4, "lora_lr_scale": 1.0}
    defaults |= {"lr": 3e-4, "data_augmentation": False, "head_lr_scale": None}
    fixed = {"head": "linear", "gate": True}  # so that it starts as the probe
    baselines = ["CSVPT", "LogisticProbe"]
    federated = None  # the probe would pool the clients' features

    def __init__(self, backbone: Backbone, classes: Sequence[str], settings: Any) -> None:
        super().__init__(backbone, classes, settings)
        self.probe = Probe(settings.class_balanced, settings.probe_strength)
        self.has_started = False

    @classmethod
    def conditions(cls, hparams: Mapping[str, Any]) -> dict[str, Any]:
        return super().conditions(hparams) | Probe.conditions(hparams)

    def make_head(self, n_features: int, n_classes: int) -> UnitLinear:
        return UnitLinear(n_features, n_classes)

    def skip_start(self) -> None:
        self.has_started = True

    def fit_before_training(self, sources: Sources) -> None:
        self.probe.fit_splits(self.trained_model().head, self._unprompted, sources)
        self.mark_start()

    def update(self, minibatches: Minibatches, unlabeled: object = None) -> dict[str, Tensor]:
        """Take a step. The first has no gradient, so that the probe itself is a checkpoint."""
        if self.has_started:
            return super().update(minibatches)
        self.steps_before += 1
        with torch.no_grad():
            if self.probe.strength is not None:
                self.has_started = True
                return self.losses(*joined(minibatches))
            before, head = self.probe.n_gathered, self.trained_model().head
            features, labels = self.probe.gather(self._unprompted, minibatches)
            most_steps = min((self.settings.total_steps or 10**9) // 10, _MOST_STEPS)
            enough = self.probe.n_gathered >= _IMAGES_PER_CLASS * len(self.model.classes)
            exhausted = self.probe.n_gathered == before
            self.has_started = enough or exhausted or self.steps_before >= most_steps
            if self.has_started:
                self._solve()
            return {"loss": F.cross_entropy(head(features), labels)}

    def predict(self, x: Tensor) -> Tensor:
        self._solve()
        return super().predict(x)

    def _solve(self) -> None:
        if self.probe.solve_gathered(self.trained_model().head):
            self.mark_start()

    def _unprompted(self, x: Tensor) -> Tensor:
        """Return pretrained features: the gate and the low-rank updates are still zero."""
        return x if x.ndim == 2 else self.trained_model().encode(x)
