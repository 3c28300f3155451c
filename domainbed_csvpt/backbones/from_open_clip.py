"""Reads `open_clip:ARCHITECTURE/TAG`, `open_clip:hf-hub:REPOSITORY` and `open_clip:FOLDER`."""

from functools import partial
from pathlib import Path
from typing import Any

import open_clip
from torch import Tensor, nn

from ..config import unknown
from ..errors import InputError
from ..overrides import overridden
from .from_timm import resize_timm
from .source import Pretrained, Writer, resize_positions, uses_quickgelu, writer
from .text_tower import CLIP_VOCABULARY, TextTower

_RESNET_STRIDE = 32


def read(name: str) -> Pretrained:
    model = open_clip.create_model(*_model_and_tag(name), require_pretrained=True)
    visual, shift = model.visual, getattr(model, "logit_bias", None)
    if hasattr(visual, "output_tokens"):
        visual.output_tokens = False
    preprocess = visual.preprocess_cfg
    size = preprocess["size"]
    return Pretrained(
        model=visual,
        mean=preprocess["mean"],
        std=preprocess["std"],
        image_size=size if isinstance(size, int) else size[0],
        resize=partial(_resize, visual),
        has_text_tower=True,
        english_only=getattr(getattr(model, "text", model), "vocab_size", 0) == CLIP_VOCABULARY,
        fault=_missing_quickgelu(name, visual),
        logit_shift=0.0 if shift is None else float(shift.detach()),
    )


def files(name: str) -> Writer:
    model_name, tag = _model_and_tag(name)
    config = open_clip.get_model_config(model_name)
    if config["text_cfg"].get("hf_model_name"):
        raise InputError("open_clip asks the hub for its text tower: export it as ONNX")
    model = open_clip.create_model(model_name, tag, require_pretrained=True)
    texts = {"model_cfg": config, "preprocess_cfg": model.visual.preprocess_cfg}
    weights = "open_clip_model.safetensors"
    return writer({"open_clip_config.json": texts}, weights, model.state_dict())


def read_text_tower(name: str) -> TextTower:
    model_name, tag = _model_and_tag(name)
    # Only as a module of its own does CLIP's text tower take sequences of any length.
    model = open_clip.create_model(model_name, tag, require_pretrained=True, force_custom_text=True)
    text, tokenizer = model.text, open_clip.get_tokenizer(model_name)
    embedding = getattr(text, "token_embedding", None) or text.transformer.get_input_embeddings()
    scale = float(model.logit_scale.detach().exp())
    cuts = _ignores_padding(text, int(tokenizer([""])[0, -1]))
    return TextTower(_TextOnly(model), embedding, tokenizer, scale, ignores_padding=cuts)


class _TextOnly(nn.Module):
    def __init__(self, model: Any) -> None:
        super().__init__()
        del model.visual
        self.model = model

    def forward(self, tokens: Tensor) -> Tensor:
        text, length = self.model.text, tokens.shape[1]
        if (mask := getattr(text, "attn_mask", None)) is None or text.cls_emb is not None:
            return self.model.encode_text(tokens)
        with overridden(text, "attn_mask", mask[:length, :length]):  # open_clip 3 does not cut it
            return self.model.encode_text(tokens)


def _ignores_padding(text: Any, padding: int) -> bool:
    """Return whether padding leaves the embedding unchanged. In SigLIP and CoCa it does not."""
    if hasattr(text, "config"):
        return text.config.pad_token_id == padding
    causal = getattr(text, "attn_mask", None) is not None
    return causal and text.cls_emb is None and text.pool_type in ("argmax", "eos")


def _missing_quickgelu(name: str, visual: nn.Module) -> str | None:
    """Return advice if a repository holds QuickGELU weights, and its configuration says GELU."""
    repository = name.removeprefix("hf-hub:").strip("/")
    if not name.startswith("hf-hub:") or uses_quickgelu(visual):
        return None
    for architecture, tag in open_clip.list_pretrained():
        published = open_clip.get_pretrained_cfg(architecture, tag)
        is_same = published.get("hf_hub", "").strip("/") == repository
        if is_same and architecture.endswith("-quickgelu"):
            return f"these weights need QuickGELU: use open_clip:{architecture}/{tag}"
    return None


def _model_and_tag(name: str) -> tuple[str, str | None]:
    if Path(name).is_dir():
        return f"local-dir:{name}", None
    if name.startswith(("hf-hub:", "local-dir:")):
        return name, None
    architecture, _, tag = name.partition("/")
    _check_pair(architecture, tag)
    return architecture, tag


def _check_pair(architecture: str, tag: str) -> None:
    if architecture not in open_clip.list_models():
        raise InputError(
            "there is no such folder, and open_clip has no such architecture: "
            "write open_clip:FOLDER or, for example, open_clip:ViT-B-16-quickgelu/openai"
        )
    tags = open_clip.list_pretrained_tags_by_model(architecture)
    published = open_clip.get_pretrained_cfg(architecture, tag)
    if not published:
        raise InputError(unknown(f"weights of {architecture}", tag, tags))
    # open_clip only warns of this, and then computes wrong features.
    if published.get("quick_gelu") and not open_clip.get_model_config(architecture).get(
        "quick_gelu"
    ):
        raise InputError(
            f"these weights need QuickGELU: use open_clip:{architecture}-quickgelu/{tag}"
        )


def _resize(visual: Any, size: int) -> None:
    if hasattr(visual, "trunk"):
        resize_timm(visual.trunk, size)
        return
    if hasattr(visual, "attnpool"):  # a ResNet
        table = visual.attnpool.positional_embedding.data
        table = resize_positions(table, size // _RESNET_STRIDE, antialias=True)
        visual.attnpool.positional_embedding = nn.Parameter(table)
        return
    grid = size // visual.patch_size[0]
    table = resize_positions(visual.positional_embedding.data, grid, antialias=True)
    visual.positional_embedding = nn.Parameter(table)
    visual.image_size, visual.grid_size = (size, size), (grid, grid)
