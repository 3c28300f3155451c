"""Loads the frozen image tower and text tower that a backbone's name stands for."""

import hashlib
import time
from collections.abc import Iterator
from contextlib import contextmanager, nullcontext, suppress
from functools import lru_cache
from importlib import import_module
from importlib.util import find_spec
from pathlib import Path
from types import ModuleType
from urllib.error import URLError

import torch
from huggingface_hub import constants as hub
from huggingface_hub import get_session
from huggingface_hub.errors import HfHubHTTPError, LocalEntryNotFoundError
from torch import nn

from ..errors import InputError, describe, is_out_of_memory
from ..overrides import overridden
from .backbone import Backbone, fixed_image_features, patch_size_of, summarise
from .source import Pretrained
from .text_tower import TextTower

_SHORT_FORMS = {
    "clip-b16": "open_clip:ViT-B-16-quickgelu/openai",
    "clip-b32": "open_clip:ViT-B-32-quickgelu/openai",
    "clip-l14": "open_clip:ViT-L-14-quickgelu/openai",
    "siglip-b16": "hf:google/siglip-base-patch16-224",
    "siglip2-b16": "hf:google/siglip2-base-patch16-224",
}
# Each source's module, and the files that its local folders hold.
_SOURCES = {
    "open_clip": (".from_open_clip", "open_clip_config.json and open_clip_model.safetensors"),
    "timm": (".from_timm", "config.json and model.safetensors"),
    "hf": (".from_hf", "model.safetensors and its .json files"),
}

_HUB_SECONDS = 5
_latest: dict[tuple[str, int | None], Backbone] = {}


def canonical_name(name: str) -> str:
    """Return `name` with a local folder made absolute, so that a model opens from anywhere."""
    source, _, place = name.partition(":")
    if place and (folder := Path(place).expanduser()).is_dir():
        return f"{source}:{folder.absolute()}"
    return name


def is_backbone_name(name: object) -> bool:
    return name in [*_SHORT_FORMS] or str(name).startswith(tuple(f"{s}:" for s in _SOURCES))


def unknown_backbone(name: object) -> InputError:
    return InputError(
        f"unknown backbone {name!r}: write {', '.join(_SHORT_FORMS)}, or open_clip:, timm: or "
        "hf: followed by a name or a folder"
    )


def short_name(name: str) -> str:
    return next((short for short, long in _SHORT_FORMS.items() if long == name), name)


def load_backbone(
    name: str, image_size: int | None = None, revision: str | None = None
) -> Backbone:
    """Load the image tower for a new run, at its own image size unless one is given."""
    return _load(name, image_size, revision)


def _load(
    name: str, image_size: int | None, revision: str | None, as_first_released: bool = False
) -> Backbone:
    """With `as_first_released`, read it as version 0.1 did, which older models were trained on."""
    name = canonical_name(name)
    with _reading(_pinned(name, revision)) as (reader, place):
        pretrained: Pretrained = reader.read(place)
        if pretrained.fault and not as_first_released:
            raise InputError(pretrained.fault)
    model, white = pretrained.model, 1 if as_first_released else pretrained.white
    mean, std = (tuple(v / white for v in values) for values in (pretrained.mean, pretrained.std))
    digests = _weight_digests(model)
    size, patch_size = image_size or pretrained.image_size, patch_size_of(model)
    if patch_size and size % patch_size and size != pretrained.image_size:
        below = max(size // patch_size, 1) * patch_size
        raise InputError(
            f"image_size {size} is not a multiple of the {patch_size}-pixel patches of {name}: "
            f"use {below} or {below + patch_size}"
        )
    try:
        pretrained.resize(size)
        features = fixed_image_features(model.requires_grad_(False).eval(), size, mean, std)
    except (AssertionError, RuntimeError, ValueError) as error:
        if is_out_of_memory(error):
            raise
        raise InputError(
            f"backbone {name} can't take RGB images of {size} pixels ({describe(error)[:200]}): "
            f"its own image_size is {pretrained.image_size}"
        ) from error
    if not isinstance(features, torch.Tensor) or features.ndim != 2:
        raise InputError(f"backbone {name} does not pool its tokens into one image feature")
    return Backbone(
        name=name,
        model=model,
        mean=mean,
        std=std,
        image_size=size,
        n_features=features.shape[1],
        # Libraries rename and reorder weights, so the fingerprint depends on neither.
        fingerprint="sha256:" + hashlib.sha256(b"".join(sorted(digests))).hexdigest(),
        ordered_digest=hashlib.sha256(b"".join(digests)).hexdigest(),
        output=summarise(features),
        english_only=pretrained.english_only,
        has_text_tower=pretrained.has_text_tower,
        logit_shift=pretrained.logit_shift,
        revision=pretrained.revision,
        pinned_name=_pinned(name, pretrained.revision),
    )


def shared_backbone(name: str, image_size: int | None) -> Backbone:
    """Return a backbone that is loaded once for all the jobs of this process."""
    key = canonical_name(name), image_size
    if key not in _latest:
        _latest.clear()
        backbone = load_backbone(*key)
        _latest[key] = _latest[backbone.name, backbone.image_size] = backbone
    return _latest[key]


def stored_backbone(
    name: str,
    image_size: int | None,
    fingerprint: str,
    revision: str | None,
    output: str | None = None,
) -> Backbone:
    """Return the backbone that a stored model was trained on, or raise if it has changed.

    Older models have no `output`. The hub is asked only if its cache lacks the backbone.
    """

    def load() -> Backbone:
        backbone = _load(name, image_size, revision, as_first_released=output is None)
        backbone.check_fingerprint(fingerprint, output)
        return backbone

    # timm and open_clip do not pass `local_files_only` on.
    with suppress(InputError), overridden(hub, "HF_HUB_OFFLINE", True):
        return load()
    return load()


def source_of(name: str) -> str:
    """Return the part of a name that a folder of the backbone's files would follow."""
    return _SHORT_FORMS.get(name, name).partition(":")[0]


def save_backbone(backbone: Backbone, folder: Path) -> None:
    """Write the backbone's published files into a new folder."""
    folder.mkdir()
    with _reading(backbone.pinned_name) as (reader, place):
        write = reader.files(place)
    write(folder)  # outside `_reading`, which would blame a full disk on the backbone


def load_text_tower(name: str) -> TextTower:
    with _reading(name) as (reader, place):
        return reader.read_text_tower(place)


def _pinned(name: str, revision: str | None) -> str:
    source, _, place = _SHORT_FORMS.get(name, name).partition(":")
    if revision is None or source != "hf" or Path(place).is_dir() or place.startswith("/"):
        return name
    return f"hf:{place.partition('@')[0]}@{revision}"


@contextmanager
def _reading(name: str) -> Iterator[tuple[ModuleType, str]]:
    """Yield the module that reads this name and the rest of the name. Failures become one line."""
    source, _, place = _SHORT_FORMS.get(name, name).partition(":")
    if source not in _SOURCES or not place:
        raise unknown_backbone(name)
    if place.startswith(("/", ".", "~")) and not Path(place).is_dir():
        raise InputError(f"backbone {name}: there is no folder {place}")
    module, files = _SOURCES[source]
    reader = import_module(module, __name__)
    is_down = not (
        Path(place).is_dir() or hub.HF_HUB_OFFLINE or _hub_answers(int(time.monotonic() / 60))
    )
    offline = overridden(hub, "HF_HUB_OFFLINE", True) if is_down else nullcontext()
    try:
        # Building a model draws random weights first, which must not shift a run's own draws.
        with torch.random.fork_rng(devices=[]), offline:
            yield reader, place
    except InputError as error:
        raise InputError(f"backbone {name}: {error}") from None
    except Exception as error:  # the libraries raise a dozen unrelated types
        if is_out_of_memory(error):
            raise
        advice = f"A folder for {source}: should hold {files}"
        if _is_download_failure(error):
            advice = (
                f"Check the name and the connection to huggingface.co, or put {files} in a folder "
                f"and set backbone={source}:FOLDER. csvpt auto picks one that can be downloaded"
            )
        elif "transformers" in str(error) and find_spec("transformers") is None:
            advice = 'Its text tower needs pip install ".[hf-text]"'
        elif not Path(place).is_dir():
            advice = "Check the name, and the versions of the libraries with pip check"
        raise InputError(
            f"can't load backbone {name} ({describe(error)[:400]}). {advice}"
        ) from error


@lru_cache(1)
def _hub_answers(minute: int) -> bool:
    """Ask once a `minute`. If the hub is down, its library would retry each file for 23 seconds."""
    try:
        return get_session().head(hub.ENDPOINT, timeout=_HUB_SECONDS).status_code < 500
    except Exception:  # the types depend on the library's version
        return False


def _is_download_failure(error: BaseException | None) -> bool:
    """Return whether the error, or one that led to it, came from the hub or from the network."""
    kinds = HfHubHTTPError, LocalEntryNotFoundError, ConnectionError, TimeoutError, URLError
    while error is not None:
        if isinstance(error, kinds) or type(error).__module__.startswith(("httpx", "httpcore")):
            return True
        error = error.__cause__ or error.__context__
    return False


def _weight_digests(model: nn.Module) -> list[bytes]:
    """Return a hash of each published tensor, in the model's order."""
    stored = model.state_dict()
    statistics = [buffer for name, buffer in model.named_buffers() if name in stored]
    return [
        hashlib.sha256(tensor.detach().contiguous().numpy().data).digest()
        for tensor in (*model.parameters(), *statistics)
    ]
