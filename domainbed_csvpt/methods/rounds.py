"""Defines a federated method's steps, and the data that its server and clients exchange."""

from collections.abc import Callable, Iterable, Mapping, Sequence
from dataclasses import dataclass, field
from functools import cached_property
from typing import Any, Literal, NamedTuple

import torch
from pydantic import Field
from torch import Tensor

from ..backbones import Backbone, shared_backbone
from ..config import MOST_PROMPTS, Settings
from ..data.feeds import Batch
from ..hardware import default_device
from ..model.text_encoder import TextEncoder
from .base import Method

Tensors = dict[str, Tensor]  # in fp32, on the CPU


class ClientSettings(Settings):
    n_clients: int = Field(default=20, gt=0)
    clients_per_round: int = Field(default=5, gt=0)
    client_split: Literal["one-domain", "mixed", "equal-classes"] = "one-domain"
    local_epochs: int = Field(default=1, gt=0, le=MOST_PROMPTS)


@dataclass
class FederatedTask:
    """What the server and every client agree on. Each tower is loaded when it is first needed."""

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
        """The one model that all the clients of a process use in turn."""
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
    def text(self) -> TextEncoder:
        return TextEncoder(self.backbone, self.classes, self.settings, self.device)

    def embedded(self, sentences: Sequence[str]) -> Tensor:
        """Return the embeddings of fixed sentences. They are computed once."""
        if (key := tuple(sentences)) not in self._embedded:
            self._embedded[key] = self.text(sentences)
        return self._embedded[key]

    def trainable(self, tensor: Tensor) -> Tensor:
        return tensor.to(self.device, copy=True).requires_grad_()


class Update(NamedTuple):
    """What a client sends to the server."""

    tensors: Tensors
    size: int  # its training images
    loss: float


class Local(NamedTuple):
    """The result of a client's training in one round."""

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
    """Drop the learned context vectors, whose text embeddings are in the head already."""
    return {name: tensor for name, tensor in tensors.items() if not name.startswith("text.")}


def cosine_head(classes: Tensor, scale: float) -> Tensors:
    return on_cpu({"head.weight": classes, "head.scale": torch.tensor(scale)})


def on_cpu(tensors: Mapping[str, Tensor]) -> Tensors:
    return {name: tensor.detach().to("cpu", copy=True) for name, tensor in tensors.items()}


SERVER_ONLY = "kept."  # the server's state under this prefix is sent to no client


@dataclass(frozen=True)
class Steps:
    """The functions of a federated method. They do not depend on how tensors are sent."""

    start: Callable[[FederatedTask], Tensors]  # returns the server's first state
    # (the task, the shared tensors, the client's private ones, its batches, the round)
    client_step: Callable[[FederatedTask, Tensors, Tensors, Iterable[Batch], int], Local]
    stored: Callable[[FederatedTask, Tensors], Tensors]  # returns the tensors to store
    server_step: Callable[[FederatedTask, Tensors, Sequence[Update], int], Tensors] = (
        size_weighted_mean
    )
    # Returns further settings, from the task, the given settings and the source domains' names.
    complete: Callable[[FederatedTask, Mapping[str, Any], Sequence[str]], dict[str, Any]] = (
        lambda *_: {}
    )
