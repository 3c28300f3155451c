"""Builds a variant's prompts, and adds them to a library's own ViT with hooks (equations 9, 10)."""

from collections.abc import Callable
from dataclasses import dataclass, replace
from functools import partial
from typing import Any

import torch
from pydantic import Field
from torch import Tensor, nn

from ..backbones import Backbone
from ..backbones.families import inspect_vit
from ..backbones.vit import ViT, fit_rotary
from ..config import MOST_PROMPTS, Settings, parse_as, unknown
from ..errors import InputError
from .prompts import Placement, Prompts
from .starts import PromptInit, common_start, generator_start


class PromptShape(Settings):
    n_prompts: int = Field(default=10, gt=0, le=MOST_PROMPTS)
    prompt_init: PromptInit = "stable"
    common_init_scale: float | None = Field(default=None, ge=0)
    generator_init_scale: float | None = Field(default=None, ge=0)
    prompt_layers: int | None = Field(default=None, gt=0)


@dataclass(frozen=True)
class Variant:
    common: bool  # it has P
    specific: bool  # it has W
    deep: bool

    @property
    def default_init(self) -> PromptInit:
        """The default `prompt_init`. On CLIP, only a deep P learns well from random values."""
        return "stable" if self.common and self.deep else "tokens"

    def placement(self, vit: ViT, layers: int | None) -> Placement:
        """Return where its prompts go. A deep variant takes the last `layers` blocks, or all."""
        depth = len(vit.blocks)
        if not self.deep:
            return Placement(range(1), flows_on=True)
        return Placement(range(max(depth - (layers or depth), 0), depth), flows_on=False)

    def new_prompts(
        self,
        vit: ViT,
        settings: PromptShape,
        make_generator: Callable[[int, int, int], nn.Module | None] = lambda *_: None,
    ) -> Prompts:
        """Return prompts at their initial values."""
        placement, count = self.placement(vit, settings.prompt_layers), settings.n_prompts
        blocks, init, common, generator = placement.blocks, settings.prompt_init, None, None
        if self.common:
            common = common_start(vit, blocks, count, init, settings.common_init_scale)
        if self.specific:
            alone = None if self.common else "deep" if self.deep else "shallow"
            scale = settings.generator_init_scale
            generator = generator_start(vit, len(blocks), count, init, scale, alone)
        prompts = Prompts(placement, count, common, generator)
        if own := [
            module
            for _ in placement.blocks
            if (module := make_generator(vit.tokens, vit.width, count)) is not None
        ]:
            for module in own:
                _check_generator(module, vit, count)
            del prompts.generator
            prompts.generator = nn.ModuleList(own)
        return prompts


@torch.no_grad()
def _check_generator(module: nn.Module, vit: ViT, n_prompts: int) -> None:
    shape = list(module.eval()(torch.zeros(2, vit.tokens, vit.width)).shape)
    module.train()
    if shape != (expected := [2, n_prompts, vit.width]):
        raise InputError(f"make_generator's module gives {shape} for two images, not {expected}")


def without_projection(backbone: Backbone) -> Backbone:
    """Return the backbone with its normalised class token as the image feature."""
    if not backbone.vit.pools_class_token:
        raise InputError(f"backbone {backbone.name} reads no class token: set head_input=feature")
    model = backbone.replica()
    for owner in (model, inspect_vit(model).model):
        if hasattr(owner, "proj"):  # open_clip
            owner.proj = None
        if hasattr(owner, "head"):  # timm
            owner.head = nn.Identity()
    return replace(backbone, model=model, n_features=backbone.vit.width)


def check_layers(vit: ViT, layers: int | None) -> None:
    if layers and layers > len(vit.blocks):
        raise InputError(
            f"setting prompt_layers is {layers}, but the backbone has {len(vit.blocks)} blocks"
        )


VARIANTS = {
    "CSVPT": Variant(common=True, specific=True, deep=True),
    "VPT": Variant(common=True, specific=False, deep=True),
    "SVPT": Variant(common=False, specific=True, deep=True),
    "CSVPTShallow": Variant(common=True, specific=True, deep=False),
    "VPTShallow": Variant(common=True, specific=False, deep=False),
    "SVPTShallow": Variant(common=False, specific=True, deep=False),
}


class PromptHooks:
    """Appends prompts before each prompted block, and strips them after the last block.

    The hooks are bound methods, which unlike closures follow `deepcopy` and pickling.
    """

    def __init__(self, vit: ViT, prompts: Prompts) -> None:
        self.prompts = prompts
        self._handles = [
            block.register_forward_pre_hook(partial(self._insert, layer), with_kwargs=True)
            for layer, block in enumerate(vit.blocks)
        ]
        self._handles.append(vit.blocks[-1].register_forward_hook(self._strip))

    def remove(self) -> None:
        for handle in self._handles:
            handle.remove()

    def _insert(
        self, layer: int, _block: nn.Module, args: tuple[Any, ...], kwargs: dict[str, Any]
    ) -> tuple[tuple[Any, ...], dict[str, Any]]:
        if layer < (first := self.prompts.placement.blocks.start):
            return args, kwargs
        if kwargs.get("rope") is not None:
            kwargs = kwargs | {"rope": fit_rotary(kwargs["rope"], self.prompts.n_prompts)}
        if layer not in self.prompts.placement.blocks:
            return args, kwargs
        context = args[0][:, : -self.prompts.n_prompts] if layer > first else args[0]
        return (torch.cat([context, self.prompts(context, layer)], dim=1), *args[1:]), kwargs

    def _strip(self, _block: nn.Module, _args: tuple[Any, ...], output: Tensor) -> Tensor:
        return output[:, : -self.prompts.n_prompts]


class PromptPatch:
    """The result of `add_prompts`. Call `remove()`, or leave a `with` block, to undo it."""

    def __init__(self, visual: nn.Module, vit: ViT, prompts: Prompts) -> None:
        self.prompts = prompts
        self._visual = visual
        self._trainable = [p for p in visual.parameters() if p.requires_grad]
        self._modes = [(module, module.training) for module in visual.modules()]
        visual.requires_grad_(False).eval()
        visual.prompts = prompts
        self._hooks = PromptHooks(vit, prompts)
        self._eval_hook = visual.register_forward_pre_hook(self._stay_in_eval)

    def remove(self) -> None:
        """Remove the prompts, and restore the model as it was."""
        if getattr(self._visual, "prompts", None) is not self.prompts:
            return
        self._hooks.remove()
        self._eval_hook.remove()
        del self._visual.prompts
        for parameter in self._trainable:
            parameter.requires_grad_(True)
        for module, training in self._modes:
            module.training = training

    def __enter__(self) -> "PromptPatch":
        return self

    def __exit__(self, *_: object) -> None:
        self.remove()

    def _stay_in_eval(self, visual: nn.Module, _args: tuple[Any, ...]) -> None:
        # Patch dropout would change the number of tokens that W mixes.
        visual.eval()


def add_prompts(
    visual: nn.Module,
    algorithm: str = "CSVPT",
    *,
    n_prompts: int = 10,
    prompt_init: PromptInit | None = None,
    prompt_layers: int | None = None,
) -> PromptPatch:
    """Freeze an open_clip (`model.visual`) or timm ViT, and give it trainable prompts, in place.

    The prompts become the submodule `visual.prompts`, so they move and are saved with the model.
    """
    if algorithm not in VARIANTS:
        raise InputError(unknown("prompt variant", algorithm, VARIANTS))
    prompt_init = VARIANTS[algorithm].default_init if prompt_init is None else prompt_init
    settings = parse_as(
        PromptShape,
        {"n_prompts": n_prompts, "prompt_init": prompt_init, "prompt_layers": prompt_layers},
    )
    vit = inspect_vit(visual)
    check_layers(vit, prompt_layers)
    if prompt_layers and not VARIANTS[algorithm].deep:
        raise InputError(
            f"{algorithm} prompts the first block alone: prompt_layers needs a deep variant"
        )
    if any(isinstance(module, Prompts) for module in visual.modules()):
        raise InputError("this model has prompts already: call remove() on the earlier patch")
    prompts = VARIANTS[algorithm].new_prompts(vit, settings)
    return PromptPatch(visual, vit, prompts.to(next(visual.parameters()).device))
