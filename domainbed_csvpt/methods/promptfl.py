"""PromptFL (Guo et al., 2022): learned context vectors stand before each class name."""

import math
from collections.abc import Iterable, Sequence
from contextlib import nullcontext

import torch
from pydantic import Field
from torch import Tensor
from torch.nn import functional as F

from ..config import MOST_PROMPTS
from ..data.feeds import Batch
from ..hardware import resolve_precision
from ..model.class_text import WordSettings
from ..model.heads import CosineHead
from .base import Method
from .rounds import FederatedTask, Local, Steps, Tensors, cosine_head, on_cpu

CONTEXT = "text.context"  # [L, width]
START_DEVIATION = 0.02
_MOMENTUM = 0.9


def start(task: FederatedTask) -> Tensors:
    return {CONTEXT: START_DEVIATION * torch.randn(task.settings.n_context, task.tower.width)}


def client_step(
    task: FederatedTask, shared: Tensors, private: Tensors, batches: Iterable[Batch], round_: int
) -> Local:
    context, settings = task.trainable(shared[CONTEXT]), task.settings
    lr = settings.lr * (1 + math.cos(math.pi * round_ / task.rounds)) / 2
    optimizer = torch.optim.SGD([context], lr, _MOMENTUM, weight_decay=settings.weight_decay)
    losses = []
    for features, labels in batches:
        classes = embed_with_context(task, context[None], sentences(task))[0]
        losses.append(descend(optimizer, F.cross_entropy(logits(task, features, classes), labels)))
    return Local(on_cpu({CONTEXT: context}), losses, {})


@torch.no_grad()
def stored(task: FederatedTask, state: Tensors) -> Tensors:
    classes = embed_with_context(task, state[CONTEXT][None].to(task.device), sentences(task))[0]
    return {CONTEXT: state[CONTEXT], **cosine_head(classes, task.tower.scale)}


def sentences(task: FederatedTask) -> list[str]:
    return [f"{words}." for words in task.words]


def embed_with_context(task: FederatedTask, contexts: Tensor, texts: Sequence[str]) -> Tensor:
    """Every text behind each of `contexts`, [K, L, width] -> unit vectors, [K, texts, F]."""
    tokens = task.tower.tokenize(texts, contexts.shape[1]).repeat(len(contexts), 1)
    # fp16 would need loss scaling.
    in_bf16 = resolve_precision(task.settings.precision, task.device) == "bf16"
    with torch.autocast(task.device.type, torch.bfloat16) if in_bf16 else nullcontext():
        embeddings = task.tower.embed(tokens, contexts.repeat_interleave(len(texts), dim=0))
    return embeddings.unflatten(0, (len(contexts), -1))


def logits(task: FederatedTask, features: Tensor, texts: Tensor) -> Tensor:
    """[B, F] and [..., F] -> [B, ...]."""
    return task.tower.scale * torch.inner(F.normalize(features, dim=1), texts)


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
