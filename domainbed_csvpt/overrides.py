"""For libraries that offer no argument for what we must change."""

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
