"""Between DomainBed's `hparams` dictionary and our validated settings."""

from importlib import import_module
from typing import Any

import numpy as np

from ..backbones import Backbone, canonical_name, load_backbone
from ..config import ALGORITHM_KEY, CLASSES_KEY, FINGERPRINT_KEY, Settings, parse_settings
from ..errors import InputError

_last_backbone: dict[tuple[str, int | None], Backbone] = {}


class Unset(int):
    """A default that the backbone may change. The same number from the user is a plain int."""


def resolve(hparams: dict[str, Any], algorithm: str) -> tuple[Backbone, Settings]:
    """Validate `hparams` and complete it in place, with plain Python values throughout."""
    plain = plain_values(hparams)
    inherited = _inherited(algorithm)
    for key in inherited.keys() & plain.keys():
        _check_inherited(key, plain[key], inherited[key])
    reserved = {ALGORITHM_KEY, CLASSES_KEY, FINGERPRINT_KEY, *inherited}
    settings = parse_settings(
        {k: v for k, v in plain.items() if k not in reserved and not isinstance(v, Unset)}
    )
    backbone = _shared_backbone(settings.backbone, settings.image_size)
    backbone.check_fingerprint(plain.get(FINGERPRINT_KEY, backbone.fingerprint))
    settings = backbone.resolve(settings)
    hparams.update(plain | settings.model_dump() | {FINGERPRINT_KEY: backbone.fingerprint})
    return backbone, settings


def plain_values(hparams: dict[str, Any]) -> dict[str, Any]:
    """DomainBed draws NumPy scalars, which neither JSON nor `weights_only=True` takes."""
    return {k: v.item() if isinstance(v, np.generic) else v for k, v in hparams.items()}


def _inherited(algorithm: str) -> dict[str, Any]:
    """What DomainBed's registry gives every algorithm and ours have no use for."""
    given = import_module("domainbed.hparams_registry").default_hparams(algorithm, "PACS")
    return {key: value for key, value in given.items() if key not in Settings.model_fields}


def _check_inherited(key: str, value: object, default: object) -> None:
    allowed = (int, float) if type(default) is float else (type(default),)
    if type(default) in (bool, int, float, str) and type(value) not in allowed:
        raise InputError(f"setting {key} is {value!r}, but should be a {type(default).__name__}")
    if key == "nonlinear_classifier" and value:
        raise InputError("setting nonlinear_classifier must be false: this method's head is linear")


def _shared_backbone(name: str, image_size: int | None) -> Backbone:
    """Read once for the dataset, the algorithm and every later job of this process."""
    key = canonical_name(name), image_size
    if key not in _last_backbone:
        _last_backbone.clear()
        backbone = load_backbone(*key)
        _last_backbone[key] = _last_backbone[backbone.name, backbone.image_size] = backbone
    return _last_backbone[key]
