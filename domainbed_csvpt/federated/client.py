"""A client's part of a round, and its scoring, wherever it runs."""

from collections.abc import Callable, Iterator
from typing import NamedTuple

import numpy as np
import torch
from torch import Tensor

from ..data.feeds import Feed, Request, in_batches
from ..data.splits import Indices, seed_hash
from ..heads import federated_head
from ..training.loop import accuracy
from .methods import find_steps
from .methods.visual import method_of
from .task import Task, Tensors, Update


class Turn(NamedTuple):
    update: Update
    private: Tensors
    domains: Indices  # of the samples in turn,
    choices: Indices  # and the domain prompts that DiPrompT chose for them


def take_turn(
    task: Task,
    feed: Feed,
    rows: Indices,
    number: int,
    round_: int,
    shared: Tensors,
    private: Tensors,
) -> Turn:
    """Client `number` trains on its `rows` of (domain, image)."""
    requests = list(_requests(task, feed, rows, (task.seed, round_, number)))
    with torch.random.fork_rng(devices=[]):
        torch.default_generator.manual_seed(seed_hash(task.seed, round_, number))
        step = find_steps(task.algorithm).client_step
        local = step(task, shared, private, feed.batches(requests), round_)
    update = Update(local.tensors, len(rows), float(torch.stack(local.losses).mean()))
    domains = np.concatenate([np.full_like(part, d) for r in requests for d, part in r.parts])
    choices = torch.cat(list(local.choices)).cpu().numpy() if local.choices else domains[:0]
    return Turn(update, local.private, domains, choices)


def scorer(task: Task, feed: Feed, stored: Tensors) -> Callable[[int, Indices], float]:
    """Gives the accuracy of the model `stored` on some images of a domain."""
    predict = _predictor(task, stored)

    def score(domain: int, images: Indices) -> float:
        requests = (Request([(domain, part)], False, ()) for part in in_batches(images))
        return accuracy(predict, feed.batches(requests))

    return score


def _predictor(task: Task, stored: Tensors) -> Callable[[Tensor], Tensor]:
    if find_steps(task.algorithm).reads_images:
        model = method_of(task).model
        model.load_state_dict(stored)
        return model.eval()
    tensors = {k.removeprefix("head."): v for k, v in stored.items() if k.startswith("head.")}
    n_domains = len(task.settings.domain_words)
    n_classes, n_features = tensors["weight"].shape
    head = federated_head(task.algorithm, n_features, n_classes, n_domains)
    head.load_state_dict(tensors)
    return head.to(task.device)


def _requests(task: Task, feed: Feed, rows: Indices, seed: tuple[int, ...]) -> Iterator[Request]:
    settings, random = task.settings, np.random.default_rng(seed)
    assert settings.batch_size is not None
    for epoch in range(settings.local_epochs):
        order = random.permutation(rows)
        if settings.class_balanced:
            labels = np.array([feed.labels(domain)[image] for domain, image in rows])
            weights = 1 / np.bincount(labels)[labels]
            order = random.choice(rows, len(rows), p=weights / weights.sum())
        for start in range(0, len(rows), settings.batch_size):
            domains, images = order[start : start + settings.batch_size].T
            parts = [(int(d), images[domains == d]) for d in np.unique(domains)]
            yield Request(parts, settings.data_augmentation, (*seed, epoch, start))
