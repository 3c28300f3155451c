"""A client's training and scoring, in a simulation or on a real node."""

from collections.abc import Iterator, Sequence
from typing import NamedTuple

import numpy as np
import torch

from ..data.domains import Domain
from ..data.feeds import BatchRequest, Feed, ImageFeed, plain_requests
from ..data.splits import Indices, seed_hash
from ..features.sampling import balanced_weights
from ..hardware import seeded
from ..methods.rounds import FederatedTask, Tensors, Update
from ..runs.predictions import Predictions
from ..training.activations import with_activations
from ..training.evaluate import predictions


class ClientResult(NamedTuple):
    update: Update
    private: Tensors
    domains: Indices  # of each image, in the order of training
    choices: Indices  # the domain prompt that DiPrompT chose for each image


def train_client(
    task: FederatedTask,
    feed: Feed,
    rows: Indices,
    number: int,
    round_: int,
    shared: Tensors,
    private: Tensors,
) -> ClientResult:
    """Train client `number` for one round on its `rows` of (domain, image)."""
    requests = list(_requests(task, feed, rows, (task.seed, round_, number)))
    with seeded(seed_hash(task.seed, round_, number), task.device):
        local = task.steps.client_step(task, shared, private, feed.batches(requests), round_)
    update = Update(local.tensors, len(rows), float(torch.stack(local.losses).mean()))
    domains = np.concatenate([np.full_like(part, d) for r in requests for d, part in r.parts])
    choices = torch.cat(list(local.choices)).cpu().numpy() if local.choices else domains[:0]
    return ClientResult(update, local.private, domains, choices)


def feed_of(task: FederatedTask, domains: Sequence[Domain]) -> Feed:
    kinds, augments = task.settings.augmentations, task.settings.data_augmentation
    images = ImageFeed(domains, task.backbone.image_size, task.device, kinds, augments=augments)
    return with_activations(images, task.kind, task.backbone, task.settings)


def score(
    task: FederatedTask, feed: Feed, stored: Tensors, domain: int, images: Indices
) -> Predictions:
    predict = task.method_with(stored).eval().predict
    return predictions(predict, feed.batches(plain_requests(domain, images)))


def _requests(
    task: FederatedTask, feed: Feed, rows: Indices, seed: tuple[int, ...]
) -> Iterator[BatchRequest]:
    settings, random = task.settings, np.random.default_rng(seed)
    assert settings.batch_size is not None
    for epoch in range(settings.local_epochs):
        order = random.permutation(rows)
        if settings.class_balanced:
            labels = np.array([feed.labels(domain)[image] for domain, image in rows])
            weights = balanced_weights(labels)
            order = random.choice(rows, len(rows), p=weights / weights.sum())
        for start in range(0, len(rows), settings.batch_size):
            domains, images = order[start : start + settings.batch_size].T
            parts = [(int(d), images[domains == d]) for d in np.unique(domains)]
            yield BatchRequest(parts, settings.data_augmentation, (*seed, epoch, start))
