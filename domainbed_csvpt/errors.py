"""The two kinds of failure that users are told about in one line."""

from collections.abc import Iterator
from contextlib import contextmanager
from importlib import import_module
from types import ModuleType


class InputError(ValueError):
    """A mistake that the user can fix. Commands exit with status 2."""


class RunError(RuntimeError):
    """A run that began and failed. Commands exit with status 1."""


class Diverged(RunError):
    """A value is not finite. Unlike an accident, this is a result of the run's settings."""


NOT_FINITE = "is not finite"  # in the text of `Diverged`, by which a report recognises it
ERROR_START = "domainbed-csvpt: error: "  # of the line that ends a DomainBed script
OUT_OF_MEMORY = (
    "out of memory: lower batch_size, image_size or n_prompts, or take a smaller backbone"
)


def is_out_of_memory(error: BaseException) -> bool:
    """Return whether the error means that memory ran out, on any kind of device."""
    signs = (
        "out of memory",
        "can't allocate memory",
        "not enough memory",
        "alloc_failed",
        "bad_alloc",
    )
    is_from_torch = isinstance(error, RuntimeError) and not isinstance(error, RunError)
    return isinstance(error, MemoryError) or (
        is_from_torch and any(s in str(error).lower() for s in signs)
    )


@contextmanager
def naming_memory() -> Iterator[None]:
    """Turn an out-of-memory error into a `RunError` with advice."""
    try:
        yield
    except (MemoryError, RuntimeError) as error:
        if is_out_of_memory(error):
            raise RunError(OUT_OF_MEMORY) from None
        raise


def describe(error: BaseException) -> str:
    """Return the error's cause, on one line."""
    if is_out_of_memory(error):
        return OUT_OF_MEMORY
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
