"""Options of the prompt methods that are not in the paper. `CSVPTPlus` turns on the first three.

They are a cosine head, a gate on the prompts, low-rank updates, and cached augmented views.
"""

from collections.abc import Mapping, Sequence
from typing import Annotated, Any, ClassVar, Literal, Self

import torch
from pydantic import Field, model_validator
from torch import Tensor, nn
from torch.nn import functional as F

from ..backbones import Backbone
from ..config import MOST_PROMPTS
from ..errors import InputError
from ..model.adapters import AttentionChanges
from ..model.class_text import HeadSettings, class_words, starts_from_text, text_head
from ..model.heads import CosineHead
from ..model.patching import PromptShape
from . import visual_rounds
from .averaging import AveragingSettings, WithAveraging
from .base import Minibatches, joined
from .class_means import ClassMeans

_GATE_LR_SCALE = 10  # the gate must be able to go all the way from 0 to 1
# A head that starts from text should change slowly. One from a few images should change quickly.
_HEAD_LR_SCALE = {"text": 0.1, "means": 3.0}
# A linear head starts at zero, and the prompts get little gradient until it has grown.
_LINEAR_HEAD_LR_SCALE, _BEST_LINEAR_HEAD_LR = 10.0, 1e-2

LrScale = Annotated[float, Field(ge=0)] | Literal["auto"]


class ExtensionSettings(PromptShape, HeadSettings, AveragingSettings):
    parts = ("head", "head_start", "gate", "averaging", "lora_rank", "prompt_layers", "blend")

    n_prompts: int = Field(default=10, ge=0, le=MOST_PROMPTS)
    views: int = Field(default=0, ge=0, le=MOST_PROMPTS)
    # "auto" goes by the head's start. None is the same, but leaves a linear head at `lr`.
    head_lr_scale: LrScale | None = None
    text_scale: float | None = Field(default=None, gt=0)
    gate: bool = False
    lora_rank: int = Field(default=0, ge=0, le=MOST_PROMPTS)
    lora_lr_scale: float = Field(default=0.2, ge=0)

    @model_validator(mode="after")
    def _trains_something(self) -> Self:
        if not (self.n_prompts or self.lora_rank):
            raise ValueError("setting n_prompts is 0, which needs low-rank updates: set lora_rank")
        return self


class WithExtensions(WithAveraging):
    federated: ClassVar[Any] = visual_rounds.STEPS

    def __init__(self, backbone: Backbone, classes: Sequence[str], settings: Any) -> None:
        super().__init__(backbone, classes, settings)
        self.means = ClassMeans(settings.total_steps)

    @classmethod
    def stored_views(cls, settings: Any) -> int:
        return settings.views if settings.data_augmentation else 0

    @classmethod
    def reads_text(cls, backbone: Backbone, classes: Sequence[str], settings: Any) -> bool:
        class_words(classes, settings)  # a misspelt class is an error with any head
        return settings.head == "cosine" and starts_from_text(backbone, classes, settings)

    @classmethod
    def needs_class_names(cls, settings: Any) -> bool:
        return settings.head_start == "text" and not settings.class_words

    @classmethod
    def check(cls, backbone: Backbone, classes: Sequence[str], settings: Any) -> None:
        super().check(backbone, classes, settings)
        is_cached = cls.first_trained_block(backbone, settings) and not settings.reference
        if settings.views and not (is_cached and settings.data_augmentation):
            raise InputError(
                "setting views stores augmented activations: it needs data_augmentation=true, a "
                "deep variant with fewer prompt_layers than blocks, and reference=false"
            )

    @classmethod
    def check_for_stock_train(cls, settings: Any) -> None:
        if settings.views:
            raise InputError(
                "stock train augments for itself: views needs csvpt sweep, or sweep launch "
                "--command_launcher csvpt"
            )

    @classmethod
    def ignores(cls, values: Mapping[str, Any]) -> set[str]:
        reads_text = values["head"] == "cosine" and values["head_start"] != "means"
        used = {
            "gate": values["n_prompts"],
            "lora_lr_scale": values["lora_rank"],
            "averaging_delay": values["averaging"],
            "head_start": values["head"] == "cosine",
            **dict.fromkeys(("templates", "class_words", "text_scale"), reads_text),
        }
        return {key for key, is_used in used.items() if not is_used}

    @classmethod
    def conditions(cls, hparams: Mapping[str, Any]) -> dict[str, Any]:
        found = super().conditions(hparams)
        if hparams.get("head_lr_scale") is None and cls.defaults.get("head_lr_scale"):
            found["head_lr_scale"] = "auto" if hparams.get("head") == "cosine" else 1.0
        return found

    @property
    def idle_state(self) -> tuple[str, ...]:
        """The attributes that these settings never read. The oldest checkpoints lack them."""
        counts_steps = self.settings.averaging or self.settings.head == "cosine"
        idle = () if self.settings.blend else ("start",)
        return idle if counts_steps else (*idle, "means", "steps_before", "steps_taken")

    def make_attention_changes(self) -> AttentionChanges | None:
        gate, rank = bool(self.settings.gate and self.settings.n_prompts), self.settings.lora_rank
        if not (gate or rank):
            return None
        first = self.first_trained_block(self.backbone, self.settings)
        return AttentionChanges(self.backbone.vit, gate=gate, rank=rank, first=first)

    def make_head(self, n_features: int, n_classes: int) -> nn.Module:
        if self.settings.head == "cosine":
            return CosineHead(n_features, n_classes, self.backbone.logit_shift)
        return super().make_head(n_features, n_classes)

    def lr_scales(self) -> dict[str, float]:
        """Return the factor on the learning rate for each parameter or module that has one."""
        settings, scales = self.settings, {"attention.gate": float(_GATE_LR_SCALE)}
        scales |= dict.fromkeys(("attention.down", "attention.up"), settings.lora_lr_scale)
        if settings.head_lr_scale not in (None, "auto"):
            scales |= dict.fromkeys(("head.weight", "head.bias"), settings.head_lr_scale)
        elif settings.head == "cosine":
            from_text = starts_from_text(self.backbone, self.classes, settings)
            scales["head.weight"] = _HEAD_LR_SCALE["text" if from_text else "means"]
        elif settings.head_lr_scale == "auto" and settings.prompt_init != "paper":
            scales["head"] = min(max(_BEST_LINEAR_HEAD_LR / settings.lr, 1), _LINEAR_HEAD_LR_SCALE)
        return scales

    def parameter_groups(self) -> list[dict[str, Any]]:
        rest, groups = dict(self.trained_model().named_parameters()), []
        for prefix, scale in self.lr_scales().items():
            if names := [name for name in rest if f"{name}.".startswith(f"{prefix}.")]:
                groups.append({"params": [*map(rest.pop, names)], "lr": self.settings.lr * scale})
        return [{"params": list(rest.values())}, *groups]

    def begin(self) -> None:
        if isinstance(head := self.trained_model().head, CosineHead):
            if starts_from_text(self.backbone, self.classes, self.settings):
                rows, scale = text_head(self.backbone, self.classes, self.settings)
                head.start(rows, self.settings.text_scale or scale)
            else:
                self.means.gathering = True
        self.mark_start()

    def skip_start(self) -> None:
        self.means.gathering = False
        self.mark_start()

    def update(self, minibatches: Minibatches, unlabeled: object = None) -> dict[str, Tensor]:
        if self.means.gathering:
            return self._start_head_from_means(*joined(minibatches))
        losses, changes = super().update(minibatches), self.trained_model().attention
        if changes is not None and changes.gate is not None:
            changes.gate.data.clamp_(0, 1)
        return losses

    @torch.no_grad()
    def _start_head_from_means(self, x: Tensor, y: Tensor) -> dict[str, Tensor]:
        features, head = self.features(x), self.trained_model().head
        loss = F.cross_entropy(head(features), y)
        self.means.add(features, y, head)
        self.steps_before += 1
        self.mark_start()
        return {"loss": loss}
