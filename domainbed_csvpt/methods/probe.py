"""Fits a head as the converged probe: from whole splits, or from the minibatches that come."""

import hashlib
from collections.abc import Callable, Mapping, Sequence
from typing import Any

import torch
from pydantic import Field
from torch import Tensor, nn
from torch.nn import functional as F

from ..config import Settings
from ..features.logistic import STRENGTHS, solutions
from .base import Minibatches, Sources, joined

_STRENGTH_UNJUDGED = 1e-4  # where too few images were given to hold any out
_HOLD_OUT_EVERY = 5

Features = Callable[[Tensor], Tensor]


class ProbeSettings(Settings):
    probe_strength: float | None = Field(default=None, ge=1e-6, le=1)


class Probe(nn.Module):
    """A module only so that a checkpoint holds its state."""

    not_saved = ("_gathered", "_strengths")  # only stock `train` gathers, and it never resumes

    def __init__(self, settings: ProbeSettings) -> None:
        super().__init__()
        self.class_balanced = settings.class_balanced
        self._strengths = [settings.probe_strength] if settings.probe_strength else STRENGTHS
        self.strength: float | None = None  # set once it has seen the whole splits
        self._gathered: dict[bytes, tuple[Tensor, Tensor]] = {}  # by each image's digest
        self._is_solved = True

    @staticmethod
    def conditions(hparams: Mapping[str, Any]) -> dict[str, Any]:
        return {"fitted_on": "all images" if hparams.get("total_steps") else "minibatches"}

    @property
    def n_gathered(self) -> int:
        return len(self._gathered)

    @torch.no_grad()
    def study(self, head: nn.Module, features: Features, sources: Sources) -> None:
        training, validation = (
            [joined([(features(x), y) for x, y in domain]) for domain in split]
            for split in (sources.training(), sources.validation())
        )
        self.strength = self._solve(head, joined(training), validation, self._strengths)

    @torch.no_grad()
    def gather(self, features: Features, x: Tensor, y: Tensor) -> tuple[Tensor, Tensor]:
        """Sampling repeats images, and each counts once. Gives the batch's features and labels."""
        keys = [
            hashlib.sha256(image.tobytes() + b"%d" % label).digest()
            for image, label in zip(x.cpu().numpy(), y.tolist(), strict=True)
        ]
        if new := list({k: i for i, k in enumerate(keys) if k not in self._gathered}.values()):
            pairs = zip(features(x[new]).split(1), y[new].split(1), strict=True)
            self._gathered.update(zip((keys[i] for i in new), pairs, strict=True))
            self._is_solved = False
        return joined([self._gathered[key] for key in keys])

    def solve_gathered(self, head: nn.Module) -> bool:
        """The strength is chosen on a fifth, and then all are fitted. False if none is new."""
        if self._is_solved:
            return False
        images = [self._gathered[key] for key in sorted(self._gathered)]
        strength = self._strengths[0] if len(self._strengths) == 1 else _STRENGTH_UNJUDGED
        if held := images[_HOLD_OUT_EVERY - 1 :: _HOLD_OUT_EVERY]:
            rest = [image for i, image in enumerate(images, 1) if i % _HOLD_OUT_EVERY]
            strength = self._solve(head, joined(rest), [joined(held)], self._strengths)
        self._solve(head, joined(images), [], [strength])
        self._is_solved = True
        return True

    @torch.no_grad()
    def _solve(
        self,
        head: nn.Module,
        training: tuple[Tensor, Tensor],
        validation: Minibatches,
        strengths: Sequence[float],
    ) -> float:
        """Give the head the solution that is best on `validation`, the first among equals."""
        best: tuple[float, float, dict[str, Tensor]] = -1, 0, {}
        # MPS has no doubles.
        x, y = (part.cpu() if part.device.type == "mps" else part for part in training)
        shares = 1 / y.bincount()[y] if self.class_balanced else torch.ones_like(y)
        shares = shares.double() / shares.double().sum()
        path = solutions(
            F.normalize(x, dim=1), y, shares, len(head.get_parameter("bias")), strengths
        )
        for strength, (weight, bias) in zip(strengths, path, strict=True):
            head.load_state_dict(state := {"weight": weight.float(), "bias": bias.float()})
            score = sum(int((head(x).argmax(1) == y).sum()) / len(y) for x, y in validation)
            if score > best[0]:
                best = score, strength, state
        head.load_state_dict(best[2])
        return best[1]
