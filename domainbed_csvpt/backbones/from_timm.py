"""`timm:NAME` and `timm:FOLDER`."""

import json
from functools import partial
from pathlib import Path
from typing import Any

import timm
from huggingface_hub import hf_hub_download
from timm.data import resolve_model_data_config

from ..errors import InputError
from .source import Pretrained, Writer, writer


def read(name: str) -> Pretrained:
    model_name = f"local-dir:{name}" if Path(name).is_dir() else name
    if timm.is_model(model_name):
        # timm only notes this, and then computes something else.
        notes = str(timm.get_pretrained_cfg(model_name).notes)
        if "QuickGELU" in notes and "quickgelu" not in name:
            raise InputError("these weights need QuickGELU: use timm's _quickgelu_ architecture")
    model = timm.create_model(model_name, pretrained=True, num_classes=0)
    preprocess = resolve_model_data_config(model)
    return Pretrained(
        model=model,
        mean=preprocess["mean"],
        std=preprocess["std"],
        image_size=preprocess["input_size"][-1],
        resize=partial(resize_timm, model),
    )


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
    """Convolutional networks take any size as they are."""
    if hasattr(model, "set_input_size"):
        model.set_input_size(img_size=(size, size))
