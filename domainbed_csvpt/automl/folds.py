"""Splits the training images so that what is scored is new to what is trained."""

from typing import NamedTuple

import numpy as np

from ..data.splits import Indices
from ..errors import InputError

MOST_FOLDS = 5


class Fold(NamedTuple):
    trained: Indices
    scored: Indices


def folds_of(labels: Indices, owners: Indices, clusters: Indices, seed: int) -> list[Fold]:
    """A fold leaves whole domains out or, where there is only one, whole clusters.

    A cluster in several folds' domains is scored in one of them, and then is not trained on.
    """
    random = np.random.default_rng(seed)
    places = _stratified(labels, owners if len(set(owners.tolist())) > 1 else clusters, random)
    homes, order = np.zeros(clusters.max() + 1, np.int64), random.permutation(len(labels))
    numbers, firsts = np.unique(clusters[order], return_index=True)
    homes[numbers] = places[order[firsts]]
    folds = [
        Fold(
            np.flatnonzero((places != fold) & (homes[clusters] != fold)),
            np.flatnonzero((places == fold) & (homes[clusters] == fold)),
        )
        for fold in range(places.max() + 1)
    ]
    if len(folds := [fold for fold in folds if all(map(len, fold))]) < 2:
        raise InputError(
            f"the {len(labels)} training images are so few, or so tied by groups and copies, that "
            "none can be scored apart from the rest: add other images, or use finer groups"
        )
    return folds


def _stratified(labels: Indices, units: Indices, random: np.random.Generator) -> Indices:
    """Each image's fold. Units go, the weightiest first, where their classes are scarcest."""
    order = units.argsort(kind="stable")
    members = np.split(order, np.flatnonzero(np.diff(units[order])) + 1)
    members = [members[i] for i in random.permutation(len(members))]
    shares = 1 / np.bincount(labels)[labels]
    members.sort(key=lambda own: -shares[own].sum())
    held = np.zeros((min(MOST_FOLDS, len(members)), labels.max() + 1))
    sizes, places = np.zeros(len(held)), np.zeros(len(labels), np.int64)
    for own in members:
        crowding = (held[:, labels[own]] @ shares[own]).round(12)
        places[own] = fold = np.lexsort((sizes, crowding))[0]
        np.add.at(held[fold], labels[own], shares[own])
        sizes[fold] += len(own)
    return places
