"""The server's loop over rounds, for simulated clients and for real ones."""

import math
import time
from collections.abc import Callable, Mapping, Sequence
from typing import Any, Protocol

import numpy as np

from ..config import DOMAINS_KEY
from ..display import notify
from ..errors import NOT_FINITE, Diverged, RunError
from ..hardware import seeded
from ..methods.rounds import SERVER_ONLY, FederatedTask, Tensors, Update
from ..runs.folder import DROPPED_KEY, Record, RunFolder
from ..runs.predictions import Predictions
from ..runs.records import History

_MOST_EMPTY_ROUNDS = 5  # in a row
_SAVED = ("state", "round", "empty_rounds", "pending")


class Clients(Protocol):
    names: Sequence[str]
    private: dict[int, Tensors]  # each simulated client's own state, saved in the checkpoint

    def train(
        self, round_: int, chosen: Sequence[int], shared: Tensors
    ) -> Mapping[int, Update | str]:
        """Return each chosen client's update, or the reason why there is none."""

    def score(self, stored: Tensors) -> Mapping[str, Predictions | float]:
        """Return the predictions by record key. Real clients send only their accuracy."""

    def measures(self) -> dict[str, float]:
        """Return any other measurements of the last round."""


class Server:
    """Trains in `run`, or resumes from its last round. The caller must hold the folder's lock.

    `header` is the `args` and `hparams` of every record.
    """

    def __init__(
        self, task: FederatedTask, clients: Clients, run: RunFolder, header: Record
    ) -> None:
        self.task, self.clients = task, clients
        self.history = History(run, header, task.settings.patience)
        self.state = first_state(task)
        self.round = self.empty_rounds = 0
        self.pending: list[dict[str, Any]] = []  # of the rounds since the last record
        if checkpoint := self.history.resume([*_SAVED, "header", "private"]):
            for name in _SAVED:
                setattr(self, name, checkpoint[name])
            clients.private = checkpoint["private"]

    def train(self, on_round: Callable[[int], object], until: int | None = None) -> bool:
        """Train, and pause at the first record from round `until` on. Return True at the end."""
        header = self.history.header
        while self.round < self.task.rounds and not self.history.reason_to_stop():
            self._train_round()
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
        self._check_not_diverged()
        if self.round < self.task.rounds:
            self.history.mark_stopped()
        domains = header["hparams"][DOMAINS_KEY]
        self.history.store_best(self.task.method, self.task.settings, domains)
        self.history.finish(sum(tensor.numel() for tensor in self._shared().values()))
        return True

    def _check_not_diverged(self) -> None:
        """Raise if too many updates were not finite to blame a few faulty clients for it."""
        asked = self.round * min(self.task.settings.clients_per_round, len(self.clients.names))
        dropped = (update for record in self.history.records for update in record[DROPPED_KEY])
        if 2 * (count := sum(update["cause"].endswith(NOT_FINITE) for update in dropped)) > asked:
            raise Diverged(f"{count} of {asked} updates were not finite: lower lr")

    def _shared(self) -> Tensors:
        return {name: x for name, x in self.state.items() if not name.startswith(SERVER_ONLY)}

    def _train_round(self) -> None:
        began, names = time.perf_counter(), self.clients.names
        count = min(self.task.settings.clients_per_round, len(names))
        random = np.random.default_rng((self.task.seed, self.round))
        chosen = sorted(random.choice(len(names), count, replace=False).tolist())
        shared = self._shared()
        replies = self.clients.train(self.round, chosen, shared)
        updates, dropped = [], []
        for number in chosen:
            reply = replies[number]
            cause = reply if isinstance(reply, str) else fault_in(reply, shared)
            if cause:
                dropped.append({"round": self.round, "client": names[number], "cause": cause})
                notify(f"round {self.round}: client {names[number]} is dropped: {cause}")
            elif isinstance(reply, Update):
                updates.append(reply)
        measures: dict[str, Any] = {
            DROPPED_KEY: dropped,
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
                f"(the last: {dropped[-1]['cause']})"
            )
        self.pending.append(measures | {"step_time": time.perf_counter() - began})

    def _score(self) -> None:
        stored = self.task.steps.stored(self.task, self.state)
        record: Record = {"step": self.round - 1, **self.clients.score(stored)}
        record[DROPPED_KEY] = [c for round_ in self.pending for c in round_.pop(DROPPED_KEY)]
        for name in {name for round_ in self.pending for name in round_}:
            record[name] = float(np.mean([r[name] for r in self.pending if name in r]))
        self.history.add(record, stored)
        self.pending = []


def first_state(task: FederatedTask) -> Tensors:
    """Return the server's initial tensors. Raise if the class names or text tower are unusable."""
    with seeded(task.seed, task.device):
        vars(task).pop("method", None)  # build it again, so that its initial values are seeded
        state = task.steps.start(task)
    task.steps.stored(task, state)
    return state


def fault_in(update: Update, shared: Tensors) -> str | None:
    """Return the reason why a client's update can't be used, or None."""
    if update.tensors.keys() != shared.keys():
        return f"it sent the tensors {sorted(update.tensors)}, not {sorted(shared)}"
    for name, tensor in update.tensors.items():
        if tensor.shape != shared[name].shape:
            return f"its {name} has the shape {list(tensor.shape)}, not {list(shared[name].shape)}"
        if tensor.dtype != shared[name].dtype:
            return f"its {name} is {tensor.dtype}, not {shared[name].dtype}"
        if not tensor.isfinite().all():
            return f"its {name} {NOT_FINITE}"
    if type(update.size) is not int or update.size < 1:
        return f"it claims {update.size!r} images"
    return None if math.isfinite(update.loss) else f"its loss {NOT_FINITE}"


def _bytes(tensors: Tensors) -> int:
    return sum(tensor.nbytes for tensor in tensors.values())
