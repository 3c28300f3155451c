"""Visual prompts and their head, averaged by the clients' sizes."""

from collections.abc import Iterable, Sequence

import torch

from ...data.feeds import Batch
from ...errors import InputError
from ...methods import METHODS
from ...methods.averaging import run_share
from ...methods.base import Method
from ...words import starts_from_text
from ..task import KEPT, Local, Steps, Task, Tensors, Update, on_cpu, size_weighted_mean


def start(task: Task) -> Tensors:
    if task.settings.head == "cosine" and not starts_from_text(
        task.backbone, task.classes, task.settings
    ):
        raise InputError(
            "a head that starts from class means would send the clients' features: "
            "set head=linear, or use a backbone with a text tower"
        )
    method = method_of(task)
    method.begin()
    state = on_cpu(method.model.state_dict())
    kept = {KEPT + name: tensor for name, tensor in state.items()}
    return state | kept if task.settings.averaging else state


def client_step(
    task: Task, shared: Tensors, private: Tensors, batches: Iterable[Batch], round_: int
) -> Local:
    method = method_of(task).train()
    method.model.load_state_dict(shared)
    method.optimizer.state.clear()  # another client's, or an earlier round's
    method.scaler = None
    losses = [method.update([batch])["loss"] for batch in batches]
    return Local(on_cpu(method.model.state_dict()), losses, {})


def server_step(task: Task, state: Tensors, updates: Sequence[Update], round_: int) -> Tensors:
    state = size_weighted_mean(task, state, updates, round_)
    share = run_share(round_ + 1, task.rounds, task.settings.averaging_delay)
    kept = [name for name in state if name.startswith(KEPT)]
    return state | {k: torch.lerp(state[k], state[k.removeprefix(KEPT)], share) for k in kept}


def stored(task: Task, state: Tensors) -> Tensors:
    return {
        name: state.get(KEPT + name, x) for name, x in state.items() if not name.startswith(KEPT)
    }


def method_of(task: Task) -> Method:
    if task.visual is None:
        # The server averages along the run, and a client takes too few steps to repay compiling.
        local = {"averaging": False, "total_steps": None}
        build = METHODS[task.algorithm]
        task.visual = build(task.backbone, task.classes, task.settings.model_copy(update=local))
    return task.visual.to(task.device)


STEPS = Steps(start, client_step, stored, server_step, reads_images=True)
