"""Tells unlike runs apart, so that no cell mixes them."""

import json
from collections import defaultdict
from collections.abc import Iterable, Mapping, Sequence
from typing import Any

from ..config import (
    ALGORITHM_KEY,
    DOMAINS_KEY,
    FINGERPRINT_KEY,
    HOLDOUT_FRACTION,
)
from ..methods.base import Method
from ..methods.registry import all_methods, configure
from .runs import Run

Conditions = dict[str, Any]

STOCK_NETWORK = "DomainBed's own"
# Where these differ between two algorithms, a reader must see it.
SHARED = ("backbone", "image_size", "steps", "rounds", "trained_on", "holdout_fraction", "data")
_ARGUMENTS = {
    "steps": None,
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


def conditions_of(runs: Sequence[Run]) -> dict[Run, Conditions]:
    """What each run's user fixed. Drawn settings are no part of it."""
    found = {run: _own_conditions(run) for run in runs}
    # Weights are the same backbone under any name, and other weights under one name are not.
    names: dict[str, str] = {}
    for run, conditions in found.items():
        if fingerprint := run.hparams.get(FINGERPRINT_KEY):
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
    first, *others = conditions
    return {key for other in others for key in {*first, *other} if first.get(key) != other.get(key)}


def spell(conditions: Mapping[str, Any]) -> str:
    return ", ".join(f"{k}={'unset' if v is None else v}" for k, v in sorted(conditions.items()))


def _own_conditions(run: Run) -> Conditions:
    args, hparams = run.args, run.hparams
    by_fit = "data_digest" in args
    text = args.get("hparams")
    conditions: Conditions = json.loads(text) if isinstance(text, str) and text else {}
    if by_fit or ALGORITHM_KEY in hparams:
        unfixed = {"total_steps"} if by_fit else {"total_steps", "lr"}
        method = all_methods().get(args["algorithm"], Method)
        defaults = configure(method, {}, federated=run.is_federated).recorded()
        conditions |= {
            k: hparams.get(k, default) for k, default in defaults.items() if k not in unfixed
        }
        conditions.pop("total_steps", None)
        if not run.is_federated:
            conditions |= method.conditions(hparams)
    if run.is_federated:
        tests, names = args["test_envs"], hparams[DOMAINS_KEY]
        sources = "+".join(name for i, name in enumerate(names) if i not in tests)
        conditions["trained_on"] = {0: "all", 1: "the others"}.get(len(tests), sources)
        conditions["rounds"] = args["rounds"]
    conditions |= {key: args.get(key, default) for key, default in _ARGUMENTS.items()}
    conditions["backbone"] = hparams.get("backbone", STOCK_NETWORK)
    conditions["image_size"] = hparams.get("image_size")
    return conditions


def _data_mark(run: Run) -> str | None:
    if digest := run.args.get("data_digest"):
        return "-".join(part[:4] for part in digest.split("-"))
    if run.args.get("uda_holdout_fraction") or not (size := smallest_training_split(run)):
        return None
    return f"{size} training images in the smallest domain"
