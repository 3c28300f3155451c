"""The weight that a running average gives to its newest member."""

import math
from functools import cache
from itertools import accumulate

_BETA = 0.5  # CLIPood's
_LONGEST_MEMORY = 1000  # steps, of the exponential average


def run_share(step: int, last: int, delay: int) -> float:
    """CLIPood's average, begun after `delay` steps or half of the run, whichever comes first."""
    first = min(delay, last // 2)
    return beta_share(max(step - first, 0), last - first, _BETA)


def beta_share(step: int, last: int, beta: float) -> float:
    """Member `step` of 0 to `last` counts as the Beta(β, β) density at (step + ½) / (last + 1)."""
    return _beta_shares(last, beta)[step]


def exponential_share(step: int) -> float:
    """The memory grows with the run, so that a short one is not held at its start."""
    return max(9 / (9 + step), 1 / _LONGEST_MEMORY)


@cache
def _beta_shares(last: int, beta: float) -> list[float]:
    places = ((step + 0.5) / (last + 1) for step in range(last + 1))
    weights = [math.pow(4 * x * (1 - x), beta - 1) for x in places]
    return [
        w / total if total else 1.0 for w, total in zip(weights, accumulate(weights), strict=True)
    ]
