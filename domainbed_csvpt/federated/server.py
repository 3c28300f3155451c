"""The server's loop over rounds, for simulated clients and for real ones."""

import math
import time
from collections.abc import Callable, Mapping, Sequence
from typing import Any, Protocol

import numpy as np
import torch

from ..config import DOMAINS_KEY
from ..display import notify
from ..errors import RunError
from ..methods.rounds import SERVER_ONLY, FederatedTask, Tensors, Update
from ..runs.folder import Record, RunFolder
from ..runs.predictions import Predictions
from ..runs.records import History

_MOST_EMPTY_ROUNDS = 5  # in a row
_SAVED = ("state", "round", "empty_rounds", "pending")


class Clients(Protocol):
    names: Sequence[str]
    private: dict[int, Tensors]  # what a simulation must keep for them over a crash

    def train(
        self, round_: int, chosen: Sequence[int], shared: Tensors
    ) -> Mapping[int, Update | str]:
        """Each chosen client's update, or why there is none."""

    def score(self, stored: Tensors) -> Mapping[str, Predictions | float]:
        """For a record's accuracies. Real clients send no more than the number."""

    def measures(self) -> dict[str, float]:
        """Anything else to record of the round that they last trained."""


class Server:
    """Trains in `run`, from the folder's last round if it has one. The caller must have claimed it.

    `header` is the `args` and `hparams` of every record.
    """

    def __init__(
        self, task: FederatedTask, clients: Clients, run: RunFolder, header: Record
    ) -> None:
        self.task, self.clients, self.history = task, clients, History(run, header)
        self.state = first_state(task)
        self.round = self.empty_rounds = 0
        self.pending: list[dict[str, Any]] = []  # of the rounds since the last record
        if checkpoint := self.history.resume([*_SAVED, "header", "private"]):
            for name in _SAVED:
                setattr(self, name, checkpoint[name])
            clients.private = checkpoint["private"]

    def train(self, on_round: Callable[[int], object], until: int | None = None) -> bool:
        """Go on to a record at or after round `until`, or else to the end, and then be True."""
        header = self.history.header
        while self.round < self.task.rounds and not self.history.reason_to_stop():
            self._take_round()
            self.round += 1
            if (
                self.round % header["args"]["checkpoint_freq"] == 0
                or self.round == self.task.rounds
            ):
                self._score()
            saved = {name: getattr(self, name) for name in _SAVED}
            self.history.save(saved | {"header": header, "private": self.clients.private})
            on_round(self.round)
            if until is not None and until < self.round < self.task.rounds and not self.pending:
                return False
        if self.round < self.task.rounds:
            self.history.mark_stopped()
        domains = header["hparams"][DOMAINS_KEY]
        self.history.store_best(self.task.method, self.task.settings, domains)
        self.history.finish(sum(tensor.numel() for tensor in self._shared().values()))
        return True

    def _shared(self) -> Tensors:
        return {name: x for name, x in self.state.items() if not name.startswith(SERVER_ONLY)}

    def _take_round(self) -> None:
        began, names = time.perf_counter(), self.clients.names
        count = min(self.task.settings.clients_per_round, len(names))
        random = np.random.default_rng((self.task.seed, self.round))
        chosen = sorted(random.choice(len(names), count, replace=False).tolist())
        shared = self._shared()
        replies = self.clients.train(self.round, chosen, shared)
        updates, left_out = [], []
        for number in chosen:
            reply = replies[number]
            cause = reply if isinstance(reply, str) else fault_in(reply, shared)
            if cause:
                left_out.append({"round": self.round, "client": names[number], "cause": cause})
                notify(f"round {self.round}: client {names[number]} is left out: {cause}")
            elif isinstance(reply, Update):
                updates.append(reply)
        measures: dict[str, Any] = {
            "left_out": left_out,
            "bytes_down": count * _bytes(shared),
            "bytes_up": sum(_bytes(update.tensors) for update in updates),
            **self.clients.measures(),
        }
        if updates:
            self.state = self.task.steps.server_step(self.task, self.state, updates, self.round)
            measures["loss"] = float(np.mean([update.loss for update in updates]))
        self.empty_rounds = 0 if updates else self.empty_rounds + 1
        if self.empty_rounds >= min(_MOST_EMPTY_ROUNDS, self.task.rounds):
            raise RunError(
                f"no client sent a usable update in {self.empty_rounds} rounds "
                f"(the last: {left_out[-1]['cause']})"
            )
        self.pending.append(measures | {"step_time": time.perf_counter() - began})

    def _score(self) -> None:
        stored = self.task.steps.stored(self.task, self.state)
        record: Record = {"step": self.round - 1, **self.clients.score(stored)}
        record["left_out"] = [fault for round_ in self.pending for fault in round_.pop("left_out")]
        for name in {name for round_ in self.pending for name in round_}:
            record[name] = float(np.mean([r[name] for r in self.pending if name in r]))
        self.history.add(record, stored)
        self.pending = []


def first_state(task: FederatedTask) -> Tensors:
    """It also raises what is wrong with the task's words or text tower."""
    with torch.random.fork_rng(devices=[]):
        torch.default_generator.manual_seed(task.seed)
        vars(task).pop("method", None)  # its first values are drawn here
        state = task.steps.start(task)
    task.steps.stored(task, state)
    return state


def fault_in(update: Update, shared: Tensors) -> str | None:
    if update.tensors.keys() != shared.keys():
        return f"it sent the tensors {sorted(update.tensors)}, not {sorted(shared)}"
    for name, tensor in update.tensors.items():
        if tensor.shape != shared[name].shape:
            return f"its {name} has the shape {list(tensor.shape)}, not {list(shared[name].shape)}"
        if tensor.dtype != shared[name].dtype:
            return f"its {name} is {tensor.dtype}, not {shared[name].dtype}"
        if not tensor.isfinite().all():
            return f"its {name} is not finite"
    if type(update.size) is not int or update.size < 1:
        return f"it claims {update.size!r} images"
    return None if math.isfinite(update.loss) else "its loss is not finite"


def _bytes(tensors: Tensors) -> int:
    return sum(tensor.nbytes for tensor in tensors.values())
