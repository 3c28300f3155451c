"""Computes image features on one device, by the hooked reference model or by the fast path."""

import os
import shutil
from collections.abc import Callable
from contextlib import nullcontext
from dataclasses import dataclass

import torch
from torch import Tensor, nn
from torch.nn import functional as F

from ..backbones import Backbone
from ..backbones.block import Block, Changes
from ..backbones.families import inspect_vit
from ..backbones.vit import ViT
from ..config import EVAL_BATCH_SIZE, IMAGENET_MEAN, IMAGENET_STD, Settings
from ..data.images import as_rgb
from ..display import notify
from ..errors import RunError, describe, is_out_of_memory
from ..hardware import DTYPES, resolve_precision, run_in, without_tf32
from ..overrides import overridden
from .adapters import AttentionChanges
from .patching import PromptHooks
from .prompts import Prompts

# The least training work, in floating-point operations, that repays compiling.
_WORTH_COMPILING = {"cuda": 3e15, "cpu": 1e15}


@dataclass
class Cut:
    """Makes the library's forward pass start or stop at a block."""

    block: int = 0
    tokens: Tensor | None = None  # that block's input
    ends: bool = False  # True: stop at `block` and capture its input. False: start from `tokens`.


class FastLayer(nn.Module):
    """Replaces one block of a library's ViT. The rest of the forward pass stays the library's."""

    def __init__(
        self,
        vit: ViT,
        layer: int,
        prompts: Prompts | None,
        changes: AttentionChanges | None,
        dtype: torch.dtype,
        cut: Cut,
    ) -> None:
        super().__init__()
        self.cut = cut
        updated = changes is not None and changes(layer).up is not None
        self.block = Block(vit.parts(vit.blocks[layer]), dtype, updated=updated)
        self.layer, self.prompts, self.changes = layer, prompts, changes
        self.tokens, self.is_last = vit.tokens, layer == len(vit.blocks) - 1
        self.class_token_only = self.is_last and vit.pools_class_token

    def forward(self, x: Tensor, rope: Tensor | None = None, **no_masks: object) -> Tensor:
        cut = self.cut
        if cut.ends and self.layer >= cut.block:
            cut.tokens = x
            return x
        if not cut.ends and cut.tokens is not None and self.layer <= cut.block:
            if self.layer < cut.block:
                return x
            x = cut.tokens
        x = x.to(torch.promote_types(x.dtype, torch.float32))  # the residual sum stays precise
        passing = None
        if self.prompts is not None and self.layer in self.prompts.placement.blocks:
            passing = self.prompts(x, self.layer)
            if self.prompts.placement.flows_on:
                x, passing = torch.cat([x, passing], dim=1), None
        changes = Changes() if self.changes is None else self.changes(self.layer)
        x = self.block(x, passing, changes, rope, self.class_token_only)
        return x[:, : self.tokens] if self.is_last else x


def use_fast_layers(
    replica: nn.Module,
    prompts: Prompts | None,
    changes: AttentionChanges | None,
    dtype: torch.dtype,
    cut: Cut,
) -> list[FastLayer]:
    vit = inspect_vit(replica)
    layers = [FastLayer(vit, i, prompts, changes, dtype, cut) for i in range(len(vit.blocks))]
    for i, layer in enumerate(layers):
        replica.set_submodule(f"{vit.stack}.{i}", layer)
    return layers


class InputAdapter(nn.Module):
    """Converts ImageNet-normalised images to the backbone's own normalisation and size."""

    gain: Tensor
    offset: Tensor

    def __init__(self, backbone: Backbone, dtype: torch.dtype = torch.float32) -> None:
        super().__init__()
        self.size = (backbone.image_size, backbone.image_size)
        mean, std, own_mean, own_std = (
            torch.tensor(values, dtype=torch.float64).view(3, 1, 1)
            for values in (IMAGENET_MEAN, IMAGENET_STD, backbone.mean, backbone.std)
        )
        self.register_buffer("gain", (std / own_std).to(dtype), persistent=False)
        self.register_buffer("offset", ((mean - own_mean) / own_std).to(dtype), persistent=False)

    def forward(self, images: Tensor) -> Tensor:
        images = as_rgb(images)
        if images.shape[-2:] != self.size:
            images = F.interpolate(images, self.size, mode="bilinear", antialias=True)
        return torch.addcmul(self.offset, images, self.gain)


class Encoder:
    """A replica of the backbone, set up for the device and type of the tensor `like`.

    It is not an nn.Module, so that its owner's `state_dict()` and `train()` never reach it.
    """

    def __init__(
        self,
        backbone: Backbone,
        prompts: Prompts | None,
        changes: AttentionChanges | None,
        settings: Settings,
        like: Tensor,
    ) -> None:
        self.device, self.dtype = like.device, like.dtype
        self.precision = resolve_precision(settings.precision, self.device)
        self._adapt = InputAdapter(backbone, self.dtype).to(self.device)
        self._cut, self._first = Cut(), _first_trained(prompts, changes)
        self._model = backbone.replica().to(self.dtype)
        if backbone.is_vit and not settings.reference:
            working = self.dtype if self.precision == "fp32" else DTYPES[self.precision]
            use_fast_layers(self._model, prompts, changes, working, self._cut)
        elif backbone.is_vit:
            vit = inspect_vit(self._model)
            if prompts is not None:
                PromptHooks(vit, prompts)
            if changes is not None:
                changes.hook(vit)
        self._model.to(self.device)
        self._compiles = _should_compile(backbone, settings, self.device, self._first)
        self._must_compile = settings.compile is True
        self._trained = [part for part in (prompts, changes) if part is not None]
        self._has_compiled_backward = False
        self._compiled: Callable[[Encoder, Tensor], Tensor] | None = None
        self._compiled_shapes: dict[bool, torch.Size] = {}

    def __call__(self, images: Tensor, training: bool) -> Tensor:
        """Return the features, [B, F], of ImageNet-normalised images, [B, 3, H, W].

        It also takes the first trained block's input, [B, tokens, width].
        """
        images = images if images.ndim == 3 else self._adapt(images)
        if not self._runs_compiled(images, training):
            return self._encode(images)
        if self._compiled is None:
            mode = "reduce-overhead" if self.device.type == "cuda" else None  # CUDA graphs
            self._compiled = torch.compile(Encoder._encode, mode=mode, dynamic=False)
        try:
            with without_tf32(self.device) if self.precision == "fp32" else nullcontext():
                if training and not self._has_compiled_backward:
                    self._compile_backward(self._compiled, images)
                return self._compiled(self, images).clone()  # the next replay reuses the output
        except Exception as error:  # the compiler has no public exception type
            if is_out_of_memory(error):
                raise
            features = self._encode(images)  # this raises again if the model itself is at fault
            cause = f"compiling failed ({describe(error)[:200]})"
            if self._must_compile:
                raise RunError(f"{cause}: fix the compiler, or set compile=false") from error
            notify(f"{cause}, so the run goes on uncompiled")
            self._compiles = False
            return features

    def _compile_backward(self, compiled: Callable[["Encoder", Tensor], Tensor], x: Tensor) -> None:
        """Compute a gradient and drop it. Torch compiles the backward pass only when it runs."""
        trained = [p for part in self._trained for p in part.parameters() if p.requires_grad]
        # CUDA graphs warm up in the first pass, and are recorded in the second.
        for _ in range(2 if self.device.type == "cuda" else 1) if trained else ():
            torch.autograd.grad(compiled(self, x).sum(), trained, allow_unused=True)
        self._has_compiled_backward = True

    def _runs_compiled(self, x: Tensor, training: bool) -> bool:
        """Return whether to run compiled code. Torch allows only eight compiles of a function.

        So one shape is compiled for training steps, and one for full evaluation batches.
        """
        if not self._compiles or training != torch.is_grad_enabled():
            return False
        if not training and len(x) != EVAL_BATCH_SIZE:
            return False
        return self._compiled_shapes.setdefault(training, x.shape) == x.shape

    def input_of(self, block: int, images: Tensor) -> Tensor:
        with overridden(self._cut, "ends", True), overridden(self._cut, "tokens", None):
            self._cut.block = block
            run_in(self.precision, self._model, self._adapt(images))
            assert self._cut.tokens is not None
            return self._cut.tokens

    def _encode(self, x: Tensor) -> Tensor:
        self._cut.block, self._cut.tokens = self._first, x if x.ndim == 3 else None
        # The library's forward pass needs an image, even when it starts from tokens.
        images = x.new_zeros(1, 3, *self._adapt.size) if x.ndim == 3 else x
        features = run_in(self.precision, self._model, images)
        self._cut.tokens = None
        return features


def _first_trained(prompts: Prompts | None, changes: AttentionChanges | None) -> int:
    if prompts is not None:
        return prompts.placement.blocks.start
    return 0 if changes is None else changes.first


def _should_compile(
    backbone: Backbone, settings: Settings, device: torch.device, first: int
) -> bool:
    if settings.reference or settings.compile is False:
        return False
    if settings.compile is True:
        return True
    if not backbone.is_vit:
        return False  # its work is not counted
    if device.type not in _WORTH_COMPILING or not shutil.which(os.environ.get("CXX", "g++")):
        return False
    if device.type == "cuda" and torch.cuda.get_device_capability(device)[0] < 7:
        return False  # too old for Triton
    if device.type == "cpu" and resolve_precision(settings.precision, device) == "fp32":
        return False  # matrix products take nearly all the time, and it gains nothing
    vit = backbone.vit
    batch = (settings.batch_size or 0) * (settings.n_source_domains or 1)
    images = (settings.total_steps or 0) * batch
    blocks = len(vit.blocks) - first
    per_image = 48 * blocks * vit.width**2 * vit.tokens  # forward and backward
    return images * per_image >= _WORTH_COMPILING[device.type]
