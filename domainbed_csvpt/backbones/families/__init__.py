"""Finds a model's family of ViTs. A model of no known family is refused."""

from typing import Any

from timm.models.eva import Eva
from timm.models.vision_transformer import VisionTransformer

from ...errors import InputError
from ..vit import ViT, refuse
from .open_clip_vit import OpenClipViT, is_open_clip
from .rotary_vit import RotaryViT
from .timm_vit import TimmViT


def inspect_vit(model: Any) -> ViT:
    if hasattr(model, "visual"):
        raise InputError(f"{type(model).__name__} has two towers: pass its .visual")
    if is_open_clip(model, "VisionTransformer"):
        return OpenClipViT(model)
    model, stack = (
        (model.trunk, "trunk.blocks") if is_open_clip(model, "TimmModel") else (model, "blocks")
    )
    if isinstance(model, VisionTransformer):
        return TimmViT(model, stack)
    if isinstance(model, Eva):
        return RotaryViT(model, stack)
    refuse(model, "it is not open_clip's or timm's VisionTransformer, or timm's Eva")
