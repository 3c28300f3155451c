"""CSVPT, VPT and SVPT, deep and shallow, with whichever parts of CSVPTPlus are set."""

import copy
from collections.abc import Mapping, Sequence
from typing import Any, ClassVar, Self

import torch
from pydantic import Field, model_validator
from torch import Tensor, nn
from torch.nn import functional as F

from ..backbones import Backbone
from ..config import MOST_PROMPTS
from ..errors import InputError
from ..model.adapters import AttentionChanges
from ..model.class_text import HeadSettings, class_words, starts_from_text, text_head
from ..model.classifier import Classifier
from ..model.heads import CosineHead
from ..model.patching import VARIANTS, PromptShape, Variant, check_layers
from . import visual_rounds
from .averaging import exponential_share, run_share
from .base import Method, Minibatches, joined
from .class_means import ClassMeans
from .rounds import Steps

_GATE_LR_SCALE = 10  # it has the whole way from 0 to 1 to go
# A cosine head that starts from text is worth staying near. One from a few images is not.
_HEAD_LR_SCALE = {"text": 0.1, "means": 3.0}


class PromptSettings(PromptShape, HeadSettings):
    parts = ("head", "head_start", "gate", "averaging", "lora_rank", "prompt_layers", "blend")

    n_prompts: int = Field(default=10, ge=0, le=MOST_PROMPTS)
    views: int = Field(default=0, ge=0, le=MOST_PROMPTS)
    blend: float = Field(default=0.0, ge=0, lt=1)
    generator_lr_scale: float = Field(default=0.1, ge=0)
    head_lr_scale: float | None = Field(default=None, ge=0)
    text_scale: float | None = Field(default=None, gt=0)
    gate: bool = False
    averaging: bool = False
    averaging_delay: int = Field(default=100, ge=0)
    lora_rank: int = Field(default=0, ge=0, le=MOST_PROMPTS)
    lora_lr_scale: float = Field(default=0.2, ge=0)

    @model_validator(mode="after")
    def _trains_something(self) -> Self:
        if not (self.n_prompts or self.lora_rank):
            raise ValueError("setting n_prompts is 0, which takes low-rank updates: set lora_rank")
        return self


class _PromptTuning(Method):
    """`model` is evaluated and stored. With averaging or a blend, the steps are taken on `live`."""

    Settings = PromptSettings
    needs = "vit"
    federated: ClassVar[Steps | None] = visual_rounds.STEPS
    variant: ClassVar[Variant]

    def __init__(self, backbone: Backbone, classes: Sequence[str], settings: Any) -> None:
        super().__init__(backbone, classes, settings)
        self.means = ClassMeans(settings.total_steps)
        self.steps_before = self.steps_taken = 0  # without a gradient, and with one
        self.start: list[Tensor] = []  # what a blend leans to

    @classmethod
    def first_trained_block(cls, backbone: Backbone, settings: Any) -> int:
        return cls.variant.placement(backbone.vit, settings.prompt_layers).blocks.start

    @classmethod
    def check(cls, backbone: Backbone, classes: Sequence[str], settings: Any) -> None:
        super().check(backbone, classes, settings)
        # A default takes as many blocks as there are.
        if settings.prompt_layers != cls.defaults.get("prompt_layers"):
            check_layers(backbone.vit, settings.prompt_layers)
        stores = cls.first_trained_block(backbone, settings) and not settings.reference
        if settings.views and not (stores and settings.data_augmentation):
            raise InputError(
                "setting views stores augmented activations: it needs data_augmentation=true, a "
                "deep variant with fewer prompt_layers than blocks, and reference=false"
            )

    @classmethod
    def reads_text(cls, backbone: Backbone, classes: Sequence[str], settings: Any) -> bool:
        class_words(classes, settings)  # a misspelt class is a mistake whatever the head
        return settings.head == "cosine" and starts_from_text(backbone, classes, settings)

    @classmethod
    def conditions(cls, hparams: Mapping[str, Any]) -> dict[str, Any]:
        unbounded = hparams.get("averaging") and not hparams.get("total_steps")
        return {"averaging": "exponential"} if unbounded else {}

    @classmethod
    def ignores(cls, values: Mapping[str, Any]) -> set[str]:
        reads_text = values["head"] == "cosine" and values["head_start"] != "means"
        heeded = {
            "generator_lr_scale": cls.variant.specific and values["n_prompts"],
            "prompt_layers": cls.variant.deep,
            "lora_lr_scale": values["lora_rank"],
            "averaging_delay": values["averaging"],
            "head_start": values["head"] == "cosine",
            **dict.fromkeys(("templates", "class_words", "text_scale"), reads_text),
        }
        return {key for key, is_heeded in heeded.items() if not is_heeded}

    def trained_parameters(self) -> list[nn.Parameter]:
        averages = set(self.model.parameters() if self._has_two_models else ())
        return [p for p in super().trained_parameters() if p not in averages]

    @property
    def idle_state(self) -> tuple[str, ...]:
        """What these settings never read. The oldest checkpoints lack it."""
        has_parts = self.settings.averaging or self.settings.head == "cosine"
        idle = () if self.settings.blend else ("start",)
        return idle if has_parts else (*idle, "means", "steps_before", "steps_taken")

    @property
    def _has_two_models(self) -> bool:
        return bool(self.settings.averaging or self.settings.blend)

    def make_model(self, classes: Sequence[str]) -> Classifier:
        backbone, settings, prompts, changes = self.backbone, self.settings, None, None
        if settings.n_prompts:
            shape = settings.n_prompts, settings.prompt_init, settings.prompt_layers
            prompts = self.variant.new_prompts(backbone.vit, *shape)
        if (gate := settings.gate and prompts is not None) or settings.lora_rank:
            first = self.first_trained_block(backbone, settings)
            changes = AttentionChanges(
                backbone.vit, gate=gate, rank=settings.lora_rank, first=first
            )
        head = self.make_head(backbone.n_features, len(classes))
        return Classifier(backbone, classes, settings, head, prompts, changes)

    def make_head(self, n_features: int, n_classes: int) -> nn.Module:
        if self.settings.head == "cosine":
            return CosineHead(n_features, n_classes, self.backbone.logit_shift)
        return super().make_head(n_features, n_classes)

    def trained_model(self) -> Classifier:
        if not self._has_two_models:
            return self.model
        if "live" not in self._modules:
            self.live = copy.deepcopy(self.model, {id(self.backbone): self.backbone})
            self.register_state_dict_post_hook(_without_live)
            self.register_load_state_dict_pre_hook(_with_live)
        return self.live

    def parameter_groups(self) -> list[dict[str, Any]]:
        settings = self.settings
        scales = {
            "prompts.generator": settings.generator_lr_scale,
            "attention.gate": _GATE_LR_SCALE,
            "attention.down": settings.lora_lr_scale,
            "attention.up": settings.lora_lr_scale,
        }
        if settings.head_lr_scale is not None:
            scales |= dict.fromkeys(("head.weight", "head.bias"), settings.head_lr_scale)
        elif settings.head == "cosine":
            start = (
                "text" if starts_from_text(self.backbone, self.model.classes, settings) else "means"
            )
            scales["head.weight"] = _HEAD_LR_SCALE[start]
        trained = dict(self.trained_model().named_parameters())
        own = [
            {"params": [trained.pop(name)], "lr": settings.lr * scale}
            for name, scale in scales.items()
            if name in trained
        ]
        return [{"params": list(trained.values())}, *own]

    def begin(self) -> None:
        if not isinstance(head := self.trained_model().head, CosineHead):
            self.mark_start()
        elif starts_from_text(self.backbone, self.model.classes, self.settings):
            rows, scale = text_head(self.backbone, self.model.classes, self.settings)
            head.start(rows, self.settings.text_scale or scale)
            self.mark_start()
        else:
            self.means.gathering = True

    def losses(self, x: Tensor, y: Tensor) -> dict[str, Tensor]:
        live = self.trained_model()
        return {"loss": F.cross_entropy(live.head(live.encode(x)), y)}

    def update(self, minibatches: Minibatches, unlabeled: object = None) -> dict[str, Tensor]:
        if self.means.gathering:
            return self._start_head(*joined(minibatches))
        losses = super().update(minibatches)
        self.steps_taken += 1
        changes = self.trained_model().attention
        if changes is not None and changes.gate is not None:
            changes.gate.data.clamp_(0, 1)
        if not self.settings.averaging:
            self._average(1)
        elif self.settings.total_steps is None:
            self._average(exponential_share(self.steps_taken))
        else:
            last = self.settings.total_steps - self.steps_before
            step = min(self.steps_taken, last)  # resuming takes a trial step, even after the last
            self._average(run_share(step, last, self.settings.averaging_delay))
        return losses

    @torch.no_grad()
    def _start_head(self, x: Tensor, y: Tensor) -> dict[str, Tensor]:
        live = self.trained_model()
        assert isinstance(live.head, CosineHead)
        features = live.encode(x)
        loss = F.cross_entropy(live.head(features), y)
        self.means.add(features, y, live.head)
        self.steps_before += 1
        self.mark_start()
        return {"loss": loss}

    def skip_start(self) -> None:
        self.means.gathering = False
        self.mark_start()

    def mark_start(self) -> None:
        """The model as it is now is where training begins."""
        if self.settings.blend:
            self.start = [tensor.detach().clone() for tensor in _tensors(self.live)]
        self._average(1)

    @torch.no_grad()
    def _average(self, share: float) -> None:
        if not self._has_two_models:
            return
        live = _tensors(self.live)
        if self.settings.blend:
            down = getattr(self.live.attention, "down", None)  # `up` alone scales an update
            live = [
                now if now is down else torch.lerp(now, start.to(now.device), self.settings.blend)
                for now, start in zip(live, self.start, strict=True)
            ]
        torch._foreach_lerp_(_tensors(self.model), live, share)


class CSVPT(_PromptTuning):
    variant = VARIANTS["CSVPT"]
    baselines = ["VPT"]


class VPT(_PromptTuning):
    variant = VARIANTS["VPT"]


class SVPT(_PromptTuning):
    variant = VARIANTS["SVPT"]


class CSVPTShallow(_PromptTuning):
    variant = VARIANTS["CSVPTShallow"]
    baselines = ["VPTShallow"]


class VPTShallow(_PromptTuning):
    variant = VARIANTS["VPTShallow"]


class SVPTShallow(_PromptTuning):
    variant = VARIANTS["SVPTShallow"]


def _tensors(model: nn.Module) -> list[Tensor]:
    return [*model.parameters(), *model.buffers()]


def _without_live(_: nn.Module, state: dict[str, Tensor], prefix: str, __: object) -> None:
    for key in [key for key in state if key.startswith(f"{prefix}live.")]:
        del state[key]


def _with_live(_: nn.Module, state: dict[str, Tensor], prefix: str, *__: object) -> None:
    """Training would go on from the average."""
    for key in [key for key in state if key.startswith(f"{prefix}model.")]:
        state[key.replace(f"{prefix}model.", f"{prefix}live.", 1)] = state[key]
