"""The package's one training loop, for anything with DomainBed's `update` and `predict`."""

import copy
import time
from collections.abc import Callable, Iterable, Iterator, Mapping, Sequence
from dataclasses import dataclass, field, replace
from itertools import repeat
from typing import Any

import torch
from torch import Tensor

from ..data.feeds import Feed
from ..data.splits import Split
from ..methods.base import Method
from ..methods.stored_model import STEPS_TO_CHECK, check_stored_model
from ..model.classifier import Classifier
from ..runs.folder import Record, RunFolder
from ..runs.identity import check_same_images
from ..runs.predictions import Predictions, flattened
from ..runs.records import History, select
from .activations import with_activations
from .evaluate import check_finite, predictions
from .plan import Plan, Schedule
from .state import capture, capture_random, restore, restore_random

# Reading a loss waits for an accelerator, so there it is read only this often.
_STEPS_BETWEEN_CHECKS = 50
# On a CPU, checkpoints can be hours apart. An interruption loses at most this much training.
_SECONDS_BETWEEN_SAVES = 300


@dataclass
class _Unscored:
    """Holds the steps since the last checkpoint: their number, time and returned values."""

    steps: int = 0
    seconds: float = 0.0
    values: dict[str, list[Any]] = field(default_factory=dict)

    def add(self, update: Mapping[str, Any]) -> None:
        self.steps += 1
        for name, value in update.items():
            self.values.setdefault(name, []).append(value)

    def means(self) -> dict[str, float]:
        means = {name: _stack(series).mean().item() for name, series in self.values.items()}
        return means | {"step_time": self.seconds / self.steps}

    def as_plain_data(self) -> dict[str, Any]:
        values = {name: _stack(series).flatten().tolist() for name, series in self.values.items()}
        return vars(self) | {"values": values}


class Loop:
    """Trains `algorithm` in `run`, from the folder's saved state if it has one.

    `header` is the `args` and `hparams` of every record. The caller must have claimed `run`.
    `splits` may replace DomainBed's.
    """

    def __init__(
        self,
        algorithm: Any,
        feed: Feed,
        plan: Plan,
        run: RunFolder,
        header: Record,
        splits: Sequence[Split] = (),
    ) -> None:
        self.algorithm, self.plan, self.run = algorithm.to(feed.device), plan, run
        self.method = algorithm if isinstance(algorithm, Method) else None
        if method := self.method:
            feed = with_activations(feed, type(method), method.backbone, method.settings)
            if method.first_trained_block(method.backbone, method.settings):
                self.plan = plan = replace(plan, augment_validation=False)  # so that it is stored
        self.feed, self.schedule = feed, Schedule(plan, feed, splits)
        self.history, self._unscored = History(run, header, plan.patience), _Unscored()
        if state := self.history.resume(["data", "algorithm", "random"], ["unscored", "header"]):
            self._unscored = _Unscored(**state.get("unscored", {}))
            check_same_images(state["data"], feed.digest, run)
            restore(algorithm, state["algorithm"], feed.device, lambda: next(self._updates(0)))
            restore_random(state["random"], feed.device)
        elif self.method:
            # A user's method may still override it under its earlier name.
            getattr(self.method, "study", self.method.fit_before_training)(self.schedule)

    @property
    def next_step(self) -> int:
        scored = self.history.records[-1]["step"] + 1 if self.history.records else 0
        return scored + self._unscored.steps

    def train(
        self,
        on_step: Callable[[int], object] = lambda steps_done: None,
        on_checkpoint: Callable[[Record], object] = lambda record: None,
        until: int | None = None,
    ) -> bool:
        """Train, and return True at the end. Pause at the first checkpoint from step `until` on."""
        if not self._take_steps(on_step, on_checkpoint, until):
            return False
        if self.next_step < self.plan.steps:
            self.history.mark_stopped()
        trained = [p for p in self.algorithm.parameters() if p.requires_grad]
        if self.method:
            trained = self.method.trained_parameters()
            self.history.store_best(self.method, self.method.settings, self.feed.sizes)
            if not self.history.predictions:  # an older checkpoint's best came without them
                self._predict_with_best(self.method.model)
        self.history.finish(sum(parameter.numel() for parameter in trained))
        return True

    def _take_steps(
        self,
        on_step: Callable[[int], object],
        on_checkpoint: Callable[[Record], object],
        until: int | None,
    ) -> bool:
        if self.history.reason_to_stop():
            return True
        # Another launcher may have brought the job this far already.
        if until is not None and self.history.records and self._is_paused(until):
            return False
        saved = time.perf_counter()
        check_every = 1 if self.feed.device.type == "cpu" else _STEPS_BETWEEN_CHECKS
        for step, update in enumerate(self._updates(self.next_step), self.next_step):
            self._unscored.add(update)
            if step % check_every == 0 or self.plan.is_checkpoint(step):
                for name, series in self._unscored.values.items():
                    check_finite(_stack(series[-check_every:]), f"by step {step}, the {name}")
            seconds = time.perf_counter() - saved
            if self.plan.is_checkpoint(step) or seconds >= _SECONDS_BETWEEN_SAVES:
                self._unscored.seconds += seconds
                if self.plan.is_checkpoint(step):
                    on_checkpoint(self._score(step, self._unscored.means()))
                    self._unscored = _Unscored()
                self._save()
                saved = time.perf_counter()
            on_step(step + 1)
            if self.plan.is_checkpoint(step):
                if self.history.reason_to_stop():
                    break
                if until is not None and self._is_paused(until):
                    return False
        return True

    def _is_paused(self, until: int) -> bool:
        return until <= self.history.records[-1]["step"] < self.plan.steps - 1

    def _updates(self, start: int) -> Iterator[Mapping[str, Any]]:
        if start == self.plan.steps:
            return
        size = self.plan.batch_size
        unlabeled: Iterable[Any] = repeat(None)
        if self.plan.adapts:
            batches = self.feed.batches(self.schedule.unlabeled(start))
            unlabeled = (list(x.split(size)) for x, _ in batches)
        labeled = self.feed.batches(self.schedule.labeled(start))
        for step, ((x, y), extra) in enumerate(zip(labeled, unlabeled, strict=False), start):
            minibatches = list(zip(x.split(size), y.split(size), strict=True))
            values = self.algorithm.update(minibatches, extra)
            if self.method and (step in STEPS_TO_CHECK or self.plan.is_checkpoint(step)):
                check_stored_model(self.method, x)
            yield values

    def _predict_with_best(self, model: Classifier) -> None:
        last = copy.deepcopy(model.state_dict())
        model.load_state_dict(self.history.best)
        self.history.predictions = flattened(self._predict(select(self.history.records)["step"]))
        model.load_state_dict(last)

    def _predict(self, step: int) -> dict[str, Predictions]:
        self.algorithm.eval()
        found = {
            key: predictions(self.algorithm.predict, self.feed.batches(requests))
            for key, requests in self.schedule.scoring(step)
        }
        self.algorithm.train()
        return found

    def _score(self, step: int, means: dict[str, float]) -> Record:
        scores = self._predict(step)
        place = {"step": step, "epoch": step / self.schedule.steps_per_epoch}
        memory = {"mem_gb": torch.cuda.max_memory_allocated() / 2**30}
        tensors = self.method.model.state_dict() if self.method else {}
        return self.history.add(place | memory | means | scores, tensors)

    def _save(self) -> None:
        states = {"algorithm": capture(self.algorithm), "random": capture_random(self.feed.device)}
        unscored = {"unscored": self._unscored.as_plain_data()} if self._unscored.steps else {}
        header = {} if self.history.records else {"header": self.history.header}
        self.history.save({"data": self.feed.digest, **states, **unscored, **header})


def _stack(series: list[Any]) -> Tensor:
    if all(isinstance(value, Tensor) for value in series):
        return torch.stack(series).detach().cpu().double()
    return torch.tensor([float(value) for value in series], dtype=torch.float64)
