"""Converts between DomainBed's `hparams` dictionary and our validated settings."""

import re
from collections.abc import Mapping, Sequence
from functools import cache
from importlib import import_module
from typing import Any

import numpy as np

from ..backbones import Backbone, is_backbone_name, shared_backbone, unknown_backbone
from ..config import ALGORITHM_KEY, FINGERPRINT_KEY, OUTPUT_KEY, SEARCH_KEY, Settings, unknown
from ..errors import InputError
from ..methods.base import Method
from ..methods.registry import find_method, origins, registered
from ..methods.settings import configure, ignored, setting_owners
from ..runs.identity import NOT_SETTINGS
from .names import is_ours, mentions, own_classes

# Our settings that also apply to a stock algorithm, and that DomainBed's registry lacks.
FINE_TUNING_KEYS = {
    "backbone",
    "image_size",
    "precision",
    "skip_unreadable",
    "bit_depth",
    "value_range",
    "patience",
    "score_step_0",
    "augmentations",
}


class Unset(int):
    """A default that the backbone may change. The same number from the user is a plain int."""


def uses_our_backbone(hparams: Mapping[str, Any]) -> bool:
    """Return True for our algorithms, and for others whose `backbone` is one of our names."""
    return ALGORITHM_KEY in hparams or is_backbone_name(hparams.get("backbone"))


def check_foreign_backbone(algorithm_class: type, hparams: Mapping[str, Any]) -> None:
    """Raise if `backbone` is not ours, and no other code reads it. A ResNet would be trained."""
    if (name := hparams.get("backbone")) is None or uses_our_backbone(hparams):
        return
    # A user's algorithm may pass its hparams on to any code, so only a slip in our names counts.
    is_stock = algorithm_class.__module__ == "domainbed.algorithms"
    if is_stock or re.fullmatch(r"(?i)(clip|siglip2?)[-_]?[a-z]\d+", str(name)):
        added = origins.keys() & registered().values()  # a sweep's `--hparams` may be for these
        modules = {kind.__module__ for kind in (*own_classes(algorithm_class), *added)}
        modules |= {"domainbed.networks", "domainbed.hparams_registry"}
        if not mentions("backbone", *map(import_module, modules)):
            raise unknown_backbone(name)


def unused_hparams(algorithm: str, values: Mapping[str, Any]) -> set[str]:
    """Return the keys of `values` that have no effect on this algorithm."""
    if is_ours(algorithm):
        return ignored(find_method(algorithm), values) | (values.keys() - setting_owners().keys())
    if (kind := vars(import_module("domainbed.algorithms")).get(algorithm)) is None:
        return set()
    used = registry_defaults(algorithm).keys() | {"backbone", SEARCH_KEY}
    if "lr_g" in used:  # an adversarial algorithm has its own learning rates and decays
        used -= {"lr", "weight_decay"}
    used -= {"lars", "linear_steps"}  # every algorithm has them, and only ERM++ reads them
    if uses_our_backbone(values):
        used -= {"resnet18", "resnet50_augmix", "resnet_dropout", "freeze_bn"}
        used = used - {"vit", "dinov2", "vit_attn_tune"} | FINE_TUNING_KEYS
    else:
        used |= FINE_TUNING_KEYS - {"image_size", "precision"}
    # A fork's code may read an hparam that no registry has. So only known ones can be ruled out.
    known = setting_owners(federated=True).keys() | _defaults_of_every_algorithm().keys()
    own: list[Any] = own_classes(kind)
    if kind.__module__ != "domainbed.algorithms":
        own.append(import_module(kind.__module__))
    return {key for key in values.keys() & known - used if not mentions(key, *own)}


def defaults_and_unused(
    algorithm: str, dataset: str, given: Mapping[str, Any]
) -> tuple[dict[str, Any], set[str]]:
    """Return what a report needs to tell which of the `given` hparams make a difference."""
    ours = Settings().model_dump(include=FINE_TUNING_KEYS - {"backbone"})
    return ours | registry_defaults(algorithm, dataset), unused_hparams(algorithm, given)


def loop_settings(algorithm: str, hparams: Mapping[str, Any]) -> dict[str, Any]:
    """Return `hparams` without a user's own that only share a name with one of our settings."""
    if uses_our_backbone(hparams):
        return dict(hparams)
    own = own_classes(vars(import_module("domainbed.algorithms")).get(algorithm, object))
    shared = FINE_TUNING_KEYS & hparams.keys()
    theirs = {key for key in shared if key in registry_defaults(algorithm) or mentions(key, *own)}
    return {key: value for key, value in hparams.items() if key not in theirs}


def resolve(hparams: dict[str, Any]) -> tuple[Backbone, Settings]:
    """Validate `hparams` and complete it in place, with plain Python values throughout."""
    plain, algorithm = plain_values(hparams), hparams.get(ALGORITHM_KEY)
    inherited = _defaults_of_every_algorithm()  # one `--hparams` serves a whole sweep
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
    hparams.update(backbone.identity | plain | used)
    return backbone, settings


def check_images(input_shape: Sequence[int], who: str) -> None:
    if len(input_shape) != 3 or not 1 <= input_shape[0] <= 3:
        raise InputError(
            f"{who} needs images of up to three channels, and this dataset's inputs have the shape "
            f"{tuple(input_shape)}"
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
