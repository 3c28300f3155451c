"""The two kinds of failure that users are told about in one line."""

from importlib import import_module
from types import ModuleType


class InputError(ValueError):
    """A mistake that the user can mend. Commands exit with status 2."""


class RunError(RuntimeError):
    """A run that began and failed. Commands exit with status 1."""


def describe(error: BaseException) -> str:
    """The cause, on one line."""
    text = " ".join(str(error).split())
    return text if isinstance(error, InputError | RunError) else f"{type(error).__name__}: {text}"


def import_extra(module: str, extra: str) -> ModuleType:
    try:
        return import_module(module)
    except ModuleNotFoundError as error:
        raise InputError(
            f'{error.name} is not installed: run pip install ".[{extra}]" '
            "in the domainbed-csvpt checkout"
        ) from error
