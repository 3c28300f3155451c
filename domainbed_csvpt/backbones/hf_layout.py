"""Translates Hugging Face's configurations and tensor names into timm's."""

import re
from collections.abc import Iterable
from functools import partial
from typing import Any

import torch
from torch import Tensor, nn

from ..errors import InputError

# A config.json leaves out what equals the defaults of its class in transformers.
_BASE = {
    "hidden_size": 768, "intermediate_size": 3072, "num_hidden_layers": 12,
    "num_attention_heads": 12, "image_size": 224,
}  # fmt: skip
_SIGLIP = _BASE | {"hidden_act": "gelu_pytorch_tanh", "layer_norm_eps": 1e-6, "patch_size": 16}
_CLIP = _BASE | {"hidden_act": "quick_gelu", "layer_norm_eps": 1e-5, "patch_size": 32}
_CLIP_TEXT = _CLIP | {"hidden_size": 512, "intermediate_size": 2048, "num_attention_heads": 8}
_TOWER_DEFAULTS = {
    "siglip": {"vision": _SIGLIP, "text": _SIGLIP},
    "clip": {"vision": _CLIP, "text": _CLIP_TEXT | {"eos_token_id": 49407}},
}
TWO_TOWERS = tuple(_TOWER_DEFAULTS)
MODEL_TYPES = ("vit", "deit", "dinov2", "dinov2_with_registers", *TWO_TOWERS)

_ACTIVATIONS = {"gelu": "gelu", "gelu_pytorch_tanh": "gelu_tanh", "quick_gelu": "quick_gelu"}
_UNUSED = re.compile(r"(\w*classifier|pooler)\.|embeddings\.(mask_token|position_ids)")
_RENAMINGS = (
    (r"^embeddings\.(cls_token|class_embedding)", "cls_token"),
    (r"^embeddings\.(register_tokens|distillation_token)", "reg_token"),
    (r"^embeddings\.position_embedding(s|\.weight)", "pos_embed"),
    (r"^embeddings\.patch_embedding(s\.projection)?", "patch_embed.proj"),
    (r"^embeddings\.token_embedding", "token_embedding"),
    (r"^pre_layrnorm", "norm_pre"),
    (r"^(layernorm|post_layernorm|final_layer_norm)\.", "norm."),
    (r"^head\.probe", "attn_pool.latent"),
    (r"^head\.attention\.in_proj_", "attn_pool.qkv."),
    (r"^head\.attention\.out_proj", "attn_pool.proj"),
    (r"^head\.layernorm", "attn_pool.norm"),
    (r"^head\.mlp", "attn_pool.mlp"),
    (r"^(visual|text)_projection", "head"),
    (r"^encoder\.layers?\.", "blocks."),
    (r"layernorm_before|layer_norm1", "norm1"),
    (r"layernorm_after|layer_norm2", "norm2"),
    (r"attention\.output\.dense|self_attn\.out_proj", "attn.proj"),
    (r"attention\.attention\.([qkv])\w+|self_attn\.([qkv])_proj", r"attn.\1\2"),
    (r"intermediate\.dense", "mlp.fc1"),
    (r"output\.dense", "mlp.fc2"),
    (r"layer_scale(\d)\.lambda1", r"ls\1.gamma"),
)


def tower_config(config: dict[str, Any], tower: str) -> dict[str, Any]:
    """Return the configuration of the "vision" or "text" tower, with its defaults filled in."""
    if (kind := config.get("model_type")) not in MODEL_TYPES:
        raise InputError(
            f"hf: reads the model types {', '.join(MODEL_TYPES)}, and this is {kind!r}: "
            "use its timm: or open_clip: name"
        )
    if kind not in TWO_TOWERS:
        return config
    # Where an old CLIP has both, transformers lets the second overrule the first.
    given = config.get(f"{tower}_config_dict") or config.get(f"{tower}_config") or {}
    return _TOWER_DEFAULTS[kind][tower] | given


def block_arguments(config: dict[str, Any]) -> dict[str, Any]:
    """Return the arguments that timm's Block and VisionTransformer share."""
    if config.get("use_swiglu_ffn") or config["hidden_act"] not in _ACTIVATIONS:
        raise InputError("hf: reads only models with a GELU MLP: use this model's timm: name")
    width = config["hidden_size"]
    hidden = int(config["mlp_ratio"] * width) if "mlp_ratio" in config else None
    return {
        "num_heads": config["num_attention_heads"],
        # timm multiplies by the width and rounds down.
        "mlp_ratio": ((hidden or config["intermediate_size"]) + 0.5) / width,
        "qkv_bias": config.get("qkv_bias", True),
        "act_layer": _ACTIVATIONS[config["hidden_act"]],
        "norm_layer": partial(nn.LayerNorm, eps=config["layer_norm_eps"]),
    }


def convert(tensors: Iterable[tuple[str, Tensor]]) -> dict[str, Tensor]:
    """Return one tower's tensors under timm's names, with each block's q, k and v joined."""
    state, distilled = {}, False
    for key, tensor in tensors:
        key = re.sub(r"^(vit|deit|dinov2|dinov2_with_registers|vision_model|text_model)\.", "", key)
        distilled |= key == "embeddings.distillation_token"
        if not _UNUSED.match(key):
            for pattern, replacement in _RENAMINGS:
                key = re.sub(pattern, replacement, key)
            state[key] = tensor
    for key in [key for key in state if ".attn.q." in key]:
        parts = [state.pop(key.replace(".q.", f".{part}.")) for part in "qkv"]
        state[key.replace(".q.", ".qkv.")] = torch.cat(parts)
    for key in [key for key in state if key.startswith("attn_pool.qkv.")]:
        joined = state.pop(key)
        split = joined.tensor_split([len(joined) // 3])
        state[key.replace("qkv", "q")], state[key.replace("qkv", "kv")] = map(torch.clone, split)
    if "cls_token" in state:
        state["cls_token"] = state["cls_token"].view(1, 1, -1)
    state["pos_embed"] = state["pos_embed"].view(1, *state["pos_embed"].shape[-2:])
    # Registers have no row in the table, so the class token's row is added to the token here.
    # DeiT's distillation token is read as a register, but it has a row.
    if "reg_token" in state and not distilled:
        state["cls_token"] = state["cls_token"] + state["pos_embed"][:, :1]
        state["pos_embed"] = state["pos_embed"][:, 1:].clone()
    return state
