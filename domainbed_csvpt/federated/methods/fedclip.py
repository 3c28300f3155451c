"""FedCLIP (Lu et al., 2023): an adapter on the image feature."""

from collections.abc import Iterable, Sequence

import torch
from torch.nn import functional as F

from ...data.feeds import Batch
from ...heads import AdaptedHead
from ..task import Local, Steps, Task, Tensors, Update, on_cpu, size_weighted_mean
from .promptfl import cosine_head, descend


def start(task: Task) -> Tensors:
    return _adapter(AdaptedHead(*_text_head(task)["head.weight"].T.shape))


def client_step(
    task: Task, shared: Tensors, private: Tensors, batches: Iterable[Batch], round_: int
) -> Local:
    tensors = {name.removeprefix("head."): x for name, x in stored(task, shared).items()}
    head = AdaptedHead(*tensors["weight"].T.shape).to(task.device)
    head.load_state_dict(tensors)
    head.weight.requires_grad_(False)
    optimizer = torch.optim.Adam(
        [*head.first.parameters(), *head.second.parameters()],
        lr=task.settings.lr,
        betas=(0.9, 0.98),
        eps=1e-6,
        weight_decay=task.settings.weight_decay,
    )
    losses = []
    for features, labels in batches:
        pairs = head(features)[:, labels]  # each image against each image's sentence
        own = torch.arange(len(labels), device=task.device)
        loss = (F.cross_entropy(pairs, own) + F.cross_entropy(pairs.T, own)) / 2
        losses.append(descend(optimizer, loss))
    return Local(_adapter(head), losses, {})


def server_step(task: Task, state: Tensors, updates: Sequence[Update], round_: int) -> Tensors:
    """A plain mean: a small client counts as much as a large one."""
    return size_weighted_mean(task, state, [u._replace(size=1) for u in updates], round_)


def stored(task: Task, state: Tensors) -> Tensors:
    return state | _text_head(task)


def _text_head(task: Task) -> Tensors:
    classes = task.written([f"a picture of a {words}" for words in task.words])
    return cosine_head(classes, task.tower.scale)


def _adapter(head: AdaptedHead) -> Tensors:
    tensors = head.state_dict(prefix="head.")
    return on_cpu({k: v for k, v in tensors.items() if k.startswith(("head.first", "head.second"))})


STEPS = Steps(start, client_step, stored, server_step)
