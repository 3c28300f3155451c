"""All the domains' images, counted through, and how a trial draws from them."""

from collections.abc import Iterator, Sequence
from dataclasses import dataclass

import numpy as np
import torch
from torch import Tensor

from ..data.domains import Domain
from ..data.feeds import Batch, BatchRequest, in_batches
from ..data.splits import Indices
from ..training.plan import Plan


class Pool:
    def __init__(self, domains: Sequence[Domain]) -> None:
        sizes = [len(domain.paths) for domain in domains]
        self.domains = domains
        self.paths = [path for domain in domains for path in domain.paths]
        self.labels = np.concatenate([domain.labels for domain in domains])
        self.owners = np.repeat(range(len(domains)), sizes)  # each image's domain
        self._starts = np.cumsum([0, *sizes])

    def request(self, images: Indices, augmented: bool, seed: tuple[int, ...]) -> BatchRequest:
        """`images` are in rising order."""
        owners = self.owners[images]
        parts = [(int(d), images[owners == d] - self._starts[d]) for d in np.unique(owners)]
        return BatchRequest(parts, augmented, seed)

    def plain(self, images: Indices) -> list[BatchRequest]:
        return [self.request(part, False, (0,)) for part in in_batches(images)]


@dataclass(frozen=True)
class PooledSchedule:
    """Each batch is drawn from all of `images`, so a small domain is no obstacle.

    None is held out, since the folds have judged the recipe. A probe starts from `features`.
    """

    plan: Plan
    pool: Pool
    images: Indices
    features: Tensor

    @property
    def steps_per_epoch(self) -> float:
        return len(self.images) / self.plan.batch_size

    def labeled(self, start: int) -> Iterator[BatchRequest]:
        plan, labels = self.plan, self.pool.labels[self.images]
        weights = 1 / np.bincount(labels)[labels] if plan.class_balanced else np.ones(len(labels))
        ladder = weights.cumsum()
        ladder /= ladder[-1]
        for step in range(start, plan.steps):
            draws = np.sort(np.random.default_rng((plan.seed, 0, step)).random(plan.batch_size))
            images = self.images[ladder.searchsorted(draws, side="right")]
            yield self.pool.request(images, plan.data_augmentation, (plan.seed, 1, step))

    def scoring(self, step: int) -> list[tuple[str, list[BatchRequest]]]:
        return []

    def training(self) -> list[list[Batch]]:
        labels = torch.from_numpy(self.pool.labels[self.images]).to(self.features.device)
        return [[(self.features[self.images], labels)]]

    def validation(self) -> list[list[Batch]]:
        return []
