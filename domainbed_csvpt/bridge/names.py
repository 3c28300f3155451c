"""Which algorithm names in DomainBed are ours."""

from importlib import import_module

from ..methods import METHODS


def is_ours(name: str) -> bool:
    """False too for a name of ours that the user's fork has defined for itself."""
    if name not in METHODS:
        return False
    algorithms = import_module("domainbed.algorithms")
    return getattr(getattr(algorithms, name, None), "csvpt_name", None) == name
