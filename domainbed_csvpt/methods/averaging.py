"""The settings `averaging` and `blend`, which store a mix of weights in place of the last ones."""

import copy
import math
from collections.abc import Mapping, Sequence
from functools import cache, partial
from itertools import accumulate
from typing import Any

import torch
from pydantic import Field
from torch import Tensor, nn

from ..backbones import Backbone
from ..config import Settings
from ..model.classifier import Classifier
from ..overrides import overridden
from .base import Method

_BETA = 0.5  # as in CLIPood
_LONGEST_MEMORY = 1000  # steps, of the exponential average


class AveragingSettings(Settings):
    averaging: bool = False
    averaging_delay: int = Field(default=100, ge=0)
    blend: float = Field(default=0.0, ge=0, lt=1)


class WithAveraging(Method):
    """With either setting, a copy named `live` is trained, and `model` holds the mix."""

    def __init__(self, backbone: Backbone, classes: Sequence[str], settings: Any) -> None:
        super().__init__(backbone, classes, settings)
        self.steps_before = self.steps_taken = 0  # without a gradient, and with one
        self.start: list[Tensor] = []  # the weights that a blend moves back towards
        if self._mixes:  # this wraps any subclass's `update` too
            vars(self)["update"] = partial(WithAveraging._update_and_mix, self)

    @classmethod
    def conditions(cls, hparams: Mapping[str, Any]) -> dict[str, Any]:
        has_no_length = hparams.get("averaging") and not hparams.get("total_steps")
        return {"averaging": "exponential"} if has_no_length else {}

    @property
    def _mixes(self) -> bool:
        return bool(self.settings.averaging or self.settings.blend)

    def trained_model(self) -> Classifier:
        """Return the model that the optimiser changes."""
        if not self._mixes:
            return self.model
        if "live" not in self._modules:
            backbone = self.model._backbone
            self.live = copy.deepcopy(self.model, {id(backbone): backbone})
            self.register_state_dict_post_hook(_drop_live)
            self.register_load_state_dict_pre_hook(_copy_to_live)
        return self.live

    def trained_parameters(self) -> list[nn.Parameter]:
        mixed = set(self.model.parameters() if self._mixes else ())
        return [p for p in super().trained_parameters() if p not in mixed]

    def mark_start(self) -> None:
        """Take the present weights as the start of training."""
        if self.settings.blend:
            self.start = [tensor.detach().clone() for tensor in _tensors(self.trained_model())]
        if self._mixes:
            self._mix(1)

    def _update_and_mix(self, *args: Any, **kwargs: Any) -> Any:
        steps_before, settings, share = self.steps_before, self.settings, 1.0
        if settings.blend and not self.start:
            self.mark_start()
        with overridden(self, "model", self.trained_model()):  # so `self.predict` has a gradient
            losses = type(self).update(self, *args, **kwargs)
        if self.steps_before == steps_before:
            self.steps_taken += 1
            if settings.averaging and settings.total_steps is None:
                share = exponential_share(self.steps_taken)
            elif settings.averaging:
                last = settings.total_steps - self.steps_before
                # Resuming takes one trial step, even after the last step.
                share = run_share(min(self.steps_taken, last), last, settings.averaging_delay)
        self._mix(share)
        return losses

    @torch.no_grad()
    def _mix(self, share: float) -> None:
        live, blend = self.trained_model(), self.settings.blend
        down = getattr(live.attention, "down", None)  # blending `up` alone scales a low-rank update
        for i, (mixed, new) in enumerate(zip(_tensors(self.model), _tensors(live), strict=True)):
            if not new.is_floating_point():  # such as a batch norm's counter
                mixed.copy_(new)
            elif blend and new is not down:
                mixed.lerp_(torch.lerp(new, self.start[i].to(new.device), blend), share)
            else:
                mixed.lerp_(new, share)


def run_share(step: int, last: int, delay: int) -> float:
    """Return the newest step's weight in CLIPood's average.

    The average begins after `delay` steps or half of the run, whichever comes first.
    """
    first = min(delay, last // 2)
    return beta_share(max(step - first, 0), last - first, _BETA)


def beta_share(step: int, last: int, beta: float) -> float:
    """Return the weight of `step` in a running average that follows the Beta(β, β) density."""
    return _beta_shares(last, beta)[step]


def exponential_share(step: int) -> float:
    """Return the newest step's weight in an average whose memory grows with the run."""
    return max(9 / (9 + step), 1 / _LONGEST_MEMORY)


@cache
def _beta_shares(last: int, beta: float) -> list[float]:
    places = ((step + 0.5) / (last + 1) for step in range(last + 1))
    weights = [math.pow(4 * x * (1 - x), beta - 1) for x in places]
    return [
        w / total if total else 1.0 for w, total in zip(weights, accumulate(weights), strict=True)
    ]


def _tensors(model: nn.Module) -> list[Tensor]:
    return [*model.parameters(), *model.buffers()]


def _drop_live(_: nn.Module, state: dict[str, Tensor], prefix: str, __: object) -> None:
    for key in [key for key in state if key.startswith(f"{prefix}live.")]:
        del state[key]


def _copy_to_live(_: nn.Module, state: dict[str, Tensor], prefix: str, *__: object) -> None:
    for key in [key for key in state if key.startswith(f"{prefix}model.")]:
        state[key.replace(f"{prefix}model.", f"{prefix}live.", 1)] = state[key]
