"""The package's one training loop, for anything with DomainBed's `update` and `predict`."""

import json
import re
import time
from collections import defaultdict
from collections.abc import Callable, Iterable, Iterator, Mapping
from itertools import repeat
from typing import Any

import numpy as np
import torch
from torch import Tensor

from ..config import DOMAINS_KEY, REVISION_KEY, Settings
from ..data.feeds import Batch, Feed, ImageFeed
from ..errors import InputError
from ..methods.base import Method
from ..methods.linear_probe import LinearProbe
from .features import FeatureFeed
from .guards import check_finite
from .plan import Plan, Schedule
from .run_folder import Record, RunFolder
from .state import capture, capture_random, restore, restore_random

# Reading a loss waits for an accelerator, so there it is read only this often.
_STEPS_BETWEEN_CHECKS = 50


class Loop:
    """Trains `algorithm` in `run`, from the folder's last checkpoint if it has one.

    `header` is the `args` and `hparams` of every record. The caller must have claimed `run`.
    """

    def __init__(
        self, algorithm: Any, feed: Feed, plan: Plan, run: RunFolder, header: Record
    ) -> None:
        self.algorithm, self.plan, self.run = algorithm.to(feed.device), plan, run
        if isinstance(algorithm, LinearProbe) and isinstance(feed, ImageFeed):
            feed = FeatureFeed(feed, algorithm.backbone, algorithm.settings)
        self.feed, self.schedule = feed, Schedule(plan, feed)
        self.header = json.loads(json.dumps(header))  # as it stood before the algorithm ran
        self.records: list[Record] = []
        self.best: dict[str, Tensor] = {}
        if checkpoint := run.read_checkpoint():
            self._resume(checkpoint)
        elif isinstance(algorithm, Method):
            algorithm.study(self.schedule)

    @property
    def next_step(self) -> int:
        return self.records[-1]["step"] + 1 if self.records else 0

    def train(
        self,
        on_step: Callable[[int], object] = lambda steps_done: None,
        on_checkpoint: Callable[[Record], object] = lambda record: None,
    ) -> None:
        """Take the remaining steps, and store the selected model if it is one of ours."""
        values: dict[str, list[Any]] = defaultdict(list)
        began = time.perf_counter()
        check_every = 1 if self.feed.device.type == "cpu" else _STEPS_BETWEEN_CHECKS
        for step, update in enumerate(self._updates(self.next_step), self.next_step):
            for name, value in update.items():
                values[name].append(value)
            if step % check_every == 0 or self.plan.is_checkpoint(step):
                for name, series in values.items():
                    check_finite(_stack(series[-check_every:]), f"by step {step}, the {name}")
            if self.plan.is_checkpoint(step):
                means = {name: _stack(series).mean().item() for name, series in values.items()}
                means["step_time"] = (time.perf_counter() - began) / (step + 1 - self.next_step)
                on_checkpoint(self._score(step, means))
                self._save()
                values.clear()
                began = time.perf_counter()
            on_step(step + 1)
        if isinstance(self.algorithm, Method):
            self.run.write_model(
                self.best,
                select(self.records),
                classes=self.algorithm.model.classes,
                domains=list(self.feed.sizes),
                settings=self.algorithm.settings,
                identity=self.algorithm.backbone.identity,
            )

    def _updates(self, start: int) -> Iterator[Mapping[str, Any]]:
        if start == self.plan.steps:
            return
        size = self.plan.batch_size
        unlabeled: Iterable[Any] = repeat(None)
        if self.plan.adapts:
            batches = self.feed.batches(self.schedule.unlabeled(start))
            unlabeled = (list(x.split(size)) for x, _ in batches)
        labeled = self.feed.batches(self.schedule.labeled(start))
        for (x, y), extra in zip(labeled, unlabeled, strict=False):
            yield self.algorithm.update(list(zip(x.split(size), y.split(size), strict=True)), extra)

    def _score(self, step: int, means: dict[str, float]) -> Record:
        self.algorithm.eval()
        scores = {
            key: accuracy(self.algorithm.predict, self.feed.batches(requests))
            for key, requests in self.schedule.scoring(step)
        }
        self.algorithm.train()
        record = {
            "step": step,
            "epoch": step / self.schedule.steps_per_epoch,
            "mem_gb": torch.cuda.max_memory_allocated() / 2**30,
            **means,
            **scores,
            **self.header,
        }
        self.records.append(record)
        if isinstance(self.algorithm, Method) and select(self.records) is record:
            trained = self.algorithm.model.state_dict()
            self.best = {name: tensor.to("cpu", copy=True) for name, tensor in trained.items()}
        return record

    def _save(self) -> None:
        # The checkpoint comes first and holds the records, so the two can't fall out of step.
        self.run.write_checkpoint(
            {
                "records": self.records,
                "best": self.best,
                "data": self.feed.digest,
                "algorithm": capture(self.algorithm),
                "random": capture_random(self.feed.device),
            }
        )
        self.run.write_records(self.records)

    def _resume(self, checkpoint: dict[str, Any]) -> None:
        check_same_run(checkpoint.get("header") or checkpoint["records"][0], self.header, self.run)
        if checkpoint["data"] != self.feed.digest:
            raise _images_changed(self.run)
        state = checkpoint["algorithm"]
        restore(self.algorithm, state, self.feed.device, step=lambda: next(self._updates(0)))
        restore_random(checkpoint["random"], self.feed.device)
        self.records, self.best = checkpoint["records"], checkpoint["best"]
        self.run.write_records(self.records)


def validation_accuracy(record: Record) -> float:
    """The mean over the source domains' `out` splits."""
    tests = record["args"]["test_envs"]
    # A real client that was away at a checkpoint has no score there.
    scored = sorted(int(key[3:-8]) for key in record if re.fullmatch(r"env\d+_out_acc", key))
    return float(np.mean([record[f"env{i}_out_acc"] for i in scored if i not in tests]))


def select(records: Iterable[Record]) -> Record:
    """Training-domain selection. Of equals the first is taken, as in DomainBed."""
    return max(records, key=validation_accuracy)


def check_same_run(record: Record, header: Record, run: RunFolder) -> None:
    """Refuse to go on with a run that was begun otherwise.

    Its folders may have moved, the backbone's too: the weights' fingerprint is compared instead.
    """
    defaults = Settings().model_dump()  # for settings that are newer than the run
    before, now = (defaults | r.get("args", {}) | r.get("hparams", {}) for r in (record, header))
    free = {"output_dir", "data_dir", "backbone", DOMAINS_KEY, REVISION_KEY}
    for key in sorted((before.keys() | now.keys()) - free):
        if before.get(key) != now.get(key):
            if key == "data_digest" and key in before:
                raise _images_changed(run)
            raise InputError(
                f"{run.path} holds another run ({key} is {before.get(key)!r} there and "
                f"{now.get(key)!r} here): choose a new folder"
            )


def _images_changed(run: RunFolder) -> InputError:
    return InputError(
        f"the images have changed since the run in {run.path} began: "
        "put them back, or start again in a new folder"
    )


@torch.no_grad()
def accuracy(predict: Callable[[Tensor], Tensor], batches: Iterable[Batch]) -> float:
    hits, peaks = [], []
    for x, y in batches:
        logits = predict(x)
        hits.append((logits[:, 0] > 0 if logits.shape[1] == 1 else logits.argmax(1)) == y)
        peaks.append(logits.abs().max())
    check_finite(torch.stack(peaks), "a prediction")
    return int(torch.cat(hits).sum()) / sum(map(len, hits))


def _stack(series: list[Any]) -> Tensor:
    if all(isinstance(value, Tensor) for value in series):
        return torch.stack(series).detach().cpu().double()
    return torch.tensor([float(value) for value in series], dtype=torch.float64)
