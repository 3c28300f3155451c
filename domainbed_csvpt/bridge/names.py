"""Which names in DomainBed are ours."""

import sys
from collections.abc import Iterator
from contextlib import contextmanager
from importlib import import_module

from ..errors import InputError
from ..methods.registry import methods


def is_ours(name: str) -> bool:
    """False too for a name of ours that the user's fork has defined for itself."""
    if name not in methods():
        return False
    algorithms = import_module("domainbed.algorithms")
    return getattr(getattr(algorithms, name, None), "csvpt_name", None) == name


@contextmanager
def exiting_on_mistakes() -> Iterator[None]:
    """While registering, an exception would only be reported, and the run would go on."""
    try:
        yield
    except InputError as error:
        print(f"domainbed-csvpt: {error}", file=sys.stderr)
        sys.exit(2)


def warn_taken(what: str) -> None:
    print(
        f"domainbed-csvpt: warning: this DomainBed has {what} itself, and keeps it", file=sys.stderr
    )
