"""Finds the conditions in which runs differ, so that no cell of a report mixes them."""

import json
from collections import defaultdict
from collections.abc import Iterable, Mapping, Sequence
from hashlib import sha256
from typing import Any

from ..config import (
    ALGORITHM_KEY,
    CLASSES_KEY,
    FINGERPRINT_KEY,
    HOLDOUT_FRACTION,
    OUTPUT_KEY,
    SEARCH_KEY,
)
from ..methods.base import Method
from ..methods.registry import all_methods
from ..methods.settings import configure, ignored
from ..runs import identity
from .runs import Run

Conditions = dict[str, Any]

IGNORED = object()  # in place of a setting that changes nothing for the algorithm
_DRAWN = "searched"
_SIZE = "smallest domain"  # tells data apart even in runs that recorded no digest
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
    # A digest tells runs apart only within a group whose runs should have the same one.
    for condition, key, shared in (
        ("backbone", OUTPUT_KEY, (FINGERPRINT_KEY, "image_size")),
        (CODE, identity.CODE_KEY, ("algorithm",)),
        ("data", identity.FILES_KEY, ("dataset",)),
        ("data", identity.IMAGES_KEY, ("dataset",)),
        ("data", CLASSES_KEY, ("dataset",)),
        ("data", _SIZE, ("dataset", "holdout_fraction")),
    ):
        groups: dict[Any, dict[Run, Any]] = defaultdict(dict)
        for run in runs:
            values = identity.recorded_values(run.records[0]) | {_SIZE: _size_in_words(run)}
            groups[found[run].get(condition), *map(values.get, shared)][run] = values.get(key)
        for (label, *_), group in groups.items():
            for run, name in _versions(key, group).items() if label != _DRAWN else ():
                found[run][condition] = f"{label} ({name})" if label else name
    return found


def _versions(key: str, values: Mapping[Run, Any]) -> dict[Run, str]:
    """Return a short name for each run's value, or nothing if all the recorded values agree."""
    names, distinct = dict.fromkeys(values, "not recorded"), dict[str, Any]()
    for run, value in values.items():
        if value is not None:
            new = value if key == _SIZE else sha256(ascii(value).encode()).hexdigest()[:8]
            names[run] = next(
                (n for n, seen in distinct.items() if identity.is_same(key, seen, value)), new
            )
            distinct.setdefault(names[run], value)
    return names if len(distinct) > 1 else {}


def _size_in_words(run: Run) -> str | None:
    if run.args.get("uda_holdout_fraction") or not (size := run.smallest_training_split):
        return None
    return f"{size} training images in the smallest domain"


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
    if identity.FILES_KEY in args or ALGORITHM_KEY in hparams:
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
    defaults |= (method or Method).earlier_defaults(hparams)
    settings = {key: hparams.get(key, default) for key, default in defaults.items()}
    if identity.FILES_KEY in run.args:  # `fit` draws nothing, and inherits nothing from DomainBed
        settings |= {
            key: value for key, value in hparams.items() if key not in identity.NOT_SETTINGS
        }
    else:
        for key in {*(method or Method).search, *hparams.get(SEARCH_KEY, ())}:
            settings.pop(key, None)
    if method is not None:
        settings |= dict.fromkeys(ignored(method, hparams, federated=run.is_federated), IGNORED)
        settings |= {} if run.is_federated else method.conditions(hparams)
    return settings | {"total_steps": IGNORED}
