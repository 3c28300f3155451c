"""Splits each domain into `in` and `out`: exactly as DomainBed does, or by class and group."""

import hashlib
from collections.abc import Mapping, Sequence
from dataclasses import dataclass

import numpy as np
from numpy.typing import NDArray

from ..errors import InputError

Indices = NDArray[np.int64]


@dataclass(frozen=True)
class Split:
    inner: Indices  # `in`: trained on, or scored in a test domain
    outer: Indices  # `out`: held out for model selection
    unlabeled: Indices  # `uda`: a test domain's share for domain adaptation


def seed_hash(*parts: object) -> int:
    digest = hashlib.md5(repr(parts).encode(), usedforsecurity=False).digest()
    return int.from_bytes(digest) % 2**31


def split_domain(
    size: int, domain: int, trial_seed: int, holdout: float, is_test: bool, uda_holdout: float = 0
) -> Split:
    def cut(indices: Indices, fraction: float) -> list[Indices]:
        shuffled = np.random.RandomState(seed_hash(trial_seed, domain)).permutation(indices)
        return np.split(shuffled, [int(len(indices) * fraction)])

    outer, inner = cut(np.arange(size), holdout)
    unlabeled, inner = cut(inner, uda_holdout) if is_test else (inner[:0], inner)
    return Split(inner, outer, unlabeled)


def fifths(labels: Indices, domains: Indices, groups: Indices | None, seed: int = 0) -> Indices:
    """Deal whole groups out to five folds, evenly over each domain and class."""
    groups = np.arange(len(labels)) if groups is None else groups
    _, firsts, members = np.unique(groups, return_index=True, return_inverse=True)
    luck = np.random.default_rng(seed).random(len(firsts))
    return np.lexsort((luck, labels[firsts], domains[firsts])).argsort()[members] % 5


def held_out(labels: Indices, domains: Indices, groups: Indices, seed: int) -> NDArray[np.bool_]:
    """Return a fold to validate on. Every class and domain keeps images to train on.

    It is empty where so few images would choose a checkpoint by luck.
    """
    held = fifths(labels, domains, groups, seed) == 4
    for kinds in (labels, domains):
        for kind in np.setdiff1d(kinds, kinds[~held]):
            held &= groups != groups[kinds == kind][0]
    return held & (held.sum() >= 5 and len(np.unique(labels[held])) > 1)


def check_test_domains(test_envs: Sequence[int], n_domains: int) -> None:
    if wrong := [i for i in test_envs if not 0 <= i < n_domains]:
        raise InputError(f"test_envs has {wrong}, but the domains are 0 to {n_domains - 1}")
    if len(set(test_envs)) == n_domains:
        raise InputError("every domain is a test domain, so none is left to train on")


def check_splits(
    sizes: Mapping[str, int], holdout: float, test_envs: Sequence[int], batch_size: int
) -> None:
    if not 0 < holdout < 1:
        raise InputError(f"holdout_fraction is {holdout}, but should lie between 0 and 1")
    for i, (name, size) in enumerate(sizes.items()):
        held = int(size * holdout)
        if held == 0:
            raise InputError(
                f"domain {name} has {size} images, too few to hold out {holdout:.0%} of them"
            )
        if i not in test_envs:
            check_batch_size(name, size - held, batch_size)


def check_batch_size(name: str, count: int, batch_size: int, kind: str = "training") -> None:
    if count < batch_size:
        raise InputError(
            f"batch_size {batch_size} is more than the {count} {kind} images of domain {name}: "
            f"set batch_size to {count} or less"
        )
