"""Gives our algorithms their defaults and search ranges in DomainBed's registry."""

import json
from collections.abc import Mapping
from functools import wraps
from numbers import Integral
from typing import Any, get_args

from domainbed import hparams_registry

from ..config import ALGORITHM_KEY, BATCH_SIZE, SEARCH_KEY
from ..methods.registry import find_method, origins, registered
from ..methods.search import draw, extremes
from ..methods.settings import configure, setting_owners
from ..runs.identity import method_identity
from .names import is_ours, refuse_federated, script_arguments, shorten_tracebacks
from .settings import Unset

_stock_hparams = hparams_registry._hparams


@wraps(_stock_hparams)
def _hparams(algorithm: str, dataset: str, random_seed: int) -> dict[str, tuple[Any, Any]]:
    if (args := script_arguments("train")) and args.algorithm == algorithm:  # its first call to us
        shorten_tracebacks()
        refuse_federated(algorithm)
    hparams = _stock_hparams(algorithm, dataset, random_seed)
    kind = registered().get(algorithm)
    if is_ours(algorithm):
        defaults = configure(find_method(algorithm), {}).recorded() | {ALGORITHM_KEY: algorithm}
        defaults["batch_size"] = defaults["batch_size"] or Unset(BATCH_SIZE)
    elif kind in origins:
        defaults = dict(getattr(kind, "defaults", {}))
    else:
        return hparams
    defaults |= method_identity(algorithm)
    spaces = dict(getattr(kind, "search", {}))
    if kind in origins and spaces:  # recorded, so that a report does not need the user's file
        defaults[SEARCH_KEY] = json.loads(json.dumps(spaces))
    defaults = {name: hparams[name][0] for name in spaces.keys() & hparams.keys()} | defaults
    draws = draw_values(algorithm, dataset, spaces, random_seed)
    hparams.update({name: (value, draws.get(name, value)) for name, value in defaults.items()})
    return hparams


def draw_values(
    algorithm: str, dataset: str, spaces: Mapping[str, Any], seed: int
) -> dict[str, Any]:
    """Return a random value from each search space."""
    return {
        key: draw(space, key, seed, whole=_is_integer(algorithm, dataset, key, space))
        for key, space in spaces.items()
    }


def _is_integer(algorithm: str, dataset: str, key: str, space: Any) -> bool:
    """Return whether a setting takes only whole numbers. Its default alone does not tell."""
    if is_ours(algorithm) and key in (fields := find_method(algorithm).Settings.model_fields):
        return _allows_only_integers(fields[key].annotation)
    if key in (stock := _stock_hparams(algorithm, dataset, 0)):
        default, drawn = stock[key]
        counts_steps = key.endswith("_iters")  # EQRM's count is drawn as a fraction by mistake
        return isinstance(default, Integral) and (isinstance(drawn, Integral) or counts_steps)
    if key in (own := getattr(registered().get(algorithm), "defaults", {})):
        return all(isinstance(value, int) for value in (own[key], *extremes(space, key)))
    owner = setting_owners().get(key)
    return owner is not None and _allows_only_integers(owner.model_fields[key].annotation)


def _allows_only_integers(annotation: Any) -> bool:
    types = [annotation]
    for part in types:  # the list grows with the members of unions and of `Annotated`
        types += get_args(part)
    return int in types and float not in types


hparams_registry._hparams = _hparams
