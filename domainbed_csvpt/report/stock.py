"""Asks DomainBed what its records leave out. A report also works without a checkout."""

import json
from collections.abc import Sequence
from contextlib import suppress
from functools import cache
from importlib import import_module
from pkgutil import resolve_name
from typing import Any

from ..checkout import make_importable
from ..config import Settings
from ..errors import InputError
from ..methods.settings import setting_owners


def domain_names(dataset: str) -> Sequence[str]:
    with suppress(ImportError, KeyError, InputError):
        make_importable()
        return vars(import_module("domainbed.datasets"))[dataset].ENVIRONMENTS or ()
    return ()


@cache
def defaults_and_unused(
    algorithm: str, dataset: str, given: str
) -> tuple[dict[str, Any], set[str]]:
    """Return a stock algorithm's defaults, and the keys of `given`, as JSON, that it ignores."""
    with suppress(ImportError, InputError):
        make_importable()
        ask = resolve_name("domainbed_csvpt.bridge.settings:defaults_and_unused")
        return ask(algorithm, dataset, json.loads(given))
    return {}, setting_owners(federated=True).keys() - Settings.model_fields.keys()
