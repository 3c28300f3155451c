"""Small helpers for the code that runs inside DomainBed."""

import sys
from collections.abc import Iterator
from contextlib import contextmanager
from importlib import import_module
from typing import Any

from ..errors import InputError
from ..methods.registry import methods


def is_ours(name: str) -> bool:
    """Return whether `name` is one of our methods, and the user's fork has not redefined it."""
    if name not in methods():
        return False
    algorithms = import_module("domainbed.algorithms")
    return getattr(getattr(algorithms, name, None), "csvpt_name", None) == name


def script_arguments(script: str) -> Any:
    """Return the parsed arguments of DomainBed's `script`, or None if it is not what is running."""
    main = sys.modules["__main__"]
    is_running = getattr(main.__spec__, "name", None) == f"domainbed.scripts.{script}"
    return getattr(main, "args", None) if is_running else None


@contextmanager
def exiting_on_mistakes() -> Iterator[None]:
    """Print an `InputError` as one line and exit. The import hook would only warn of it."""
    try:
        yield
    except InputError as error:
        print(f"domainbed-csvpt: {error}", file=sys.stderr)
        sys.exit(2)


def warn_taken(what: str) -> None:
    print(
        f"domainbed-csvpt: warning: this DomainBed has {what} itself, and keeps it", file=sys.stderr
    )
