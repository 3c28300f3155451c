"""The paper's six variants: CSVPT, VPT and SVPT, each deep and shallow.

The backbone is frozen. The prompts and a linear head are trained with cross-entropy and Adam, as
`Method` does it. `model/prompts.py` has equations 6 to 8. The base class adds options that are not
in the paper, and all of them are off by default.
"""

from collections.abc import Mapping, Sequence
from typing import Any, ClassVar, Literal

from torch import nn

from ..backbones import Backbone
from ..errors import InputError
from ..model.classifier import Classifier
from ..model.patching import VARIANTS, Variant, check_layers, without_projection
from .prompt_extensions import ExtensionSettings, LrScale, WithExtensions

# What "auto" means for P and W, as multiples of `lr`. results/starts has the runs that chose them.
_LR_SCALES = {"tokens": (50.0, 3.0), "stable": (1.0, 0.1), "paper": (1.0, 0.1)}


def _defaults_of(variant: Variant) -> dict[str, Any]:
    defaults: dict[str, Any] = {"head_lr_scale": "auto"}
    if variant.default_init == "tokens":
        defaults |= {"prompt_init": "tokens", "common_lr_scale": "auto"}
        defaults |= {"generator_lr_scale": "auto"}
    return defaults


class PromptSettings(ExtensionSettings):
    common_lr_scale: LrScale = 1.0
    generator_lr_scale: LrScale = 0.1
    head_input: Literal["feature", "class_token"] = "feature"


class _PromptTuning(WithExtensions):
    Settings = PromptSettings
    needs = "vit"
    variant: ClassVar[Variant]

    def __init_subclass__(cls) -> None:
        cls.defaults = {**_defaults_of(cls.variant), **cls.defaults}

    @classmethod
    def earlier_defaults(cls, hparams: Mapping[str, Any]) -> dict[str, Any]:
        if "common_lr_scale" in hparams:
            return {}
        newer = [k for k, value in _defaults_of(cls.variant).items() if cls.defaults[k] == value]
        return {key: cls.Settings.model_fields[key].default for key in newer}

    def make_model(self, classes: Sequence[str]) -> Classifier:
        backbone, settings, prompts = self.backbone, self.settings, None
        if settings.head_input == "class_token":  # equation 5
            backbone = without_projection(backbone)
        if settings.n_prompts:
            prompts = self.variant.new_prompts(backbone.vit, settings, self.make_generator)
        changes = self.make_attention_changes()
        head = self.make_head(backbone.n_features, len(classes))
        return Classifier(backbone, classes, settings, head, prompts, changes)

    def make_generator(self, n_tokens: int, width: int, n_prompts: int) -> nn.Module | None:
        """Return one layer's replacement for W, or None to keep W.

        It maps the tokens, [batch, n_tokens, width], to prompts, [batch, n_prompts, width].
        """
        return None

    def lr_scales(self) -> dict[str, float]:
        given = self.settings.common_lr_scale, self.settings.generator_lr_scale
        common, generator = (
            usual if scale == "auto" else scale
            for scale, usual in zip(given, _LR_SCALES[self.settings.prompt_init], strict=True)
        )
        scales = {"prompts.generator": generator}
        if common != 1:  # a group of its own changes the checkpoint's form
            scales["prompts.common"] = common
        return scales | super().lr_scales()

    @classmethod
    def first_trained_block(cls, backbone: Backbone, settings: Any) -> int:
        return cls.variant.placement(backbone.vit, settings.prompt_layers).blocks.start

    @classmethod
    def check(cls, backbone: Backbone, classes: Sequence[str], settings: Any) -> None:
        super().check(backbone, classes, settings)
        if settings.prompt_layers != cls.defaults.get("prompt_layers"):  # a default may be too many
            check_layers(backbone.vit, settings.prompt_layers)
        if settings.head_input == "class_token":
            without_projection(backbone)
            if cls.reads_text(backbone, classes, settings):
                raise InputError("a head that starts from text needs head_input=feature")

    @classmethod
    def ignores(cls, values: Mapping[str, Any]) -> set[str]:
        ignored = set() if cls.variant.deep else {"prompt_layers"}
        if not (cls.variant.specific and values["n_prompts"]):
            ignored |= {"generator_lr_scale", "generator_init_scale"}
        if not (cls.variant.common and values["n_prompts"]):
            ignored |= {"common_lr_scale", "common_init_scale"}
        return ignored | super().ignores(values)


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
