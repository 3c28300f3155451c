"""Small helpers for the code that runs inside DomainBed."""

import inspect
import re
import sys
import traceback
from collections.abc import Iterator
from contextlib import contextmanager, suppress
from functools import cache, partial
from importlib import import_module
from typing import Any, NoReturn

from ..errors import ERROR_START, InputError, RunError, describe
from ..methods.registry import all_methods, find_method, methods

# A script is known by its arguments. Its module's name depends on how it was started.
_ARGUMENTS = {
    "train": {"algorithm", "test_envs", "steps", "checkpoint_freq", "uda_holdout_fraction"},
    "sweep": {"algorithms", "output_dir"},
}


def is_ours(name: str) -> bool:
    """Return whether `name` is one of our methods, and the user's fork has not redefined it."""
    if name not in methods():
        return False
    algorithms = import_module("domainbed.algorithms")
    return getattr(getattr(algorithms, name, None), "csvpt_name", None) == name


def refuse_federated(name: str) -> None:
    """Raise if `name` is a method that only `federate` runs, and no algorithm of a fork."""
    if name in all_methods() and not hasattr(import_module("domainbed.algorithms"), name):
        find_method(name)


def running_script(script: str) -> dict[str, Any]:
    """Return the global variables of DomainBed's `script`. They are empty if it is not running."""
    callers = (frame.f_globals for frame, _ in traceback.walk_stack(inspect.currentframe()))
    for variables in (vars(sys.modules["__main__"]), *callers):  # a profiler is `__main__` itself
        if getattr(variables.get("args"), "__dict__", {}).keys() >= _ARGUMENTS[script]:
            return variables
    return {}


def script_arguments(script: str) -> Any:
    """Return the parsed arguments of DomainBed's `script`, or None if it is not what is running."""
    return running_script(script).get("args")


def mentions(key: str, *places: Any) -> bool:
    """Return whether these classes or modules may read the hparam `key`."""
    with suppress(OSError, TypeError):
        return any(re.search(f"[\"']{re.escape(key)}[\"']", _source(p)) for p in places)
    return True  # one has no source to read


@cache
def _source(place: Any) -> str:
    return inspect.getsource(place)


def own_classes(algorithm_class: type) -> list[type]:
    """Return the class and its bases, without those of torch and Python."""
    return [kind for kind in algorithm_class.__mro__ if hasattr(kind, "predict")]


@contextmanager
def exiting_on_mistakes() -> Iterator[None]:
    """Print an `InputError` as one line and exit. The import hook would only warn of it."""
    try:
        yield
    except InputError as error:
        exit_with(error)


def exit_with(error: InputError | RunError) -> NoReturn:
    print(ERROR_START + describe(error), file=sys.stderr)
    sys.exit(2 if isinstance(error, InputError) else 1)


def shorten_tracebacks() -> None:
    """Make our errors end a DomainBed script with one line. Any other keeps its traceback."""
    if getattr(sys.excepthook, "func", None) is not _print_error:
        sys.excepthook = partial(_print_error, sys.excepthook)


def _print_error(earlier_hook: Any, kind: Any, error: BaseException, trace: Any) -> None:
    if isinstance(error, InputError | RunError):
        exit_with(error)
    earlier_hook(kind, error, trace)


def warn_taken(what: str) -> None:
    print(
        f"domainbed-csvpt: warning: this DomainBed has {what} itself, and keeps it", file=sys.stderr
    )
