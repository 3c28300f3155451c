"""Gives our algorithms their defaults and search ranges in DomainBed's registry."""

import json
from functools import wraps
from typing import Any

from domainbed import hparams_registry

from ..config import ALGORITHM_KEY, BATCH_SIZE, SEARCH_KEY
from ..methods.registry import find_method, origins, registered
from ..methods.settings import configure, drawn
from .names import is_ours
from .settings import Unset

_stock_hparams = hparams_registry._hparams


@wraps(_stock_hparams)
def _hparams(algorithm: str, dataset: str, random_seed: int) -> dict[str, tuple[Any, Any]]:
    hparams = _stock_hparams(algorithm, dataset, random_seed)
    kind = registered().get(algorithm)
    if is_ours(algorithm):
        defaults = configure(find_method(algorithm), {}).recorded() | {ALGORITHM_KEY: algorithm}
        defaults["batch_size"] = defaults["batch_size"] or Unset(BATCH_SIZE)
    elif kind in origins:
        defaults = dict(getattr(kind, "defaults", {}))
    else:
        return hparams
    spaces = dict(getattr(kind, "search", {}))
    if kind in origins and spaces:  # so that a report can do without the user's file
        defaults[SEARCH_KEY] = json.loads(json.dumps(spaces))
    defaults = {name: hparams[name][0] for name in spaces.keys() & hparams.keys()} | defaults
    draws = drawn(spaces, random_seed, defaults)
    hparams.update({name: (value, draws.get(name, value)) for name, value in defaults.items()})
    return hparams


hparams_registry._hparams = _hparams
