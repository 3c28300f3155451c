"""PromptFL (Guo et al., 2022): learned context vectors stand before each class name."""

import math
from collections.abc import Iterable

import torch
from pydantic import Field
from torch import Tensor
from torch.nn import functional as F

from ..config import MOST_PROMPTS
from ..data.feeds import Batch
from ..model.class_text import WordSettings
from ..model.heads import CosineHead
from .base import Method
from .rounds import FederatedTask, Local, Steps, Tensors, cosine_head, on_cpu

CONTEXT = "text.context"  # [L, width]
START_DEVIATION = 0.02
_MOMENTUM = 0.9


def start(task: FederatedTask) -> Tensors:
    return {CONTEXT: START_DEVIATION * torch.randn(task.settings.n_context, task.text.width)}


def client_step(
    task: FederatedTask, shared: Tensors, private: Tensors, batches: Iterable[Batch], round_: int
) -> Local:
    context, settings = task.trainable(shared[CONTEXT]), task.settings
    lr = settings.lr * (1 + math.cos(math.pi * round_ / task.rounds)) / 2
    optimizer = torch.optim.SGD([context], lr, _MOMENTUM, weight_decay=settings.weight_decay)
    losses = []
    for features, labels in batches:
        classes = task.text(sentences(task), context)
        losses.append(descend(optimizer, F.cross_entropy(logits(task, features, classes), labels)))
    return Local(on_cpu({CONTEXT: context}), losses, {})


@torch.no_grad()
def stored(task: FederatedTask, state: Tensors) -> Tensors:
    classes = task.text(sentences(task), state[CONTEXT].to(task.device))
    return {CONTEXT: state[CONTEXT], **cosine_head(classes, task.text.scale)}


def sentences(task: FederatedTask) -> list[str]:
    return [f"{words}." for words in task.text.words]


def logits(task: FederatedTask, features: Tensor, texts: Tensor) -> Tensor:
    """Return the scaled cosines, [B, ...], of features, [B, F], with texts, [..., F]."""
    return task.text.scale * torch.inner(F.normalize(features, dim=1), texts)


def descend(optimizer: torch.optim.Optimizer, loss: Tensor) -> Tensor:
    optimizer.zero_grad()
    loss.backward()
    optimizer.step()
    return loss.detach()


class ContextSettings(WordSettings):
    n_context: int = Field(default=16, gt=0, le=MOST_PROMPTS)


class PromptFL(Method):
    Settings = ContextSettings
    defaults = {"batch_size": 32}
    needs = "text"
    baselines = ["ZeroShot"]
    centralised = False
    federated = Steps(start, client_step, stored)

    def make_head(self, n_features: int, n_classes: int) -> CosineHead:
        return CosineHead(n_features, n_classes)
