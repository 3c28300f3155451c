"""Finds the conditions of each run, so that no row of a report mixes them or hides one."""

import json
from collections import ChainMap, defaultdict
from collections.abc import Iterable, Mapping, Sequence
from contextlib import suppress
from functools import cache
from hashlib import sha256
from typing import Any
from unicodedata import normalize

from ..backbones import short_name
from ..config import (
    ALGORITHM_KEY,
    BATCH_SIZE,
    CHECKPOINT_FREQ,
    CLASSES_KEY,
    FINGERPRINT_KEY,
    HOLDOUT_FRACTION,
    LARGE_BATCH_SIZE,
    OUTPUT_KEY,
    ROUNDS,
    ROUNDS_BETWEEN_CHECKPOINTS,
    SEARCH_KEY,
    STEPS,
    STEPS_BY_DATASET,
    STOCK_TRAIN_KEY,
)
from ..methods.base import Method
from ..methods.registry import all_methods
from ..methods.settings import configure, ignored, setting_owners
from ..runs import identity
from ..runs.integrity import planned_length
from . import stock
from .runs import Run

Conditions = dict[str, Any]

IGNORED = object()  # in place of a setting that changes nothing for the algorithm
_DRAWN = "searched"
_SIZE = "smallest domain"  # tells data apart even in runs that recorded no digest
CODE = "code"  # the condition that tells the versions of a user's method apart
STOCK_NETWORK = "DomainBed's own"
# A row's label shows these even where they differ only between algorithms.
SHARED = ("backbone", "image_size", "steps", "rounds", "trained_on", "holdout_fraction", "data")
IMAGE_SIZE = 224  # DomainBed's
_CHECKPOINT_FREQS = {"DomainNet": 1000, "ColoredMNIST": 100, "RotatedMNIST": 100}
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
) -> tuple[dict[Run, Conditions], dict[Run, set[str]]]:
    """Return each run's conditions, and the keys of those that depart from the defaults.

    The conditions are its identity, and all its arguments and settings that were not drawn.
    """
    found, departures = {}, {}
    for run in runs:
        found[run], defaults = _own_conditions(run, domains[run.args["dataset"]])
        departures[run] = {k for k, value in found[run].items() if _departs(k, value, defaults)}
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
    recorded = {r: ChainMap(_sizes(r), r.hparams, r.args) for r in runs}
    for condition, key, shared in (
        ("backbone", OUTPUT_KEY, (FINGERPRINT_KEY, "image_size")),
        (CODE, identity.CODE_KEY, ("algorithm",)),
        ("data", identity.FILES_KEY, ("dataset",)),
        ("data", identity.IMAGES_KEY, ("dataset",)),
        ("data", CLASSES_KEY, ("dataset",)),
        ("data", identity.SIZES_KEY, ("dataset", "holdout_fraction")),
        ("data", _SIZE, ("dataset", "holdout_fraction")),
    ):
        groups: dict[Any, dict[Run, Any]] = defaultdict(dict)
        for run, values in recorded.items():
            groups[found[run].get(condition), *map(values.get, shared)][run] = values.get(key)
        for (label, *_), group in groups.items():
            for run, name in _versions(key, group).items() if label != _DRAWN else ():
                found[run][condition] = f"{label} ({name})" if label else name
    return found, departures


def _versions(key: str, values: Mapping[Run, Any]) -> dict[Run, str]:
    """Return a short name for each run's value, or nothing if all the recorded values agree."""
    names, distinct = dict.fromkeys(values, "not recorded"), dict[str, Any]()
    for run, value in values.items():
        if value is not None:
            digest = sha256(normalize("NFC", repr(value)).encode()).hexdigest()[:8]
            others = distinct.items() if key == OUTPUT_KEY else ()  # it is equal but for rounding
            alike = (name for name, seen in others if identity.is_same(key, seen, value))
            names[run] = next(alike, value if key == _SIZE else digest)
            distinct.setdefault(names[run], value)
    return names if len(distinct) > 1 else {}


def _sizes(run: Run) -> dict[str, Any]:
    if run.has_own_splits:  # their sizes depend on the seed and on the test domain
        return dict.fromkeys((_SIZE, identity.SIZES_KEY), "split by class and group")
    if run.args.get("uda_holdout_fraction") or not (size := run.smallest_training_split):
        return {_SIZE: None}
    return {_SIZE: f"{size} training images in the smallest domain"}


def unused_name(name: str, taken: Iterable[str]) -> str:
    """Return the name of a summary, in brackets if a domain or dataset already has that name."""
    folded = {other.casefold() for other in taken}
    while name in folded:
        name = f"({name})"
    return name


def differing(conditions: Iterable[Mapping[str, Any]]) -> set[str]:
    """Return the keys that have more than one value."""
    everything = list(conditions)

    def differs(key: str) -> bool:
        values = (value for own in everything if (value := own.get(key)) is not IGNORED)
        first = next(values, None)
        return any(value != first for value in values)

    return set(filter(differs, set().union(*everything)))


def format_settings(conditions: Mapping[str, Any]) -> str:
    return ", ".join(f"{k}={'unset' if v is None else v}" for k, v in sorted(conditions.items()))


def _own_conditions(run: Run, domains: Sequence[str]) -> tuple[Conditions, Conditions]:
    """Return the run's conditions, and the values that they have by default."""
    args, hparams, dataset = run.args, run.hparams, run.args["dataset"]
    text = args.get("hparams")
    given: Conditions = json.loads(text) if isinstance(text, str) and text else {}
    steps = STEPS_BY_DATASET.get(dataset, STEPS) if FINGERPRINT_KEY in hparams else STEPS
    every = ROUNDS_BETWEEN_CHECKPOINTS if run.is_federated else CHECKPOINT_FREQ
    usual = _ARGUMENTS | {"steps": steps, "checkpoint_freq": _CHECKPOINT_FREQS.get(dataset, every)}
    arguments = {key: args.get(key, default) for key, default in _ARGUMENTS.items()}
    if run.is_federated:
        arguments["rounds"], usual["rounds"] = args["rounds"], ROUNDS
    elif not arguments["steps"]:  # the dataset chose the length
        last = run.records[-1]
        length = planned_length(last) or (None if run.stopped_by else last["step"] + 1)
        arguments["steps"] = None if length == steps else length
    arguments["backbone"] = hparams.get("backbone", STOCK_NETWORK)
    arguments["image_size"] = hparams.get("image_size")
    if identity.FILES_KEY in args or ALGORITHM_KEY in hparams:
        conditions, defaults = _of_method(run, given, arguments)
    else:
        conditions, defaults = _of_stock_algorithm(run, given, arguments)
    tests = args["test_envs"]
    sources = "+".join(name for i, name in enumerate(domains) if i not in tests)
    conditions["trained_on"] = sources if run.scores_several else None
    if run.is_federated or not tests:
        summary = {0: "all", 1: "the others"}.get(len(tests))
        conditions["trained_on"] = unused_name(summary, domains) if summary else sources
        usual["trained_on"] = conditions["trained_on"] if summary else None
    conditions |= dict.fromkeys(given.get(SEARCH_KEY, ()), _DRAWN)
    return conditions, usual | defaults | {"image_size": IMAGE_SIZE}


def _departs(key: str, value: Any, defaults: Conditions) -> bool:
    if value is IGNORED or (value is None and key in (*SHARED, *_ARGUMENTS)):
        return False
    if key == "backbone":
        return short_name(str(value)) not in (STOCK_NETWORK, defaults.get(key))
    return value != defaults.get(key)


def _of_stock_algorithm(
    run: Run, given: Conditions, arguments: Conditions
) -> tuple[Conditions, Conditions]:
    if not (given or "backbone" in run.hparams):
        return arguments, {}
    about = run.args["algorithm"], run.args["dataset"], json.dumps(given)
    defaults, unused = stock.defaults_and_unused(*about)
    defaults = defaults | run.hparams.get(identity.DEFAULTS_KEY, {})
    return given | arguments | dict.fromkeys(unused & given.keys(), IGNORED), defaults


def _of_method(run: Run, given: Conditions, arguments: Conditions) -> tuple[Conditions, Conditions]:
    """Return the conditions and defaults of a `Method`'s run. The method need not be installed."""
    hparams, method = run.hparams, all_methods().get(run.args["algorithm"])
    kind: Any = method or Method
    defaults = dict(_defaults_of(kind, run.is_federated))
    defaults |= (own := hparams.get(identity.DEFAULTS_KEY, {}))
    began_with = defaults | kind.earlier_defaults(hparams)
    settings = {key: hparams.get(key, default) for key, default in began_with.items()}
    if identity.FILES_KEY in run.args:  # `fit` draws nothing, and inherits nothing from DomainBed
        settings |= {k: v for k, v in hparams.items() if k not in identity.NOT_SETTINGS}
    else:
        for key in {*kind.search, *hparams.get(SEARCH_KEY, ())}:
            settings.pop(key, None)
    conditions = given | settings | arguments
    if identity.FILES_KEY in run.args:  # it finds the range in its own training images
        conditions["value_range"] = IGNORED
    if method is None and own:  # the built-in methods' settings that it lacks
        conditions |= dict.fromkeys(
            conditions.keys() & setting_owners().keys() - own.keys(), IGNORED
        )
    if method is not None:
        facts = hparams | {STOCK_TRAIN_KEY: run.by_stock_train}
        unused = ignored(method, facts | arguments, federated=run.is_federated)
        unused |= given.keys() - defaults.keys() - identity.NOT_SETTINGS  # DomainBed's own keys
        if not run.is_federated:
            conditions |= method.conditions(facts)
            defaults |= _facts_by_default(method)
        conditions |= dict.fromkeys(unused, IGNORED)
        if not run.args.get("steps") and conditions["steps"] == method.default_steps:
            conditions["steps"] = None
    is_large = short_name(str(arguments["backbone"])) == "clip-l14"
    defaults["batch_size"] = defaults["batch_size"] or (
        LARGE_BATCH_SIZE if is_large else BATCH_SIZE
    )
    return conditions | {"total_steps": IGNORED, "n_source_domains": IGNORED}, defaults


@cache
def _defaults_of(method: type, federated: bool) -> Conditions:
    return configure(method, {}, federated=federated).recorded()


def _facts_by_default(method: Any) -> Conditions:
    with suppress(LookupError):  # a user's method may read more of a record than its settings
        return method.conditions(_defaults_of(method, False) | {"total_steps": STEPS})
    return {}
