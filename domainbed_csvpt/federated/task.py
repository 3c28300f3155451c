"""What the server and every client agree on, and what passes between them."""

from collections.abc import Callable, Iterable, Mapping, Sequence
from dataclasses import dataclass, field
from functools import cached_property, lru_cache
from typing import NamedTuple

import torch
from torch import Tensor

from ..backbones import Backbone, load_text_tower, shared_backbone
from ..backbones.text_tower import TextTower
from ..config import FederatedSettings
from ..data.feeds import Batch
from ..hardware import default_device
from ..methods.base import Method
from ..words import check_distinct, check_readable, class_words

Tensors = dict[str, Tensor]  # in fp32, on the CPU

_tower = lru_cache(1)(load_text_tower)  # read once for all the jobs of a process


@dataclass
class Task:
    """Each tower is loaded when it is first needed."""

    algorithm: str
    classes: Sequence[str]
    settings: FederatedSettings
    rounds: int
    seed: int
    device: torch.device = field(default_factory=default_device)
    visual: Method | None = None  # the one model that all of a process's clients take turns on
    _written: dict[tuple[str, ...], Tensor] = field(default_factory=dict)

    @cached_property
    def backbone(self) -> Backbone:
        return shared_backbone(self.settings.backbone, self.settings.image_size)

    @cached_property
    def words(self) -> list[str]:
        return class_words(self.classes, self.settings)

    @cached_property
    def tower(self) -> TextTower:
        check_readable(self.backbone, self.classes, self.settings)
        tower = _tower(self.backbone.pinned_name).to(self.device)
        check_distinct(tower, self.words)
        return tower

    def written(self, sentences: Sequence[str]) -> Tensor:
        """The embeddings of sentences that hold nothing learned."""
        if (key := tuple(sentences)) not in self._written:
            self._written[key] = self.tower.encode(sentences)
        return self._written[key]

    def trainable(self, tensor: Tensor) -> Tensor:
        return tensor.to(self.device, copy=True).requires_grad_()


class Update(NamedTuple):
    """All that a client sends."""

    tensors: Tensors
    size: int  # its training images
    loss: float


class Local(NamedTuple):
    """What a client's step gives."""

    tensors: Tensors  # to send
    losses: list[Tensor]
    private: Tensors  # for its next round
    choices: Sequence[Tensor] = ()  # DiPrompT's, of domain prompts, for a simulation to judge


def size_weighted_mean(
    task: Task, state: Tensors, updates: Sequence[Update], round_: int
) -> Tensors:
    sizes = [update.size for update in updates]
    means = {
        name: weighted([u.tensors[name] for u in updates], sizes) for name in updates[0].tensors
    }
    return state | means


def weighted(tensors: Sequence[Tensor], weights: Sequence[int]) -> Tensor:
    shares = torch.tensor(weights, dtype=torch.float64) / sum(weights)
    return torch.tensordot(shares, torch.stack(list(tensors)).double(), 1).float()


def on_cpu(tensors: Mapping[str, Tensor]) -> Tensors:
    return {name: tensor.detach().to("cpu", copy=True) for name, tensor in tensors.items()}


KEPT = "kept."  # the server's state under this prefix is sent to no client


@dataclass(frozen=True)
class Steps:
    """A federated method. None of its functions knows how tensors travel."""

    start: Callable[[Task], Tensors]  # -> the server's state
    # (the task, the shared tensors, the client's private ones, its batches, the round)
    client_step: Callable[[Task, Tensors, Tensors, Iterable[Batch], int], Local]
    stored: Callable[[Task, Tensors], Tensors]  # the server's state -> model.safetensors
    server_step: Callable[[Task, Tensors, Sequence[Update], int], Tensors] = size_weighted_mean
    reads_images: bool = False  # or else their frozen features
