"""Sets an attribute for the length of a `with` block, where no argument can do it."""

from collections.abc import Iterator
from contextlib import contextmanager


@contextmanager
def overridden(owner: object, name: str, value: object) -> Iterator[None]:
    before = getattr(owner, name)
    setattr(owner, name, value)
    try:
        yield
    finally:
        setattr(owner, name, before)
