"""Gives our algorithms their defaults and search ranges in DomainBed's registry."""

from functools import wraps
from typing import Any

from domainbed import hparams_registry

from ..config import ALGORITHM_KEY, BATCH_SIZE
from ..methods.registry import configure, find_method
from ..methods.search import draw
from .names import is_ours
from .settings import Unset

_stock_hparams = hparams_registry._hparams


@wraps(_stock_hparams)
def _hparams(algorithm: str, dataset: str, random_seed: int) -> dict[str, tuple[Any, Any]]:
    hparams = _stock_hparams(algorithm, dataset, random_seed)
    if not is_ours(algorithm):
        return hparams
    method = find_method(algorithm)
    defaults = configure(method, {}).recorded() | {ALGORITHM_KEY: algorithm}
    defaults["batch_size"] = defaults["batch_size"] or Unset(BATCH_SIZE)
    drawn = {name: draw(space, name, random_seed) for name, space in method.search.items()}
    hparams.update({name: (value, drawn.get(name, value)) for name, value in defaults.items()})
    return hparams


hparams_registry._hparams = _hparams
