"""`hf:REPOSITORY` and `hf:FOLDER`: ViT and DINOv2 checkpoints, read into timm's ViT."""

import json
import re
from functools import partial
from pathlib import Path
from typing import Any

import torch
from huggingface_hub import hf_hub_download
from safetensors.torch import load_file
from timm.models.vision_transformer import VisionTransformer
from torch import Tensor, nn

from ..errors import InputError
from .source import Pretrained, resize_positions

_UNUSED = re.compile(r"(classifier|pooler)\.|embeddings\.mask_token")
_RENAMINGS = (
    (r"^embeddings\.cls_token", "cls_token"),
    (r"^embeddings\.position_embeddings", "pos_embed"),
    (r"^embeddings\.patch_embeddings\.projection", "patch_embed.proj"),
    (r"^layernorm\.", "norm."),
    (r"^encoder\.layer\.", "blocks."),
    (r"layernorm_before", "norm1"),
    (r"layernorm_after", "norm2"),
    (r"attention\.output\.dense", "attn.proj"),
    (r"attention\.attention", "attn"),
    (r"intermediate\.dense", "mlp.fc1"),
    (r"output\.dense", "mlp.fc2"),
    (r"layer_scale(\d)\.lambda1", r"ls\1.gamma"),
)


def read(name: str) -> Pretrained:
    config = json.loads(_file(name, "config.json").read_bytes())
    with torch.device("meta"):
        model = _architecture(config)
    preprocess = json.loads(_file(name, "preprocessor_config.json").read_bytes())
    model.load_state_dict(convert(load_file(_file(name, "model.safetensors"))), assign=True)
    size = preprocess["crop_size" if preprocess.get("do_center_crop") else "size"]
    if isinstance(size, dict):
        size = size.get("height") or size["shortest_edge"]
    normalises = preprocess.get("do_normalize", True)
    return Pretrained(
        model=model,
        mean=preprocess["image_mean"] if normalises else (0.0, 0.0, 0.0),
        std=preprocess["image_std"] if normalises else (1.0, 1.0, 1.0),
        image_size=size,
        resize=partial(_resize, model),
    )


def convert(checkpoint: dict[str, Tensor]) -> dict[str, Tensor]:
    """Hugging Face's tensors under timm's names, in fp32, with q, k and v joined."""
    state = {}
    for key, tensor in checkpoint.items():
        key = re.sub(r"^(vit|dinov2)\.", "", key)
        if not _UNUSED.match(key):
            for pattern, replacement in _RENAMINGS:
                key = re.sub(pattern, replacement, key)
            state[key] = tensor.to(torch.float32, copy=True)  # not a view of the mapped file
    for key in [key for key in state if ".query." in key]:
        parts = [state.pop(key.replace("query", part)) for part in ("query", "key", "value")]
        state[key.replace("query", "qkv")] = torch.cat(parts)
    return state


def _architecture(config: dict[str, Any]) -> VisionTransformer:
    kind = config.get("model_type")
    if kind not in ("vit", "dinov2"):
        raise InputError(
            f"hf: reads the model types vit and dinov2, and this is {kind!r}: "
            "use open_clip: for CLIP, or timm: for other ViTs"
        )
    if config.get("use_swiglu_ffn") or config["hidden_act"] != "gelu":
        raise InputError("hf: reads only models with a GELU MLP: use this model's timm: name")
    width = config["hidden_size"]
    hidden = config["intermediate_size"] if kind == "vit" else int(config["mlp_ratio"] * width)
    return VisionTransformer(
        img_size=config["image_size"],
        patch_size=config["patch_size"],
        embed_dim=width,
        depth=config["num_hidden_layers"],
        num_heads=config["num_attention_heads"],
        mlp_ratio=(hidden + 0.5) / width,  # timm multiplies by the width and rounds down
        qkv_bias=config.get("qkv_bias", True),
        init_values=1.0 if kind == "dinov2" else None,
        norm_layer=partial(nn.LayerNorm, eps=config["layer_norm_eps"]),
        num_classes=0,
        weight_init="skip",
    )


def _file(name: str, filename: str) -> Path:
    return Path(name, filename) if Path(name).is_dir() else Path(hf_hub_download(name, filename))


def _resize(model: VisionTransformer, size: int) -> None:
    model.patch_embed.set_input_size(img_size=size)
    # Unlike timm, transformers does not antialias.
    grid = model.patch_embed.grid_size[0]
    table = resize_positions(model.pos_embed.data[0], grid, antialias=False)
    model.pos_embed = nn.Parameter(table[None])
