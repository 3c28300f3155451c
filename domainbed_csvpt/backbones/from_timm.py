"""Reads `timm:NAME` and `timm:FOLDER`."""

import json
from contextlib import suppress
from functools import partial
from pathlib import Path
from typing import Any

import timm
from huggingface_hub import hf_hub_download
from timm.data import resolve_model_data_config

from ..errors import InputError
from .source import Pretrained, Writer, uses_quickgelu, writer

_QUICKGELU = "these weights need QuickGELU: use timm's _quickgelu_ architecture"


def read(name: str) -> Pretrained:
    model_name = f"local-dir:{name}" if Path(name).is_dir() else name
    if _needs_quickgelu(name) and "quickgelu" not in name:
        raise InputError(_QUICKGELU)  # before anything is downloaded
    model = timm.create_model(model_name, pretrained=True, num_classes=0)
    # A repository or a folder names its weights in its configuration.
    published = "{architecture}.{tag}".format_map({"tag": ""} | model.pretrained_cfg)
    needs = _needs_quickgelu(published) or _needs_quickgelu(Path(name).name.partition("@")[0])
    preprocess = resolve_model_data_config(model)
    return Pretrained(
        model=model,
        mean=preprocess["mean"],
        std=preprocess["std"],
        image_size=preprocess["input_size"][-1],
        resize=partial(resize_timm, model),
        fault=_QUICKGELU if needs and not uses_quickgelu(model) else None,
    )


def _needs_quickgelu(name: str) -> bool:
    """Return whether timm's notes on these weights ask for QuickGELU. timm itself ignores that."""
    if not timm.is_model(name):
        return False
    with suppress(RuntimeError):  # the tag is unknown
        return "QuickGELU" in str(timm.get_pretrained_cfg(name).notes)
    return False


def files(name: str) -> Writer:
    source, _, repository = name.partition(":")
    model: Any = read(name).model
    config = {
        "architecture": model.pretrained_cfg["architecture"],
        "pretrained_cfg": model.pretrained_cfg,
    }
    if Path(name).is_dir():  # its own may have `model_args`
        config = json.loads(Path(name, "config.json").read_bytes())
    elif source in ("hf-hub", "hf_hub"):
        repository, _, revision = repository.partition("@")
        path = hf_hub_download(repository, "config.json", revision=revision or None)
        config = json.loads(Path(path).read_bytes())
    return writer({"config.json": config}, "model.safetensors", model.state_dict())


def resize_timm(model: Any, size: int) -> None:
    """Fit a ViT to an image size. Convolutional networks need no change."""
    if hasattr(model, "set_input_size"):
        model.set_input_size(img_size=(size, size))
