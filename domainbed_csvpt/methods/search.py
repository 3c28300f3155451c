"""Checks search spaces, and draws random values from them."""

import math
from typing import Any

from numpy.random import RandomState

from ..data.splits import seed_hash
from ..errors import InputError

_FORMS = "a list, { uniform = [LOW, HIGH] } or { log_uniform = [LOW, HIGH] }"


def extremes(space: Any, name: str) -> list[Any]:
    """Return a search space's choices or its two bounds. Raise if it is not a valid space."""
    if isinstance(space, list | tuple) and space:
        return list(space)
    form, bounds = next(iter(space.items())) if isinstance(space, dict) and space else ("", None)
    form = form.replace("-", "_")
    if form not in ("uniform", "log_uniform") or len(space) > 1:
        raise InputError(f"the search for {name} is {space!r}, but should be {_FORMS}")
    least = 0 if form == "log_uniform" else -math.inf
    if not (
        isinstance(bounds, list | tuple)
        and [type(bound) in (int, float) for bound in bounds] == [True, True]
        and least < bounds[0] < bounds[1] < math.inf
    ):
        above = ", both above 0, and not their exponents" if least == 0 else ""
        raise InputError(
            f"the search for {name} has the bounds {bounds!r}: give the lowest value and then "
            f"the highest{above}"
        )
    return list(bounds)


def draw(space: Any, name: str, seed: int, *, whole: bool) -> Any:
    """Return a random value. Each name has its own seed, so no name changes another's draw."""
    random = RandomState(seed_hash(seed, name))
    if not isinstance(space, dict):
        return space[random.choice(len(space))]
    [(form, (low, high))] = space.items()
    if whole and (low := math.ceil(low)) > (high := math.floor(high)):
        raise InputError(f"{name} takes whole numbers, but its search range holds none")
    if form == "uniform":
        return int(random.randint(low, high + 1)) if whole else float(random.uniform(low, high))
    value = float(10 ** random.uniform(math.log10(low), math.log10(high)))
    return round(value) if whole else value
