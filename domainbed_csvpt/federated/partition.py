"""Divides the source domains' training images among simulated clients."""

from collections.abc import Callable, Mapping

import numpy as np

from ..data.splits import Indices
from ..errors import InputError
from ..methods.rounds import ClientSettings


def partition(
    pools: Mapping[int, Indices],
    labels: Callable[[int], Indices],
    settings: ClientSettings,
    seed: int,
) -> list[Indices]:
    """Return each client's rows of (domain, image). `pools` has each domain's images, shuffled."""
    check_clients(list(map(len, pools.values())), settings)
    rows = {d: np.stack([np.full_like(pool, d), pool], axis=1) for d, pool in pools.items()}
    if settings.client_split == "mixed":
        pooled = np.random.default_rng(seed).permutation(np.concatenate(list(rows.values())))
        return np.array_split(pooled, settings.n_clients)
    counts = dict.fromkeys(pools, 1)
    for _ in range(settings.n_clients - len(pools)):  # to the domain whose clients are largest
        counts[max(pools, key=lambda d: len(pools[d]) / counts[d])] += 1
    clients = []
    for domain, count in counts.items():
        if settings.client_split == "equal-classes":
            by_class = rows[domain][labels(domain)[pools[domain]].argsort(kind="stable")]
            clients += [by_class[i::count] for i in range(count)]
        else:
            clients += np.array_split(rows[domain], count)
    return clients


def check_clients(sizes: list[int], settings: ClientSettings) -> None:
    """Raise if source domains with `sizes` training images can't make `n_clients` clients."""
    least = 1 if settings.client_split == "mixed" else len(sizes)
    if not least <= settings.n_clients <= sum(sizes):
        raise InputError(
            f"setting n_clients is {settings.n_clients}, but {len(sizes)} source domains with "
            f"{sum(sizes)} training images make from {least} to {sum(sizes)} clients"
        )
