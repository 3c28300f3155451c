"""Reads the image towers of Hugging Face's ViT, DeiT, DINOv2, CLIP and SigLIP into timm's ViT."""

import re
from functools import partial
from typing import Any

import torch
from timm.data import OPENAI_CLIP_MEAN, OPENAI_CLIP_STD
from timm.models.vision_transformer import VisionTransformer
from torch import Tensor, nn

from ..errors import InputError
from .hf_files import Checkpoint
from .hf_layout import TWO_TOWERS, block_arguments, convert, tower_config
from .hf_text import text_tower_of
from .source import Pretrained, Writer, resize_positions, writer
from .text_tower import TextTower

_IMAGE_TOWER = "(?!text_|logit_scale)"
_HALF = (0.5, 0.5, 0.5)
# The mean and deviation that transformers' processors use where their file has none.
_NORMALISATION = {
    **dict.fromkeys(("vit", "deit", "siglip"), (_HALF, _HALF)),
    **dict.fromkeys(("clip", "bit"), (OPENAI_CLIP_MEAN, OPENAI_CLIP_STD)),
}


def read(name: str) -> Pretrained:
    checkpoint = Checkpoint(name)
    config, kind = tower_config(checkpoint.config, "vision"), checkpoint.config["model_type"]
    arguments = block_arguments(config)
    preprocess = checkpoint.image_processor()
    state = convert(checkpoint.tensors(_IMAGE_TOWER))
    shift = float(state.pop("logit_bias", 0))
    # These classifiers have no text tower. They were trained on the mean of the patch tokens.
    averages = kind in TWO_TOWERS and "ForImageClass" in str(checkpoint.config.get("architectures"))
    if averages:
        unused = "norm." if kind == "clip" else "attn_pool."
        state = {key: value for key, value in state.items() if not key.startswith(unused)}
        arguments |= {"global_pool": "avg", "fc_norm": False, "final_norm": kind != "clip"}
    with torch.device("meta"):
        model = _architecture(kind, config, arguments, state)
    model.load_state_dict(state, assign=True)
    size = preprocess.get("crop_size" if preprocess.get("do_center_crop") else "size")
    if isinstance(size, dict):
        size = size.get("height") or size["shortest_edge"]
    mean, std = _normalisation(preprocess, kind)
    factor = preprocess.get("rescale_factor", 1 / 255) if preprocess.get("do_rescale", True) else 1
    return Pretrained(
        model=model,
        mean=mean,
        std=std,
        white=255 * factor,
        image_size=(size[0] if isinstance(size, list) else size) or config["image_size"],
        # Unlike timm, transformers antialiases for this type alone.
        resize=partial(_resize, model, kind == "dinov2_with_registers"),
        has_text_tower=kind in TWO_TOWERS and not averages,
        english_only=kind == "clip",
        logit_shift=shift,
        revision=checkpoint.revision,
    )


def _normalisation(preprocess: dict[str, Any], kind: str) -> list[list[float]]:
    """Return the processor's mean and deviation, each for three channels."""
    if not preprocess.get("do_normalize", True):
        return [[0.0] * 3, [1.0] * 3]
    named = preprocess.get("image_processor_type") or preprocess.get("feature_extractor_type")
    family = re.split("Image|Feature", named or kind)[0].lower()
    family = "bit" if family.startswith("dinov2") else family
    found = []
    for key, default in zip(
        ("image_mean", "image_std"), _NORMALISATION.get(family, (None, None)), strict=True
    ):
        if (value := default if preprocess.get(key) is None else preprocess[key]) is None:
            raise InputError(f"its processor, {named}, has no {key}: add it to the file")
        found.append(torch.tensor(value, dtype=torch.float64).expand(3).tolist())
    return found


def files(name: str) -> Writer:
    checkpoint = Checkpoint(name)
    texts = {
        "config.json": checkpoint.config,
        "preprocessor_config.json": checkpoint.image_processor(),
    }
    return writer(texts, "model.safetensors", dict(checkpoint.tensors(_IMAGE_TOWER)))


def read_text_tower(name: str) -> TextTower:
    return text_tower_of(Checkpoint(name))


def _architecture(
    kind: str, config: dict[str, Any], arguments: dict[str, Any], state: dict[str, Tensor]
) -> VisionTransformer:
    model = VisionTransformer(
        img_size=config["image_size"],
        patch_size=config["patch_size"],
        embed_dim=config["hidden_size"],
        depth=config["num_hidden_layers"],
        init_values=1.0 if kind.startswith("dinov2") else None,
        reg_tokens=state["reg_token"].shape[1] if "reg_token" in state else 0,
        no_embed_class="reg_token" in state and kind != "deit",
        pre_norm=kind == "clip",
        class_token=kind != "siglip",
        num_classes=0,
        weight_init="skip",
        **{"global_pool": "map" if kind == "siglip" else "token"} | arguments,
    )
    if "head.weight" in state:
        model.head = nn.Linear(model.embed_dim, len(state["head.weight"]), bias=False)
    return model


def _resize(model: VisionTransformer, antialias: bool, size: int) -> None:
    model.patch_embed.set_input_size(img_size=size)
    grid = model.patch_embed.grid_size[0]
    kept = 0 if model.no_embed_class else model.num_prefix_tokens
    table = resize_positions(model.pos_embed.data[0], grid, antialias=antialias, kept=kept)
    model.pos_embed = nn.Parameter(table[None])
