"""FedCLIP (Lu et al., 2023): an adapter on the image feature."""

from collections.abc import Iterable, Sequence

import torch
from torch import Tensor, nn
from torch.nn import functional as F

from ..data.feeds import Batch
from ..model.class_text import WordSettings
from ..model.heads import CosineHead
from .base import Method
from .promptfl import descend
from .rounds import (
    FederatedTask,
    Local,
    Steps,
    Tensors,
    Update,
    cosine_head,
    on_cpu,
    size_weighted_mean,
)


class AdaptedHead(CosineHead):
    """A cosine head that first replaces the feature f by softmax(W₂ tanh(W₁ f + b₁) + b₂) ⊙ f."""

    def __init__(self, n_features: int, n_classes: int) -> None:
        super().__init__(n_features, n_classes)
        self.first, self.second = (nn.Linear(n_features, n_features) for _ in range(2))

    def forward(self, features: Tensor) -> Tensor:
        return super().forward(self.second(self.first(features).tanh()).softmax(1) * features)


def start(task: FederatedTask) -> Tensors:
    return _adapter(AdaptedHead(*_text_head(task)["head.weight"].T.shape))


def client_step(
    task: FederatedTask, shared: Tensors, private: Tensors, batches: Iterable[Batch], round_: int
) -> Local:
    head = task.method_with(stored(task, shared)).model.head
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


def server_step(
    task: FederatedTask, state: Tensors, updates: Sequence[Update], round_: int
) -> Tensors:
    """Average the updates with equal weights, whatever the clients' sizes."""
    return size_weighted_mean(task, state, [u._replace(size=1) for u in updates], round_)


def stored(task: FederatedTask, state: Tensors) -> Tensors:
    return state | _text_head(task)


def _text_head(task: FederatedTask) -> Tensors:
    classes = task.embedded([f"a picture of a {words}" for words in task.text.words])
    return cosine_head(classes, task.text.scale)


def _adapter(head: AdaptedHead) -> Tensors:
    tensors = head.state_dict(prefix="head.")
    return on_cpu({k: v for k, v in tensors.items() if k.startswith(("head.first", "head.second"))})


class FedCLIP(Method):
    Settings = WordSettings
    defaults = {"lr": 5e-5, "batch_size": 32, "weight_decay": 0.2}
    needs = "text"
    baselines = ["ZeroShot"]
    centralised = False
    federated = Steps(start, client_step, stored, server_step)

    def make_head(self, n_features: int, n_classes: int) -> AdaptedHead:
        return AdaptedHead(n_features, n_classes)
