"""Federated visual prompts and their head, averaged by the clients' sizes."""

from collections.abc import Iterable, Mapping, Sequence
from typing import Any

import torch

from ..data.feeds import Batch
from ..errors import InputError
from ..model.class_text import starts_from_text
from .averaging import run_share
from .rounds import (
    SERVER_ONLY,
    FederatedTask,
    Local,
    Steps,
    Tensors,
    Update,
    on_cpu,
    size_weighted_mean,
)


def complete(
    task: FederatedTask, given: Mapping[str, Any], sources: Sequence[str]
) -> dict[str, Any]:
    settings = task.settings
    if settings.blend:
        raise InputError("setting blend is not offered in federated training: leave it out")
    if settings.head == "linear" or starts_from_text(task.backbone, task.classes, settings):
        return {}
    if "head" in given or settings.head_start == "means":
        raise InputError(
            "a head that starts from class means would send the clients' features: "
            "set head=linear, or use a backbone with a text tower"
        )
    return {"head": "linear"}


def start(task: FederatedTask) -> Tensors:
    task.method.begin()
    state = on_cpu(task.method.model.state_dict())
    averages = {SERVER_ONLY + name: tensor for name, tensor in state.items()}
    return state | averages if task.settings.averaging else state


def client_step(
    task: FederatedTask, shared: Tensors, private: Tensors, batches: Iterable[Batch], round_: int
) -> Local:
    method = task.method_with(shared).train()
    method.optimizer.state.clear()  # another client's, or an earlier round's
    method.scaler = None
    losses = [method.update([batch])["loss"] for batch in batches]
    return Local(on_cpu(method.model.state_dict()), losses, {})


def server_step(
    task: FederatedTask, state: Tensors, updates: Sequence[Update], round_: int
) -> Tensors:
    state = size_weighted_mean(task, state, updates, round_)
    share = run_share(round_ + 1, task.rounds, task.settings.averaging_delay)
    averages = [name for name in state if name.startswith(SERVER_ONLY)]
    return state | {
        name: torch.lerp(state[name], state[name.removeprefix(SERVER_ONLY)], share)
        for name in averages
    }


def stored(task: FederatedTask, state: Tensors) -> Tensors:
    names = [name for name in state if not name.startswith(SERVER_ONLY)]
    return {name: state.get(SERVER_ONLY + name, state[name]) for name in names}


STEPS = Steps(start, client_step, stored, server_step, complete)
