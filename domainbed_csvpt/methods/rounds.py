"""A federated method's steps: what the server and every client agree on, and what they send."""

from collections.abc import Callable, Iterable, Mapping, Sequence
from dataclasses import dataclass, field
from functools import cached_property, lru_cache
from typing import Any, Literal, NamedTuple

import torch
from pydantic import Field
from torch import Tensor

from ..backbones import Backbone, load_text_tower, shared_backbone
from ..backbones.text_tower import TextTower
from ..config import MOST_PROMPTS, Settings
from ..data.feeds import Batch
from ..hardware import default_device
from ..model.class_text import check_distinct, class_words
from .base import Method

Tensors = dict[str, Tensor]  # in fp32, on the CPU

_tower = lru_cache(1)(load_text_tower)  # read once for all the jobs of a process


class ClientSettings(Settings):
    n_clients: int = Field(default=20, gt=0)
    clients_per_round: int = Field(default=5, gt=0)
    client_split: Literal["one-domain", "mixed", "equal-classes"] = "one-domain"
    local_epochs: int = Field(default=1, gt=0, le=MOST_PROMPTS)


@dataclass
class FederatedTask:
    """Each tower is loaded when it is first needed."""

    kind: type[Method]
    classes: Sequence[str]
    settings: Any  # the method's, and ClientSettings
    rounds: int
    seed: int
    device: torch.device = field(default_factory=default_device)
    _embedded: dict[tuple[str, ...], Tensor] = field(default_factory=dict)

    @property
    def steps(self) -> "Steps":
        assert self.kind.federated is not None
        return self.kind.federated

    @cached_property
    def method(self) -> Method:
        """The one model that all of a process's clients take turns on."""
        # The server averages along the run, and a client takes too few steps to repay compiling.
        local = self.settings.changed(averaging=False, total_steps=None)
        return self.kind(self.backbone, self.classes, local).to(self.device)

    def method_with(self, tensors: Tensors) -> Method:
        self.method.model.load_state_dict(for_prediction(tensors))
        return self.method

    @cached_property
    def backbone(self) -> Backbone:
        return shared_backbone(self.settings.backbone, self.settings.image_size)

    @cached_property
    def words(self) -> list[str]:
        return class_words(self.classes, self.settings)

    @cached_property
    def tower(self) -> TextTower:
        tower = _tower(self.backbone.pinned_name).to(self.device)
        check_distinct(tower, self.words)
        return tower

    def embedded(self, sentences: Sequence[str]) -> Tensor:
        """The embeddings of sentences that hold nothing learned."""
        if (key := tuple(sentences)) not in self._embedded:
            self._embedded[key] = self.tower.encode(sentences)
        return self._embedded[key]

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
    task: FederatedTask, state: Tensors, updates: Sequence[Update], round_: int
) -> Tensors:
    sizes = [update.size for update in updates]
    means = {
        name: weighted([u.tensors[name] for u in updates], sizes) for name in updates[0].tensors
    }
    return state | means


def weighted(tensors: Sequence[Tensor], weights: Sequence[int]) -> Tensor:
    shares = torch.tensor(weights, dtype=torch.float64) / sum(weights)
    return torch.tensordot(shares, torch.stack(list(tensors)).double(), 1).float()


def for_prediction(tensors: Tensors) -> Tensors:
    """The text tower's outputs for learned context vectors are in the head already."""
    return {name: tensor for name, tensor in tensors.items() if not name.startswith("text.")}


def cosine_head(classes: Tensor, scale: float) -> Tensors:
    return on_cpu({"head.weight": classes, "head.scale": torch.tensor(scale)})


def on_cpu(tensors: Mapping[str, Tensor]) -> Tensors:
    return {name: tensor.detach().to("cpu", copy=True) for name, tensor in tensors.items()}


SERVER_ONLY = "kept."  # the server's state under this prefix is sent to no client


@dataclass(frozen=True)
class Steps:
    """A federated method. None of its functions knows how tensors travel."""

    start: Callable[[FederatedTask], Tensors]  # -> the server's state
    # (the task, the shared tensors, the client's private ones, its batches, the round)
    client_step: Callable[[FederatedTask, Tensors, Tensors, Iterable[Batch], int], Local]
    stored: Callable[[FederatedTask, Tensors], Tensors]  # the server's state -> model.safetensors
    server_step: Callable[[FederatedTask, Tensors, Sequence[Update], int], Tensors] = (
        size_weighted_mean
    )
    # (the task, the settings that were given, the source domains' names) -> further settings
    complete: Callable[[FederatedTask, Mapping[str, Any], Sequence[str]], dict[str, Any]] = (
        lambda *_: {}
    )
