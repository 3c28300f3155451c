"""Finds methods by name: the built-in ones, and those that users add."""

import inspect
from collections.abc import Callable
from importlib import import_module
from typing import Any

from ..config import RECORD_KEYS, Settings, parse_as, unknown
from ..errors import InputError
from .base import BUILT_IN, Method
from .plugins import HOW_TO_ADD, imported, listed_files
from .search import extremes

_BUILT_IN_MODULES = (
    *("csvpt", "linear_probe", "logistic_probe", "text_lda", "miro", "zero_shot"),
    *("csvpt_plus", "csvpt_fast", "diprompt", "promptfl", "fedclip", "coop"),
)
# `fit` and sweep files take these beside the settings.
_RESERVED = {*RECORD_KEYS, "algorithm", "checkpoint_freq", "data", "out", "seed", "steps"}

_registries: dict[tuple[str, ...], dict[str, type]] = {}  # by the files that were listed
origins: dict[type, str] = {}  # of users' classes
on_registered: list[Callable[[], None]] = []


def classes_in(place: Any) -> dict[str, type]:
    """Return the algorithms that a module defines, unless their names begin with an underscore."""
    members = [place]
    if inspect.ismodule(place):
        members = [m for m in vars(place).values() if getattr(m, "__module__", 0) == place.__name__]
    return {m.__name__: m for m in members if _is_algorithm(m) and not m.__name__.startswith("_")}


def built_in() -> dict[str, Any]:
    return BUILT_IN


def registered() -> dict[str, type]:
    """Return all subclasses of `Method`, and users' plain DomainBed algorithms, by name."""
    files = listed_files()
    if files in _registries:
        return _registries[files]
    # A file that imports DomainBed comes back here, and finds what there is so far.
    found = _registries[files] = dict(built_in())
    try:
        for origin, place in imported(files):
            if getattr(getattr(place, "__spec__", None), "_initializing", False):
                return _registries.pop(files)  # its own import brought us here: look again later
            _add(found, origin, classes_in(place))
        for listener in on_registered:
            listener()
    except BaseException:
        _registries.pop(files, None)
        raise
    return found


def all_methods() -> dict[str, type[Method]]:
    return {name: kind for name, kind in registered().items() if issubclass(kind, Method)}


def methods(*, federated: bool = False) -> dict[str, type[Method]]:
    """Return the federated methods, or else those that train on one machine."""
    found = all_methods().items()
    return {name: m for name, m in found if (m.federated if federated else m.centralised)}


def find_method(name: str, *, federated: bool = False) -> type[Method]:
    if name in (known := methods(federated=federated)):
        return known[name]
    if federated:
        raise InputError(unknown("federated algorithm", name, known))
    if name in all_methods():
        raise InputError(
            f'{name} is a federated algorithm: it needs csvpt federate, or kind = "federated"'
        )
    if name in registered():
        raise InputError(f"{name} is a plain DomainBed algorithm: run it with train, or in a sweep")
    raise InputError(f"{unknown('algorithm', name, known)} ({HOW_TO_ADD})")


def _is_algorithm(member: object) -> bool:
    if not isinstance(member, type):
        return False
    bases = {(base.__module__, base.__name__) for base in member.__mro__}
    return issubclass(member, Method) or ("domainbed.algorithms", "Algorithm") in bases


def _add(found: dict[str, type], origin: str, classes: dict[str, type]) -> None:
    if not classes:
        raise InputError(f"{origin} defines no subclass of Method, or of DomainBed's Algorithm")
    for name, kind in classes.items():
        if found.get(name, kind) is not kind:
            other = origins.get(found[name], "domainbed-csvpt")
            raise InputError(f"{origin}: {other} has an algorithm {name} too: rename the class")
        try:
            _check(kind)
        except InputError as error:
            raise InputError(f"{origin}: {name}: {error}") from error
        found[name], origins[kind] = kind, origin


def _check(kind: Any) -> None:
    for table in ("defaults", "search"):
        if not isinstance(getattr(kind, table, {}), dict):
            raise InputError(f"{table} should be a dict")
    spaces = getattr(kind, "search", {}).items()
    trials = [{key: value} for key, space in spaces for value in extremes(space, key)]
    if not issubclass(kind, Method):
        return
    try:
        inspect.signature(kind.__init__).bind("self", "backbone", "classes", "settings")
    except TypeError:
        raise InputError(
            "a Method's __init__ takes (self, backbone, classes, settings). For DomainBed's "
            "(input_shape, num_classes, num_domains, hparams), subclass its Algorithm"
        ) from None
    if not (isinstance(kind.Settings, type) and issubclass(kind.Settings, Settings)):
        raise InputError("Settings should be a subclass of Method.Settings")
    if taken := sorted(kind.Settings.model_fields.keys() & _RESERVED):
        raise InputError(f"{taken[0]} can't name a setting")
    if kind.needs not in (kinds := ("features", "text", "pixels", "vit")):
        raise InputError(unknown("needs", kind.needs, kinds))
    for trial in ({}, *trials):
        parse_as(kind.Settings, {**kind.defaults, **trial})


for _module in _BUILT_IN_MODULES:
    BUILT_IN.update(classes_in(import_module(f".{_module}", __package__)))
