"""The methods by name, and the settings of a run of one."""

from collections.abc import Mapping
from functools import cache
from importlib import import_module
from types import ModuleType
from typing import Any

from ..config import Settings, from_text, parse_as, unknown
from ..errors import InputError
from .base import Method
from .rounds import ClientSettings

_BUILT_IN = (
    *("prompt_tuning", "linear_probe", "logistic_probe", "miro", "zero_shot", "csvpt_plus"),
    *("diprompt", "promptfl", "fedclip"),
)


def methods_in(module: ModuleType) -> dict[str, type[Method]]:
    """Each subclass of Method that it defines, unless the name begins with an underscore."""
    return {
        name: member
        for name, member in vars(module).items()
        if isinstance(member, type) and issubclass(member, Method)
        if member.__module__ == module.__name__ and not name.startswith("_")
    }


@cache
def built_in() -> dict[str, type[Method]]:
    modules = [import_module(f".{name}", __package__) for name in _BUILT_IN]
    return {name: method for module in modules for name, method in methods_in(module).items()}


def all_methods() -> dict[str, type[Method]]:
    return built_in()


def methods(*, federated: bool = False) -> dict[str, type[Method]]:
    """Those that train in that way."""
    found = all_methods().items()
    return {name: m for name, m in found if (m.federated if federated else m.centralised)}


def find_method(name: str, *, federated: bool = False) -> type[Method]:
    if name in (known := methods(federated=federated)):
        return known[name]
    if name in all_methods() and not federated:
        raise InputError(
            f'{name} is a federated algorithm: it needs csvpt federate, or kind = "federated"'
        )
    raise InputError(unknown("federated algorithm" if federated else "algorithm", name, known))


def setting_owners(*, federated: bool = False) -> dict[str, type[Settings]]:
    """For each key that such a run accepts, the first model that has it."""
    pool = all_methods() if federated else methods()
    models = [_model(method.Settings, federated) for method in pool.values()]
    return {key: model for model in reversed(models) for key in model.model_fields}


def configure(
    method: type[Method],
    values: Mapping[str, Any],
    *,
    federated: bool = False,
) -> Any:
    """The method's settings. Other methods' are checked too, so that one set serves a sweep."""
    model, owners = _model(method.Settings, federated), setting_owners(federated=federated)
    unused = {
        key: owner.model_fields[key].get_default(call_default_factory=True)
        for key, owner in owners.items()
        if owner.__module__.startswith(f"{__package__.partition('.')[0]}.")
    }
    for key in sorted(values.keys() - model.model_fields.keys()):
        if key not in owners:
            raise InputError(unknown("setting", key, owners))
        other = parse_as(owners[key], {key: values[key]})
        if key not in owners[key].parts:
            unused[key] = other.recorded()[key]
    given = {key: values[key] for key in values if key in model.model_fields}
    parse_as(model, {**method.defaults, **given})  # also those that it then fixes
    fixed = {key: value for key, value in method.fixed.items() if key in model.model_fields}
    settings = parse_as(model, {**method.defaults, **given, **fixed})
    settings._unused = unused | dict(method.fixed)
    return settings


def typed(texts: Mapping[str, str], method: type[Method] = Method) -> dict[str, Any]:
    """The values that a command line spells. What is none stays text, for `configure` to refuse."""
    owners = setting_owners(federated=True) | dict.fromkeys(
        method.Settings.model_fields, method.Settings
    )
    return {k: from_text(owners[k], k, text) if k in owners else text for k, text in texts.items()}


@cache
def _model(own: Any, federated: bool) -> type[Settings]:
    bases = (ClientSettings,) if own is Settings else (own, ClientSettings)
    return type("Settings", bases, {"__module__": own.__module__}) if federated else own
