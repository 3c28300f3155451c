"""Chooses the images that a run trains on and scores, as DomainBed's protocol does."""

from collections.abc import Iterator, Mapping, Sequence
from dataclasses import dataclass
from typing import Any

import numpy as np

from ..data.feeds import Batch, BatchRequest, Feed, in_batches, plain_requests
from ..data.splits import (
    Indices,
    Split,
    check_batch_size,
    check_splits,
    check_test_domains,
    split_domain,
)
from ..errors import InputError
from ..features.sampling import balanced_weights

# Each use of randomness has a stream of its own, seeded by (seed, stream, step, ...).
_SAMPLING, _AUGMENTING, _UNLABELED, _SCORING = range(4)


@dataclass(frozen=True)
class Plan:
    steps: int
    checkpoint_freq: int
    seed: int
    trial_seed: int
    test_envs: Sequence[int]
    holdout_fraction: float
    batch_size: int
    class_balanced: bool
    data_augmentation: bool
    augment_validation: bool  # DomainBed augments the source domains' `out` splits too
    score_training_images: bool  # the source domains' `in` accuracy, which no selection reads
    score_step_0: bool = True
    patience: int | None = None
    uda_holdout_fraction: float = 0.0
    adapts: bool = False  # the algorithm is given the test domains' unlabeled share

    @classmethod
    def of(
        cls, args: Mapping[str, Any], hparams: Mapping[str, Any], *, as_domainbed: bool
    ) -> "Plan":
        keys = ("steps", "checkpoint_freq", "seed", "trial_seed", "test_envs", "holdout_fraction")
        return cls(
            **{key: args[key] for key in keys},
            **{key: hparams[key] for key in ("batch_size", "class_balanced", "data_augmentation")},
            augment_validation=as_domainbed,
            score_training_images=not as_domainbed,
            score_step_0=hparams.get("score_step_0", True),
            patience=hparams.get("patience"),
            uda_holdout_fraction=args.get("uda_holdout_fraction", 0.0),
            adapts=args["task"] == "domain_adaptation",
        )

    def is_checkpoint(self, step: int) -> bool:
        is_due = step % self.checkpoint_freq == 0 and (step > 0 or self.score_step_0)
        return is_due or step == self.steps - 1


class Schedule:
    """Applies a plan to the domains of a feed. Without `splits`, it takes DomainBed's."""

    def __init__(self, plan: Plan, feed: Feed, splits: Sequence[Split] = ()) -> None:
        if not splits:
            check_test_domains(plan.test_envs, len(feed.sizes))
            check_splits(feed.sizes, plan.holdout_fraction, plan.test_envs, plan.batch_size)
            unlabeled = plan.holdout_fraction, plan.uda_holdout_fraction, plan.test_envs
            check_unlabeled(feed.sizes, *unlabeled, adapts=plan.adapts)
        self._plan, self._feed = plan, feed
        self.splits = splits or [
            split_domain(
                size, i, plan.trial_seed, plan.holdout_fraction, i in plan.test_envs,
                plan.uda_holdout_fraction,
            )
            for i, size in enumerate(feed.sizes.values())
        ]  # fmt: skip
        self.sources = [i for i in range(len(self.splits)) if i not in plan.test_envs]
        self.steps_per_epoch = min(len(split.inner) for split in self.splits) / plan.batch_size
        self._unlabeled = {i: s.unlabeled for i, s in enumerate(self.splits) if len(s.unlabeled)}

    def labeled(self, start: int) -> Iterator[BatchRequest]:
        pools = {i: self.splits[i].inner for i in self.sources}
        return self._sample(pools, start, _SAMPLING, self._plan.data_augmentation)

    def unlabeled(self, start: int) -> Iterator[BatchRequest]:
        return self._sample(self._unlabeled, start, _UNLABELED, False)

    def scoring(self, step: int) -> Iterator[tuple[str, list[BatchRequest]]]:
        """Yield each accuracy's key in the record, with the batches to compute it on."""
        plan = self._plan
        scored = []
        for i, split in enumerate(self.splits):
            if i not in self.sources or plan.score_training_images:
                scored.append((f"env{i}_in_acc", i, split.inner))
            scored.append((f"env{i}_out_acc", i, split.outer))
        # DomainBed numbers the unlabeled shares in turn, and not by their domains.
        scored += [(f"env{n}_uda_acc", *part) for n, part in enumerate(self._unlabeled.items())]
        for key, i, indices in (part for part in scored if len(part[2])):
            augmented = i in self.sources and plan.data_augmentation and plan.augment_validation
            seed = plan.seed, _SCORING, step, i
            parts = enumerate(in_batches(indices))
            yield key, [BatchRequest([(i, part)], augmented, (*seed, n)) for n, part in parts]

    def training(self) -> Iterator[Iterator[Batch]]:
        return (self._whole(i, self.splits[i].inner) for i in self.sources)

    def validation(self) -> Iterator[Iterator[Batch]]:
        held = {i: self.splits[i].outer for i in self.sources}
        return (self._whole(i, images) for i, images in held.items() if len(images))

    def _whole(self, domain: int, images: Indices) -> Iterator[Batch]:
        return self._feed.batches(plain_requests(domain, images))

    def _sample(
        self, pools: dict[int, Indices], start: int, stream: int, augmented: bool
    ) -> Iterator[BatchRequest]:
        """Draw `batch_size` images from each pool at each step, with replacement."""
        plan = self._plan
        cumulative = {i: self._cumulative(i, pool) for i, pool in pools.items()}

        def request(step: int) -> BatchRequest:
            random = np.random.default_rng((plan.seed, stream, step))
            parts = [
                (i, pool[cumulative[i].searchsorted(random.random(plan.batch_size), side="right")])
                for i, pool in pools.items()
            ]
            return BatchRequest(parts, augmented, (plan.seed, _AUGMENTING, step))

        return map(request, range(start, plan.steps))

    def _cumulative(self, domain: int, pool: Indices) -> np.ndarray:
        """Return the cumulative sampling probabilities of the pool's images."""
        weights = np.ones(len(pool))
        if self._plan.class_balanced:
            weights = balanced_weights(self._feed.labels(domain)[pool])
        cumulative = weights.cumsum()
        return cumulative / cumulative[-1]


def check_unlabeled(
    sizes: Mapping[str, int],
    holdout: float,
    share: float,
    test_envs: Sequence[int],
    *,
    adapts: bool,
    batch_size: int = 1,
) -> None:
    """Raise unless each test domain's unlabeled `share` fills a batch, or is unused and empty."""
    if not 0 <= share < 1:
        raise InputError(f"uda_holdout_fraction is {share}, but should be from 0 to below 1")
    tested = {name: size for i, (name, size) in enumerate(sizes.items()) if i in test_envs}
    counts = {name: int((size - int(size * holdout)) * share) for name, size in tested.items()}
    if adapts and not any(counts.values()):
        raise InputError("domain adaptation has no unlabeled images: set uda_holdout_fraction")
    for name, count in counts.items():
        if count:
            check_batch_size(name, count, batch_size, "unlabeled")
