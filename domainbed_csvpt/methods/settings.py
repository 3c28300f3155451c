"""Turns the values that a user gave into the validated settings of one method."""

from collections.abc import Mapping
from functools import cache
from typing import Any

from ..config import Settings, from_text, parse_as, unknown
from ..errors import InputError
from .base import Method
from .registry import all_methods, methods
from .rounds import ClientSettings


def setting_owners(*, federated: bool = False) -> dict[str, type[Settings]]:
    """Return, for each setting that such a run accepts, the first class that declares it."""
    pool = all_methods() if federated else methods()
    models = [_model(method.Settings, federated) for method in pool.values()]
    return {key: model for model in reversed(models) for key in model.model_fields}


def configure(method: type[Method], values: Mapping[str, Any], *, federated: bool = False) -> Any:
    """Return the method's validated settings.

    Other methods' settings are checked and recorded too, so that one set of values serves a sweep.
    """
    model, owners = _model(method.Settings, federated), setting_owners(federated=federated)
    unused = {
        key: owner.model_fields[key].get_default()
        for key, owner in owners.items()
        if owner.__module__.startswith("domainbed_csvpt.")
    }
    for key in sorted(values.keys() - model.model_fields.keys()):
        if key not in owners:
            raise InputError(unknown("setting", key, owners))
        beside = {k: v for k, v in values.items() if owners.get(k) is owners[key]}
        other = parse_as(owners[key], beside)
        if key not in owners[key].parts:
            unused[key] = other.recorded()[key]
    given = {key: values[key] for key in values if key in model.model_fields}
    settings = parse_as(model, {**method.defaults, **given})
    settings._unused = unused | dict(method.fixed)
    return settings.changed(**{k: v for k, v in method.fixed.items() if k in model.model_fields})


def safe_augmentation(method: type[Method], given: Mapping[str, Any]) -> dict[str, Any]:
    """Return the defaults for a user's own images, where any augmentation may change a label.

    A flip turns left into right, colour may be the class, and a crop may cut off a defect.
    """
    asked = {**method.defaults, **given}
    if "augmentations" in asked or "data_augmentation" in method.fixed:
        return {}
    if asked.get("data_augmentation", asked.get("views")):
        return {"augmentations": ["crop"]}
    return {"augmentations": [], "data_augmentation": False}


def earlier_defaults(algorithm: str, recorded: Mapping[str, Any]) -> dict[str, Any]:
    """Return the old values of the defaults that changed after a run with these hparams began."""
    return all_methods().get(algorithm, Method).earlier_defaults(recorded)


def ignored(
    method: type[Method], values: Mapping[str, Any], *, federated: bool = False
) -> set[str]:
    """Return the names of the settings in `values` that have no effect on such a run."""
    fields = _model(method.Settings, federated).model_fields
    defaults = {key: field.get_default(call_default_factory=True) for key, field in fields.items()}
    complete = defaults | dict(method.defaults) | dict(values)
    own = method.ignores(complete) | method.fixed.keys()
    if federated:
        own |= {"score_step_0", *(["data_augmentation"] if method.takes_features() else ())}
    if "data_augmentation" in own or not complete["data_augmentation"]:
        own.add("augmentations")
    others = setting_owners(federated=True).keys() - fields.keys()
    return values.keys() & (own | others)


def refuse_ignored(
    method: type[Method], given: Mapping[str, Any], *, federated: bool = False
) -> None:
    """Raise if a setting was given for this method alone, and has no effect on it."""
    if keys := without_effect(method, given, federated=federated):
        raise InputError(no_effect(min(keys), method.__name__))


def without_effect(
    method: type[Method], given: Mapping[str, Any], *, federated: bool = False
) -> set[str]:
    """Return the ignored settings that ask for something that the run would not do."""
    fields = _model(method.Settings, federated).model_fields
    usual = configure(method, {}, federated=federated).recorded()
    if federated and method.takes_features():
        usual["data_augmentation"] = False
    # Every run has batches or clients that must fit its data, and `compile` promises only speed.
    always = {"batch_size", "compile", *(("n_clients", "clients_per_round") if federated else ())}
    keys = ignored(method, given, federated=federated) - always
    is_so = {key for key in keys & {*fields, *method.fixed} if given[key] == usual.get(key)}
    return keys - is_so


def no_effect(key: str, algorithm: str) -> str:
    return f"setting {key} has no effect on {algorithm}, given its other settings: leave it out"


def typed(texts: Mapping[str, str], method: type[Method] = Method) -> dict[str, Any]:
    """Parse values from a command line. An invalid one stays text, and `configure` refuses it."""
    owners = setting_owners(federated=True)
    owners |= dict.fromkeys(method.Settings.model_fields, method.Settings)
    return {k: from_text(owners[k], k, text) if k in owners else text for k, text in texts.items()}


@cache
def _model(own: Any, federated: bool) -> type[Settings]:
    bases = (ClientSettings,) if own is Settings else (own, ClientSettings)
    return type("Settings", bases, {"__module__": own.__module__}) if federated else own
