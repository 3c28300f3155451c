"""Converts between DomainBed's `hparams` dictionary and our validated settings."""

from collections.abc import Mapping, Sequence
from functools import cache
from importlib import import_module
from typing import Any

import numpy as np

from ..backbones import NAME_STARTS, Backbone, shared_backbone
from ..config import ALGORITHM_KEY, FINGERPRINT_KEY, OUTPUT_KEY, Settings, unknown
from ..errors import InputError
from ..methods.base import Method
from ..methods.registry import find_method
from ..methods.settings import configure, setting_owners
from ..runs.identity import NOT_SETTINGS

# Our settings that also apply to a stock algorithm, and that DomainBed's registry lacks.
FINE_TUNING_KEYS = {
    "backbone",
    "image_size",
    "precision",
    "skip_unreadable",
    "bit_depth",
    "patience",
    "score_step_0",
    "augmentations",
}


class Unset(int):
    """A default that the backbone may change. The same number from the user is a plain int."""


def uses_our_backbone(hparams: Mapping[str, Any]) -> bool:
    """Return True for our algorithms, and for stock ones that were given a `backbone`."""
    if ALGORITHM_KEY in hparams:
        return True
    if "backbone" not in hparams:
        return False
    # A fork may have a `backbone` setting of its own, for its own networks.
    ours = str(hparams["backbone"]).startswith(NAME_STARTS)
    return ours or "backbone" not in registry_defaults("ERM")


def resolve(hparams: dict[str, Any]) -> tuple[Backbone, Settings]:
    """Validate `hparams` and complete it in place, with plain Python values throughout."""
    plain, algorithm = plain_values(hparams), hparams.get(ALGORITHM_KEY)
    inherited = registry_defaults(algorithm) if algorithm else _defaults_of_every_algorithm()
    ours = setting_owners()
    for key in sorted(plain.keys() - ours.keys() - NOT_SETTINGS):
        _check_inherited(key, plain[key], inherited)
    given = {k: v for k, v in plain.items() if k in ours and not isinstance(v, Unset)}
    settings = configure(find_method(algorithm) if algorithm else Method, given)
    _refuse_conflicts(plain, settings, algorithm)
    backbone = shared_backbone(settings.backbone, settings.image_size)
    fingerprint = plain.get(FINGERPRINT_KEY, backbone.fingerprint)
    backbone.check_fingerprint(fingerprint, plain.get(OUTPUT_KEY))
    settings = backbone.resolve(settings)
    used = settings.recorded() if algorithm else settings.model_dump(include=FINE_TUNING_KEYS)
    hparams.update(plain | used | backbone.identity)
    return backbone, settings


def check_rgb(input_shape: Sequence[int], who: str) -> None:
    if len(input_shape) != 3 or input_shape[0] != 3:
        raise InputError(
            f"{who} needs RGB images, and this dataset's inputs have the shape {tuple(input_shape)}"
        )


def plain_values(hparams: dict[str, Any]) -> dict[str, Any]:
    """Convert NumPy scalars to Python's, since JSON and `weights_only=True` refuse them."""
    return {k: v.item() if isinstance(v, np.generic) else v for k, v in hparams.items()}


def registry_defaults(algorithm: str, dataset: str = "PACS") -> dict[str, Any]:
    registry = import_module("domainbed.hparams_registry")
    return plain_values(registry.default_hparams(algorithm, dataset))


def _defaults_of_every_algorithm() -> dict[str, Any]:
    """Return all algorithms' defaults, since a dataset or featurizer is not told which one runs."""
    return _defaults_of(tuple(import_module("domainbed.algorithms").ALGORITHMS))


@cache
def _defaults_of(names: tuple[str, ...]) -> dict[str, Any]:
    return {key: value for name in names for key, value in registry_defaults(name).items()}


def _check_inherited(key: str, value: object, defaults: Mapping[str, Any]) -> None:
    if key not in defaults:
        raise InputError(unknown("setting", key, [*setting_owners(), *defaults]))
    # DomainBed draws fractions for some settings whose default is a whole number.
    kinds = {bool: "bool", int: "number", float: "number", str: "str"}
    if (kind := kinds.get(type(defaults[key]))) and kinds.get(type(value)) != kind:
        raise InputError(f"setting {key} is {value!r}, but should be a {kind}")


def _refuse_conflicts(given: Mapping[str, Any], settings: Settings, algorithm: str | None) -> None:
    if algorithm and given.get("nonlinear_classifier"):
        raise InputError("setting nonlinear_classifier must be false: this method's head is linear")
    if not algorithm and settings.precision == "fp16":
        raise InputError(
            "precision fp16 needs loss scaling, which stock algorithms lack: use bf16 or fp32"
        )
