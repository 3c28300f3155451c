"""A frozen image tower, with its preprocessing and the values that identify it."""

import copy
import hashlib
import math
from collections.abc import Sequence
from contextlib import suppress
from dataclasses import dataclass
from functools import cached_property

import numpy as np
import torch
from torch import Tensor, nn

from ..config import (
    BATCH_SIZE,
    FINGERPRINT_KEY,
    LARGE_BATCH_SIZE,
    LARGE_WIDTH,
    OUTPUT_KEY,
    REVISION_KEY,
    AnySettings,
)
from ..errors import InputError
from .families import inspect_vit
from .vit import NotPromptable, ViT

_OUTPUT_TOLERANCE = 1e-3  # relative; other hardware and library versions round differently


@dataclass(frozen=True)
class Backbone:
    """A frozen image tower in fp32 on the CPU. Runs share it, so they work on a `replica()`."""

    name: str
    model: nn.Module
    mean: tuple[float, ...]
    std: tuple[float, ...]
    image_size: int
    n_features: int
    fingerprint: str  # a hash of the weights' values alone
    ordered_digest: str  # a hash of the weights in their order, which a library may change
    output: str  # a summary of the features of a fixed image: compare it with `outputs_match`
    has_text_tower: bool
    english_only: bool
    logit_shift: float
    revision: str | None
    pinned_name: str  # loads these same weights, even after the hub's main branch changes

    @cached_property
    def vit(self) -> ViT:
        return self.require_vit()

    def require_vit(self) -> ViT:
        """Return the model as a ViT, which prompts, MIRO and attention maps need, or raise."""
        try:
            return inspect_vit(self.model)
        except NotPromptable as error:
            raise NotPromptable(
                f"backbone {self.name}: {error}. Prompts, MIRO and attention maps need one; "
                "LogisticProbe, LinearProbe and ZeroShot don't"
            ) from None

    @cached_property
    def is_vit(self) -> bool:
        return patch_size_of(self.model) is not None

    @property
    def identity(self) -> dict[str, str]:
        """The entries that a run records to recognise this backbone later."""
        revision = {REVISION_KEY: self.revision} if self.revision else {}
        return {FINGERPRINT_KEY: self.fingerprint, OUTPUT_KEY: self.output, **revision}

    @cached_property
    def function_digest(self) -> str:
        """A hash of all that the features depend on, such as the kind of GELU. It keys caches."""
        layers = [
            (name, type(layer).__name__, _plain_attributes(layer))
            for name, layer in self.model.named_modules()
        ]
        facts = self.ordered_digest, self.image_size, self.mean, self.std, layers
        return hashlib.sha256(ascii(facts).encode()).hexdigest()

    def replica(self) -> nn.Module:
        """Return a copy to hook, move or cast. It shares the weights' memory until it is moved."""
        shared = {id(p): nn.Parameter(p.data, False) for p in self.model.parameters()}
        return copy.deepcopy(self.model, shared)

    def resolve(self, settings: AnySettings) -> AnySettings:
        """Return `settings` with the values that depend on the backbone filled in."""
        large = self.is_vit and self.vit.width >= LARGE_WIDTH
        batch_size = LARGE_BATCH_SIZE if large else BATCH_SIZE
        batch_size = settings.batch_size or batch_size
        return settings.changed(
            backbone=self.name, image_size=self.image_size, batch_size=batch_size
        )

    def check_fingerprint(self, expected: str, output: str | None = None) -> None:
        """Raise unless this is the backbone that had that fingerprint and that output."""
        if expected != self.fingerprint:
            raise InputError(
                f"backbone {self.name} has other weights ({self.fingerprint[:19]}) than this "
                f"model was trained on ({expected[:19]})"
            )
        if not outputs_match(self.output, output):
            raise InputError(
                f"backbone {self.name} gives other features than when this model was trained: "
                "its mean, its pooling or the order of its weights has changed. Restore its files"
            )


def fixed_image_features(
    model: nn.Module, size: int, mean: Sequence[float], std: Sequence[float]
) -> Tensor:
    """Return the model's output for one image of coloured waves. Stored models rely on it."""
    x = torch.linspace(0, 1, size)
    waves = [torch.sin(n * x + 2 * n * x[:, None] ** 2) for n in (5, 11, 23)]
    image = 0.5 + 0.4 * torch.stack(waves) * x
    image = (image - torch.tensor(mean).view(-1, 1, 1)) / torch.tensor(std).view(-1, 1, 1)
    with torch.autocast("cpu", enabled=False):
        return model(image[None])


def summarise(features: Tensor) -> str:
    """Return 16 fixed random projections of the features, as text."""
    # RandomState's numbers, unlike those of other generators, are the same in every version.
    directions = np.random.RandomState(0).standard_normal((16, features.numel()))
    return " ".join(f"{value:.6g}" for value in directions @ features.flatten().numpy())


def outputs_match(one: str | None, other: str | None) -> bool:
    """Return whether two `Backbone.output` values differ only by rounding. None matches any."""
    if one is None or other is None or one == other:
        return True
    with suppress(ValueError):
        a, b = ([float(word) for word in text.split()] for text in (one, other))
        return math.dist(a, b) <= _OUTPUT_TOLERANCE * math.hypot(*a)
    return False


def patch_size_of(model: nn.Module) -> int | None:
    with suppress(NotPromptable):
        return inspect_vit(model).patch_size
    return None


def _plain_attributes(layer: nn.Module) -> list[tuple[str, object]]:
    return sorted(item for item in vars(layer).items() if type(item[1]) in (bool, int, float, str))
