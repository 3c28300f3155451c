"""Fits a head to convergence, from whole splits or from the minibatches that it is given."""

import hashlib
from collections.abc import Callable, Mapping, Sequence
from typing import Any

import torch
from pydantic import Field
from torch import Tensor, nn
from torch.nn import functional as F

from ..config import STOCK_TRAIN_KEY, Settings
from ..features.heads import DEFAULT_STRENGTH
from ..features.logistic import STRENGTHS, solutions
from ..features.sampling import balanced_weights
from .base import Minibatches, Sources, joined

_HOLD_OUT_EVERY = 5

Features = Callable[[Tensor], Tensor]


class ProbeSettings(Settings):
    probe_strength: float | None = Field(default=None, ge=1e-6, le=1)


class Probe(nn.Module):
    """Fits logistic regression. It is a module only so that a checkpoint holds its state."""

    # Only stock `train` gathers, and it never resumes.
    not_saved: tuple[str, ...] = ("_gathered", "_strengths")

    def __init__(self, class_balanced: bool = False, strength: float | None = None) -> None:
        super().__init__()
        self.class_balanced = class_balanced
        self._strengths = [strength] if strength else STRENGTHS
        self.strength: float | None = None  # set once it has seen the whole splits
        self._gathered: dict[bytes, tuple[Tensor, Tensor, int]] = {}  # by each image's digest
        self._is_solved = True

    @staticmethod
    def conditions(hparams: Mapping[str, Any]) -> dict[str, Any]:
        return {"fitted_on": "minibatches" if hparams.get(STOCK_TRAIN_KEY) else "all images"}

    @property
    def n_gathered(self) -> int:
        return len(self._gathered)

    @torch.no_grad()
    def fit_splits(self, head: nn.Module, features: Features, sources: Sources) -> None:
        """Fit the head to the training splits, with the strength that is best on validation."""
        training, validation = (
            [joined([(features(x), y) for x, y in domain]) for domain in split]
            for split in (sources.training(), sources.validation())
        )
        self.strength = self._solve(head, training, validation, self._strengths)

    @torch.no_grad()
    def gather(self, features: Features, minibatches: Minibatches) -> tuple[Tensor, Tensor]:
        """Keep each image that is new, and return the batch's features and labels."""
        x, y = joined(minibatches)
        domains = [number for number, (_, labels) in enumerate(minibatches) for _ in labels]
        keys = [
            hashlib.sha256(image.tobytes() + b"%d" % label).digest()
            for image, label in zip(x.cpu().numpy(), y.tolist(), strict=True)
        ]
        if new := list({k: i for i, k in enumerate(keys) if k not in self._gathered}.values()):
            for i, row in zip(new, features(x[new]).split(1), strict=True):
                self._gathered[keys[i]] = row, y[i : i + 1], domains[i]
            self._is_solved = False
        return joined([self._gathered[key][:2] for key in keys])

    def solve_gathered(self, head: nn.Module) -> bool:
        """Fit the head to the gathered images. Return False if none of them is new."""
        if self._is_solved:
            return False
        self._fit_images(head, [self._gathered[key] for key in sorted(self._gathered)])
        self._is_solved = True
        return True

    def _fit_images(self, head: nn.Module, gathered: Sequence[tuple[Tensor, Tensor, int]]) -> None:
        """Choose the strength on a fifth of the images, and then fit all of them."""
        images = [image[:2] for image in gathered]
        strength = self._strengths[0] if len(self._strengths) == 1 else DEFAULT_STRENGTH
        if held := images[_HOLD_OUT_EVERY - 1 :: _HOLD_OUT_EVERY]:
            rest = [image for i, image in enumerate(images, 1) if i % _HOLD_OUT_EVERY]
            strength = self._solve(head, rest, [joined(held)], self._strengths)
        self._solve(head, images, [], [strength])

    @torch.no_grad()
    def _solve(
        self,
        head: nn.Module,
        training: Minibatches,
        validation: Minibatches,
        strengths: Sequence[float],
    ) -> float:
        """Give the head the first solution that is best on `validation`. Return its strength."""
        best: tuple[float, float, dict[str, Tensor]] = -1, 0, {}
        # MPS has no doubles.
        x, y = (part.cpu() if part.device.type == "mps" else part for part in joined(training))
        shares = torch.ones(len(y), dtype=torch.double)
        if self.class_balanced:
            shares = torch.from_numpy(balanced_weights(y.cpu().numpy()))
        shares, n_classes = (shares / shares.sum()).to(x.device), len(head.get_parameter("bias"))
        path = solutions(F.normalize(x, dim=1), y, shares, n_classes, strengths)
        for strength, (weight, bias) in zip(strengths, path, strict=True):
            head.load_state_dict(state := {"weight": weight.float(), "bias": bias.float()})
            score = sum(int((head(x).argmax(1) == y).sum()) / len(y) for x, y in validation)
            if score > best[0]:
                best = score, strength, state
        head.load_state_dict(best[2])
        return best[1]
