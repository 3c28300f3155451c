"""What a sweep draws at random, and how."""

import math
from typing import Any

from numpy.random import RandomState

from ..data.splits import seed_hash


def draw(space: Any, name: str, seed: int) -> Any:
    """Each name has a seed of its own, as in DomainBed."""
    low, high = map(math.log10, space["log_uniform"])
    return float(10 ** RandomState(seed_hash(seed, name)).uniform(low, high))
