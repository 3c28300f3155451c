"""Tells unlike runs apart, so that no cell mixes them."""

import json
from collections import defaultdict
from collections.abc import Iterable, Mapping, Sequence
from typing import Any

from ..config import (
    ALGORITHM_KEY,
    FINGERPRINT_KEY,
    HOLDOUT_FRACTION,
    RECORD_KEYS,
    SEARCH_KEY,
)
from ..methods.base import Method
from ..methods.registry import all_methods
from ..methods.settings import configure, ignored
from .runs import Run

Conditions = dict[str, Any]

IGNORED = object()  # in place of a setting that changes nothing for the algorithm
_DRAWN = "searched"
STOCK_NETWORK = "DomainBed's own"
# Where these differ between two algorithms, a reader must see it.
SHARED = ("backbone", "image_size", "steps", "rounds", "trained_on", "holdout_fraction", "data")
_ARGUMENTS = {
    "steps": None,
    "halving": None,
    "checkpoint_freq": None,
    "holdout_fraction": HOLDOUT_FRACTION,
    "uda_holdout_fraction": 0,
    "task": "domain_generalization",
}


def smallest_training_split(run: Run) -> int | None:
    """Records hold no image counts, but their `epoch` is reckoned from this one."""
    last = run.records[-1]
    if not last.get("epoch") or "batch_size" not in run.hparams:
        return run.args.get("smallest_training_split")
    return round(last["step"] / last["epoch"] * run.hparams["batch_size"])


def conditions_of(
    runs: Sequence[Run], domains: Mapping[str, Sequence[str]]
) -> dict[Run, Conditions]:
    """What each run's user fixed. Drawn settings are no part of it."""
    found = {run: _own_conditions(run, domains[run.args["dataset"]]) for run in runs}
    # Weights are the same backbone under any name, and other weights under one name are not.
    names: dict[str, str] = {}
    for run, conditions in found.items():
        if (fingerprint := run.hparams.get(FINGERPRINT_KEY)) and conditions["backbone"] != _DRAWN:
            name = conditions["backbone"]
            other = f"{name} ({fingerprint[:15]})"
            conditions["backbone"] = names.setdefault(
                fingerprint, other if name in names.values() else name
            )
    # And so for data, which `fit` knows by a digest.
    copies: dict[tuple[Any, ...], list[Run]] = defaultdict(list)
    for run in runs:
        if "data_digest" in run.args:
            copies[(run.args["dataset"],)].append(run)
        else:
            copies[run.args["dataset"], found[run]["holdout_fraction"]].append(run)
    for group in copies.values():
        marks = {run: _data_mark(run) for run in group}
        if len(set(marks.values()) - {None}) > 1:
            for run in group:
                found[run]["data"] = marks[run]
    return found


def differing(conditions: Iterable[Mapping[str, Any]]) -> set[str]:
    everything = list(conditions)
    keys = {key for own in everything for key in own}
    heeded = {key: [c.get(key) for c in everything if c.get(key) is not IGNORED] for key in keys}
    return {key for key, values in heeded.items() if any(v != values[0] for v in values)}


def spell(conditions: Mapping[str, Any]) -> str:
    return ", ".join(f"{k}={'unset' if v is None else v}" for k, v in sorted(conditions.items()))


def _own_conditions(run: Run, domains: Sequence[str]) -> Conditions:
    args, hparams = run.args, run.hparams
    text = args.get("hparams")
    conditions: Conditions = json.loads(text) if isinstance(text, str) and text else {}
    searched = list(conditions.get(SEARCH_KEY, ()))
    if "data_digest" in args or ALGORITHM_KEY in hparams:
        conditions |= _settings_of(run)
    tests = args["test_envs"]
    sources = "+".join(name for i, name in enumerate(domains) if i not in tests)
    conditions["trained_on"] = sources if run.scores_several else None
    if run.is_federated:
        conditions["trained_on"] = {0: "all", 1: "the others"}.get(len(tests), sources)
        conditions["rounds"] = args["rounds"]
    conditions |= {key: args.get(key, default) for key, default in _ARGUMENTS.items()}
    conditions["backbone"] = hparams.get("backbone", STOCK_NETWORK)
    conditions["image_size"] = hparams.get("image_size")
    return conditions | dict.fromkeys(searched, _DRAWN)


def _settings_of(run: Run) -> Conditions:
    """Of one of our methods, or of a user's, which need not be installed."""
    hparams, method = run.hparams, all_methods().get(run.args["algorithm"])
    defaults = configure(method or Method, {}, federated=run.is_federated).recorded()
    settings = {key: hparams.get(key, default) for key, default in defaults.items()}
    if "data_digest" in run.args:  # `fit` draws nothing, and inherits nothing from DomainBed
        settings |= {key: value for key, value in hparams.items() if key not in RECORD_KEYS}
    else:
        for key in {*(method or Method).search, *hparams.get(SEARCH_KEY, ())}:
            settings.pop(key, None)
    if method is not None:
        settings |= dict.fromkeys(ignored(method, hparams, federated=run.is_federated), IGNORED)
        settings |= {} if run.is_federated else method.conditions(hparams)
    return settings | {"total_steps": IGNORED}


def _data_mark(run: Run) -> str | None:
    if digest := run.args.get("data_digest"):
        return "-".join(part[:4] for part in digest.split("-"))
    if run.args.get("uda_holdout_fraction") or not (size := smallest_training_split(run)):
        return None
    return f"{size} training images in the smallest domain"
