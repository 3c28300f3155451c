"""Finds the conditions in which runs differ, so that no cell of a report mixes them."""

import json
from collections import defaultdict
from collections.abc import Callable, Hashable, Iterable, Mapping, Sequence
from hashlib import sha256
from typing import Any

from ..config import ALGORITHM_KEY, CLASSES_KEY, FINGERPRINT_KEY, HOLDOUT_FRACTION, SEARCH_KEY
from ..methods.base import Method
from ..methods.registry import all_methods
from ..methods.settings import configure, ignored
from ..runs.identity import (
    CODE_KEY,
    FILES_KEY,
    IMAGES_KEY,
    NOT_SETTINGS,
    OUTPUT_KEY,
    is_same,
    recorded_values,
)
from .runs import Run

Conditions = dict[str, Any]

IGNORED = object()  # in place of a setting that changes nothing for the algorithm
_DRAWN = "searched"
CODE = "code"  # the condition that tells the versions of a user's method apart
STOCK_NETWORK = "DomainBed's own"
# A row's label shows these even where they differ only between algorithms.
SHARED = ("backbone", "image_size", "steps", "rounds", "trained_on", "holdout_fraction", "data")
_ARGUMENTS = {
    "steps": None,
    "halving": None,
    "checkpoint_freq": None,
    "holdout_fraction": HOLDOUT_FRACTION,
    "uda_holdout_fraction": 0,
    "task": "domain_generalization",
}


def conditions_of(
    runs: Sequence[Run], domains: Mapping[str, Sequence[str]]
) -> dict[Run, Conditions]:
    """Return each run's conditions: its identity, and all its settings that were not drawn."""
    found = {run: _own_conditions(run, domains[run.args["dataset"]]) for run in runs}
    # A backbone is known by its weights, and not by its name.
    names: dict[str, str] = {}
    for run, conditions in found.items():
        if (fingerprint := run.hparams.get(FINGERPRINT_KEY)) and conditions["backbone"] != _DRAWN:
            name = conditions["backbone"]
            other = f"{name} ({fingerprint[:15]})"
            conditions["backbone"] = names.setdefault(
                fingerprint, other if name in names.values() else name
            )
    outputs = _variants(
        runs, OUTPUT_KEY, lambda r: (r.hparams.get(FINGERPRINT_KEY), r.hparams.get("image_size"))
    )
    for run, variant in outputs.items():
        if found[run]["backbone"] != _DRAWN:
            found[run]["backbone"] += f" ({variant})"
    for run, variant in _variants(runs, CODE_KEY, lambda r: r.args["algorithm"]).items():
        found[run][CODE] = variant
    for key in (FILES_KEY, IMAGES_KEY, CLASSES_KEY):
        variants = _variants(runs, key, lambda r: (r.args["dataset"], found[r].get("data")))
        for run, variant in variants.items():
            found[run]["data"] = f"{found[run].get('data', '')} {variant}".strip()
    # Runs without a digest may still show other images, by the size of their smallest domain.
    sizes = {run: run.smallest_training_split for run in runs if run.smallest_training_split}
    sizes = {run: size for run, size in sizes.items() if not run.args.get("uda_holdout_fraction")}
    for group in _groups(
        runs, lambda r: (r.args["dataset"], found[r].get("data"), found[r]["holdout_fraction"])
    ):
        if len({sizes[run] for run in group if run in sizes}) > 1:
            for run in sizes.keys() & group:
                size = f"{sizes[run]} training images in the smallest domain"
                found[run]["data"] = f"{found[run].get('data', '')} {size}".strip()
    return found


def _variants(runs: Sequence[Run], key: str, group_of: Callable[[Run], Hashable]) -> dict[Run, str]:
    """Return a short name for each run's value of `key`, in the groups that have several values."""
    found = {}
    for group in _groups(runs, group_of):
        names, distinct = dict.fromkeys(group, "not recorded"), list[Any]()
        for run in group:
            if (value := recorded_values(run.records[0]).get(key)) is not None:
                value = next((seen for seen in distinct if is_same(key, seen, value)), value)
                distinct += [] if value in distinct else [value]
                names[run] = sha256(ascii(value).encode()).hexdigest()[:8]
        found |= names if len(distinct) > 1 else {}
    return found


def _groups(runs: Sequence[Run], group_of: Callable[[Run], Hashable]) -> Iterable[list[Run]]:
    groups = defaultdict(list)
    for run in runs:
        groups[group_of(run)].append(run)
    return groups.values()


def unused_name(name: str, taken: Iterable[str]) -> str:
    """Return the name of a summary, in brackets if a domain or dataset already has that name."""
    folded = {other.casefold() for other in taken}
    while name in folded:
        name = f"({name})"
    return name


def differing(conditions: Iterable[Mapping[str, Any]]) -> set[str]:
    """Return the keys that have more than one value."""
    everything = list(conditions)
    keys = {key for own in everything for key in own}
    used = {key: [c.get(key) for c in everything if c.get(key) is not IGNORED] for key in keys}
    return {key for key, values in used.items() if any(v != values[0] for v in values)}


def format_settings(conditions: Mapping[str, Any]) -> str:
    return ", ".join(f"{k}={'unset' if v is None else v}" for k, v in sorted(conditions.items()))


def _own_conditions(run: Run, domains: Sequence[str]) -> Conditions:
    args, hparams = run.args, run.hparams
    text = args.get("hparams")
    conditions: Conditions = json.loads(text) if isinstance(text, str) and text else {}
    searched = list(conditions.get(SEARCH_KEY, ()))
    if FILES_KEY in args or ALGORITHM_KEY in hparams:
        conditions |= _settings_of(run)
    tests = args["test_envs"]
    sources = "+".join(name for i, name in enumerate(domains) if i not in tests)
    conditions["trained_on"] = sources if run.scores_several else None
    if run.is_federated:
        summary = {0: "all", 1: "the others"}.get(len(tests))
        conditions["trained_on"] = unused_name(summary, domains) if summary else sources
        conditions["rounds"] = args["rounds"]
    conditions |= {key: args.get(key, default) for key, default in _ARGUMENTS.items()}
    conditions["backbone"] = hparams.get("backbone", STOCK_NETWORK)
    conditions["image_size"] = hparams.get("image_size")
    return conditions | dict.fromkeys(searched, _DRAWN)


def _settings_of(run: Run) -> Conditions:
    """Return the settings of a `Method`'s run. The method need not be installed."""
    hparams, method = run.hparams, all_methods().get(run.args["algorithm"])
    defaults = configure(method or Method, {}, federated=run.is_federated).recorded()
    settings = {key: hparams.get(key, default) for key, default in defaults.items()}
    if FILES_KEY in run.args:  # `fit` draws nothing, and inherits nothing from DomainBed
        settings |= {key: value for key, value in hparams.items() if key not in NOT_SETTINGS}
    else:
        for key in {*(method or Method).search, *hparams.get(SEARCH_KEY, ())}:
            settings.pop(key, None)
    if method is not None:
        settings |= dict.fromkeys(ignored(method, hparams, federated=run.is_federated), IGNORED)
        settings |= {} if run.is_federated else method.conditions(hparams)
    return settings | {"total_steps": IGNORED}
