"""CSVPT, VPT and SVPT, deep and shallow."""

from collections.abc import Sequence
from typing import Any

from ..backbones import Backbone
from ..config import Settings
from ..model import Classifier
from ..patching import Variant
from .base import Method


class PromptTuning(Method):
    def __init__(
        self, variant: Variant, backbone: Backbone, classes: Sequence[str], settings: Settings
    ) -> None:
        prompts = variant.new_prompts(backbone.vit, settings.n_prompts, settings.prompt_init)
        super().__init__(Classifier(backbone, prompts, classes, settings), backbone, settings)

    def parameter_groups(self) -> list[dict[str, Any]]:
        trained = dict(self.model.named_parameters())
        generator = trained.pop("prompts.generator", None)
        groups: list[dict[str, Any]] = [{"params": list(trained.values())}]
        if generator is not None:
            lr = self.settings.lr * self.settings.generator_lr_scale
            groups.append({"params": [generator], "lr": lr})
        return groups
