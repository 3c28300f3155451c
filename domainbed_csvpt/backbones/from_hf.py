"""`hf:`: the image towers of ViT, DINOv2, CLIP and SigLIP checkpoints, read into timm's ViT."""

from functools import partial
from typing import Any

import torch
from timm.models.vision_transformer import VisionTransformer
from torch import Tensor, nn

from .hf_files import Checkpoint
from .hf_layout import TWO_TOWERS, block_arguments, convert, tower_config
from .hf_text import text_tower_of
from .source import Pretrained, Writer, resize_positions, writer
from .text_tower import TextTower

_IMAGE_TOWER = "(?!text_|logit_scale)"
_CLIP_NORMALISATION = {
    "image_mean": (0.48145466, 0.4578275, 0.40821073),
    "image_std": (0.26862954, 0.26130258, 0.27577711),
}


def read(name: str) -> Pretrained:
    checkpoint = Checkpoint(name)
    config, kind = tower_config(checkpoint.config, "vision"), checkpoint.config["model_type"]
    arguments = block_arguments(config)
    preprocess = checkpoint.json("preprocessor_config.json")
    state = convert(checkpoint.tensors(_IMAGE_TOWER))
    shift = float(state.pop("logit_bias", 0))
    with torch.device("meta"):
        model = _architecture(kind, config, arguments, state)
    model.load_state_dict(state, assign=True)
    size = preprocess["crop_size" if preprocess.get("do_center_crop") else "size"]
    if isinstance(size, dict):
        size = size.get("height") or size["shortest_edge"]
    if kind == "clip":
        preprocess = _CLIP_NORMALISATION | preprocess
    normalises = preprocess.get("do_normalize", True)
    return Pretrained(
        model=model,
        mean=preprocess["image_mean"] if normalises else (0.0, 0.0, 0.0),
        std=preprocess["image_std"] if normalises else (1.0, 1.0, 1.0),
        image_size=size,
        # Unlike timm, transformers antialiases for this type alone.
        resize=partial(_resize, model, kind == "dinov2_with_registers"),
        has_text_tower=kind in TWO_TOWERS,
        logit_shift=shift,
        revision=checkpoint.revision,
    )


def files(name: str) -> Writer:
    checkpoint = Checkpoint(name)
    texts = {file: checkpoint.json(file) for file in ("config.json", "preprocessor_config.json")}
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
        reg_tokens=config.get("num_register_tokens", 0),
        no_embed_class="reg_token" in state,
        pre_norm=kind == "clip",
        class_token=kind != "siglip",
        global_pool="map" if kind == "siglip" else "token",
        num_classes=0,
        weight_init="skip",
        **arguments,
    )
    if kind == "clip":
        model.head = nn.Linear(model.embed_dim, len(state["head.weight"]), bias=False)
    return model


def _resize(model: VisionTransformer, antialias: bool, size: int) -> None:
    model.patch_embed.set_input_size(img_size=size)
    grid = model.patch_embed.grid_size[0]
    kept = 0 if model.no_embed_class else model.num_prefix_tokens
    table = resize_positions(model.pos_embed.data[0], grid, antialias=antialias, kept=kept)
    model.pos_embed = nn.Parameter(table[None])
