"""A backbone's name -> a frozen ViT."""

import copy
import hashlib
from collections.abc import Iterator
from contextlib import contextmanager
from dataclasses import dataclass
from importlib import import_module
from pathlib import Path
from types import ModuleType

import torch
from torch import nn

from ..config import BATCH_SIZE, LARGE_BATCH_SIZE, LARGE_WIDTH, AnySettings
from ..errors import InputError, describe
from .source import Pretrained
from .text_tower import TextTower
from .vit import ViT, inspect_vit

_SHORT_FORMS = {
    "clip-b16": "open_clip:ViT-B-16-quickgelu/openai",
    "clip-l14": "open_clip:ViT-L-14-quickgelu/openai",
}
# Each source's module, and the files that its local folders hold.
_SOURCES = {
    "open_clip": (".from_open_clip", "open_clip_config.json and open_clip_model.safetensors"),
    "timm": (".from_timm", "config.json and model.safetensors"),
    "hf": (".from_hf", "config.json, preprocessor_config.json and model.safetensors"),
}


@dataclass(frozen=True)
class Backbone:
    """A frozen image tower in fp32 on the CPU. Runs share it, so they work on a `replica()`."""

    name: str
    model: nn.Module
    vit: ViT
    mean: tuple[float, ...]
    std: tuple[float, ...]
    image_size: int
    n_features: int
    fingerprint: str

    def replica(self) -> nn.Module:
        """A model to hook, move or cast freely. It shares the weights' memory until it is moved."""
        shared = {id(p): nn.Parameter(p.data, False) for p in self.model.parameters()}
        return copy.deepcopy(self.model, shared)

    def resolve(self, settings: AnySettings) -> AnySettings:
        """`settings`, with those filled in that depend on the backbone."""
        batch_size = LARGE_BATCH_SIZE if self.vit.width >= LARGE_WIDTH else BATCH_SIZE
        return settings.model_copy(
            update={
                "backbone": self.name,
                "image_size": self.image_size,
                "batch_size": settings.batch_size or batch_size,
            }
        )

    def check_fingerprint(self, expected: str) -> None:
        if expected != self.fingerprint:
            raise InputError(
                f"backbone {self.name} has other weights ({self.fingerprint[:19]}) than this "
                f"model was trained on ({expected[:19]})"
            )


def canonical_name(name: str) -> str:
    """`name`, with a local folder made absolute, so that a stored model opens from anywhere."""
    source, _, place = name.partition(":")
    if place and (folder := Path(place).expanduser()).is_dir():
        return f"{source}:{folder.absolute()}"
    return name


def short_name(name: str) -> str:
    return next((short for short, long in _SHORT_FORMS.items() if long == name), name)


def load_backbone(name: str, image_size: int | None = None) -> Backbone:
    name = canonical_name(name)
    with _reading(name) as (reader, place):
        pretrained: Pretrained = reader.read(place)
    model = pretrained.model
    patch_size = inspect_vit(model).patch_size
    fingerprint = _fingerprint(model)
    size = image_size or pretrained.image_size
    if size % patch_size:
        below = max(size // patch_size, 1) * patch_size
        raise InputError(
            f"image_size {size} is no multiple of the {patch_size}-pixel patches of {name}: "
            f"use {below} or {below + patch_size}"
        )
    pretrained.resize(size)
    model.requires_grad_(False).eval()
    features = model(torch.zeros(1, 3, size, size))
    if features.ndim != 2:
        raise InputError(f"backbone {name} does not pool its tokens into one image feature")
    return Backbone(
        name=name,
        model=model,
        vit=inspect_vit(model),
        mean=tuple(pretrained.mean),
        std=tuple(pretrained.std),
        image_size=size,
        n_features=features.shape[1],
        fingerprint=fingerprint,
    )


def has_text_tower(name: str) -> bool:
    return _SHORT_FORMS.get(name, name).startswith("open_clip:")


def load_text_tower(name: str) -> TextTower:
    if not has_text_tower(name):
        raise InputError(
            f"backbone {name} has no text tower to read the class names: "
            "use clip-b16, clip-l14 or another open_clip: backbone"
        )
    with _reading(name) as (reader, place):
        return reader.read_text_tower(place)


@contextmanager
def _reading(name: str) -> Iterator[tuple[ModuleType, str]]:
    """The module that reads this source, and what to ask it for."""
    source, _, place = _SHORT_FORMS.get(name, name).partition(":")
    if source not in _SOURCES or not place:
        raise InputError(
            f"unknown backbone {name!r}: write clip-b16, clip-l14, or open_clip:, timm: or hf: "
            "followed by a name or a folder"
        )
    if place.startswith(("/", ".", "~")) and not Path(place).is_dir():
        raise InputError(f"backbone {name}: there is no folder {place}")
    module, files = _SOURCES[source]
    reader = import_module(module, __name__)
    try:
        # Building a model draws random weights first, which must not shift a run's own draws.
        with torch.random.fork_rng(devices=[]):
            yield reader, place
    except InputError as error:
        raise InputError(f"backbone {name}: {error}") from None
    except Exception as error:  # the libraries raise a dozen unrelated types
        raise InputError(
            f"can't load backbone {name} ({describe(error)[:400]}). Check the name and the "
            f"connection to huggingface.co, or put {files} in a folder "
            f"and set backbone={source}:FOLDER"
        ) from error


def _fingerprint(model: nn.Module) -> str:
    """A hash of the published values. Names and order, which libraries change, play no part."""
    digests = sorted(
        hashlib.sha256(parameter.detach().contiguous().numpy().data).digest()
        for parameter in model.parameters()
    )
    return "sha256:" + hashlib.sha256(b"".join(digests)).hexdigest()
