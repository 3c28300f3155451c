"""Which names in DomainBed are ours."""

import sys
from importlib import import_module

from ..methods.registry import methods


def is_ours(name: str) -> bool:
    """False too for a name of ours that the user's fork has defined for itself."""
    if name not in methods():
        return False
    algorithms = import_module("domainbed.algorithms")
    return getattr(getattr(algorithms, name, None), "csvpt_name", None) == name


def warn_taken(what: str) -> None:
    print(
        f"domainbed-csvpt: warning: this DomainBed has {what} itself, and keeps it", file=sys.stderr
    )
