"""The converged probe: logistic regression on unit features of unaugmented images."""

import hashlib
from collections.abc import Mapping, Sequence
from typing import Any

import torch
from torch import Tensor
from torch.nn import functional as F

from ..backbones import Backbone
from ..config import ALGORITHM_KEY, Settings
from ..model.heads import UnitLinear
from .base import Method, Minibatches, Sources, joined
from .logistic import solutions

STRENGTHS = (1e-2, 1e-3, 1e-4, 1e-5)
_STRENGTH_UNJUDGED = 1e-4  # where too few images were given to hold any out
_HOLD_OUT_EVERY = 5


class LogisticProbe(Method):
    """Our loop shows it the whole splits. Under another, it gathers the minibatches' images."""

    fixed = {"data_augmentation": False}
    needs = "features"
    baselines = ["ZeroShot"]
    default_steps = 1

    def __init__(self, backbone: Backbone, classes: Sequence[str], settings: Settings) -> None:
        super().__init__(backbone, classes, settings)
        self.strength: float | None = None  # set once it has seen the whole splits
        self._gathered: dict[bytes, tuple[Tensor, Tensor]] = {}  # by each image's digest
        self._is_solved = True
        self.register_state_dict_pre_hook(_before_storing)

    @classmethod
    def conditions(cls, hparams: Mapping[str, Any]) -> dict[str, Any]:
        return {"fitted_on": "all images" if hparams.get("total_steps") else "minibatches"}

    @classmethod
    def ignores(cls, values: Mapping[str, Any]) -> set[str]:
        gathers = ALGORITHM_KEY in values and not values["total_steps"]  # a stock `train`'s record
        return {"lr", "weight_decay", "compile", *(() if gathers else ["batch_size"])}

    def make_head(self, n_features: int, n_classes: int) -> UnitLinear:
        return UnitLinear(n_features, n_classes)

    @torch.no_grad()
    def study(self, sources: Sources) -> None:
        training, validation = (
            [joined([(self.features(x), y) for x, y in domain]) for domain in split]
            for split in (sources.training(), sources.validation())
        )
        self.strength = self._solve(joined(training), validation, STRENGTHS)

    @torch.no_grad()
    def update(self, minibatches: Minibatches, unlabeled: object = None) -> dict[str, Tensor]:
        x, y = joined(minibatches)
        if self.strength is not None:
            return self.losses(x, y) | {"strength": torch.tensor(self.strength, dtype=torch.double)}
        # Sampling repeats images, and each should count once.
        keys = [
            hashlib.sha256(image.tobytes() + b"%d" % label).digest()
            for image, label in zip(x.cpu().numpy(), y.tolist(), strict=True)
        ]
        if new := list({k: i for i, k in enumerate(keys) if k not in self._gathered}.values()):
            pairs = zip(self.features(x[new]).split(1), y[new].split(1), strict=True)
            self._gathered.update(zip((keys[i] for i in new), pairs, strict=True))
            self._is_solved = False
        features, labels = joined([self._gathered[key] for key in keys])
        return {"loss": F.cross_entropy(self.model.head(features), labels)}

    def predict(self, x: Tensor) -> Tensor:
        self.solve_gathered()
        return super().predict(x)

    def solve_gathered(self) -> None:
        """The strength is chosen on a fifth of the images, and then all are fitted."""
        if self._is_solved:
            return
        images = [self._gathered[key] for key in sorted(self._gathered)]
        strength = _STRENGTH_UNJUDGED
        if held := images[_HOLD_OUT_EVERY - 1 :: _HOLD_OUT_EVERY]:
            rest = [image for i, image in enumerate(images, 1) if i % _HOLD_OUT_EVERY]
            strength = self._solve(joined(rest), [joined(held)], STRENGTHS)
        self._solve(joined(images), [], [strength])
        self._is_solved = True

    @torch.no_grad()
    def _solve(
        self, training: tuple[Tensor, Tensor], validation: Minibatches, strengths: Sequence[float]
    ) -> float:
        """Give the head the solution that is best on `validation`, the first among equals."""
        head = self.model.head
        best: tuple[float, float, dict[str, Tensor]] = -1, 0, {}
        # MPS has no doubles.
        x, y = (part.cpu() if part.device.type == "mps" else part for part in training)
        shares = 1 / y.bincount()[y] if self.settings.class_balanced else torch.ones_like(y)
        shares = shares.double() / shares.double().sum()
        path = solutions(F.normalize(x, dim=1), y, shares, len(head.weight), strengths)
        for strength, (weight, bias) in zip(strengths, path, strict=True):
            head.load_state_dict(state := {"weight": weight.float(), "bias": bias.float()})
            score = sum(int((head(x).argmax(1) == y).sum()) / len(y) for x, y in validation)
            if score > best[0]:
                best = score, strength, state
        head.load_state_dict(best[2])
        return best[1]


def _before_storing(probe: LogisticProbe, *_: object) -> None:
    probe.solve_gathered()
