"""A frozen image tower, and what is known of it."""

import copy
import hashlib
from contextlib import suppress
from dataclasses import dataclass
from functools import cached_property

from torch import nn

from ..config import (
    BATCH_SIZE,
    FINGERPRINT_KEY,
    LARGE_BATCH_SIZE,
    LARGE_WIDTH,
    REVISION_KEY,
    AnySettings,
)
from ..errors import InputError
from .families import inspect_vit
from .vit import NotPromptable, ViT


@dataclass(frozen=True)
class Backbone:
    """A frozen image tower in fp32 on the CPU. Runs share it, so they work on a `replica()`."""

    name: str
    model: nn.Module
    mean: tuple[float, ...]
    std: tuple[float, ...]
    image_size: int
    n_features: int
    fingerprint: str
    has_text_tower: bool
    logit_shift: float
    revision: str | None
    pinned_name: str  # gives these weights, whatever the hub's main branch comes to hold

    @cached_property
    def vit(self) -> ViT:
        return self.require_vit()

    def require_vit(self) -> ViT:
        """For prompts, MIRO and attention maps. All else works on any model."""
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
        """What a run records of its weights, beside their name."""
        revision = {REVISION_KEY: self.revision} if self.revision else {}
        return {FINGERPRINT_KEY: self.fingerprint, **revision}

    @cached_property
    def function_digest(self) -> str:
        """Of all that the features depend on. Equal weights may have another GELU or eps."""
        layers = [
            (name, type(layer).__name__, _plain_attributes(layer))
            for name, layer in self.model.named_modules()
        ]
        facts = self.fingerprint, self.image_size, self.mean, self.std, layers
        return hashlib.sha256(ascii(facts).encode()).hexdigest()

    def replica(self) -> nn.Module:
        """A model to hook, move or cast freely. It shares the weights' memory until it is moved."""
        shared = {id(p): nn.Parameter(p.data, False) for p in self.model.parameters()}
        return copy.deepcopy(self.model, shared)

    def resolve(self, settings: AnySettings) -> AnySettings:
        """`settings`, with those filled in that depend on the backbone."""
        large = self.is_vit and self.vit.width >= LARGE_WIDTH
        batch_size = LARGE_BATCH_SIZE if large else BATCH_SIZE
        batch_size = settings.batch_size or batch_size
        return settings.changed(
            backbone=self.name, image_size=self.image_size, batch_size=batch_size
        )

    def check_fingerprint(self, expected: str) -> None:
        if expected != self.fingerprint:
            raise InputError(
                f"backbone {self.name} has other weights ({self.fingerprint[:19]}) than this "
                f"model was trained on ({expected[:19]})"
            )


def patch_size_of(model: nn.Module) -> int | None:
    with suppress(NotPromptable):
        return inspect_vit(model).patch_size
    return None


def _plain_attributes(layer: nn.Module) -> list[tuple[str, object]]:
    return sorted(item for item in vars(layer).items() if type(item[1]) in (bool, int, float, str))
