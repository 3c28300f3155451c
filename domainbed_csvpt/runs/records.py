"""Keeps a run's records and checkpoint, and selects its best checkpoint."""

import json
import math
import re
from collections.abc import Collection, Iterable, Mapping
from functools import cache
from typing import Any

import numpy as np
from safetensors.torch import save
from torch import Tensor

from ..errors import InputError
from ..files import write_whole
from ..methods.base import Method
from .costs import Meter, write_costs
from .folder import CHECKPOINT, STOPPED_KEY, Record, RunFolder
from .identity import SIZES_KEY, check_same_run
from .predictions import PREDICTIONS, Predictions, flattened


def validation_accuracy(record: Record) -> float:
    """Return the mean accuracy over the source domains' `out` splits."""
    tests = record["args"]["test_envs"]
    # A Flower client that was offline at a checkpoint has no score there.
    values = [record[key] for i, key in _validation_keys(tuple(record)) if i not in tests]
    # It rounds as DomainBed's `np.mean` does.
    return float(np.add.reduce(values)) / len(values) if values else math.nan


@cache
def _validation_keys(keys: tuple[str, ...]) -> list[tuple[int, str]]:
    return sorted((int(key[3:-8]), key) for key in keys if re.fullmatch(r"env\d+_out_acc", key))


def select(records: Iterable[Record]) -> Record:
    """Return the record with the best validation accuracy. The first wins a tie, as in DomainBed.

    If the run has no validation images, return the last record.
    """
    return max(records, key=lambda r: r["step"] if _holds_none_out(r) else validation_accuracy(r))


def _holds_none_out(record: Record) -> bool:
    return record["args"].get("holdout_fraction") == 0


class History:
    """Holds the records so far and the best one's tensors. `header` is their args and hparams."""

    def __init__(self, run: RunFolder, header: Record, patience: int | None) -> None:
        self.run, self.header = run, json.loads(json.dumps(header))  # before any step changes it
        self.records: list[Record] = []
        self.best: dict[str, Tensor] = {}
        self.predictions: dict[str, Tensor] = {}
        self._patience, self._meter = patience or math.inf, Meter()

    def add(self, measures: Record, tensors: Mapping[str, Tensor]) -> Record:
        """Add a record and return it. A measure that is `Predictions` is recorded as accuracy."""
        scored = {key: found for key, found in measures.items() if isinstance(found, Predictions)}
        accuracies = {key: found.accuracy() for key, found in scored.items()}
        self.records.append(record := measures | accuracies | self.header)
        if sizes := [len(p.labels) for key, p in scored.items() if key.endswith("_out_acc")]:
            record["args"] = record["args"] | {SIZES_KEY: sizes}
        if select(self.records) is record:
            self.best = {name: tensor.to("cpu", copy=True) for name, tensor in tensors.items()}
            self.predictions = flattened(scored)
        return record

    def reason_to_stop(self) -> str | None:
        if not self.records:
            return None
        since_best = len(self.records) - 1 - self.records.index(select(self.records))
        if since_best >= self._patience:
            return "patience"
        return "halving" if self.run.is_halved else None

    def mark_stopped(self) -> None:
        self.records[-1][STOPPED_KEY] = self.reason_to_stop()
        self.run.write_records(self.records)

    def save(self, state: dict[str, Any]) -> None:
        own = {"predictions": self.predictions, "costs": self._meter.read()}
        # The checkpoint is written first and holds the records, so the two always agree.
        self.run.write_checkpoint({"records": self.records, "best": self.best, **own, **state})
        self.run.write_records(self.records)

    def resume(
        self, entries: Collection[str], optional: Collection[str] = ()
    ) -> dict[str, Any] | None:
        """Return the last saved `state`, if any. Raise if it lacks an entry or has another."""
        if (state := self.run.read_checkpoint()) is None:
            return None
        if earlier := state.get("header") or next(reversed(state.get("records", ())), None):
            check_same_run(earlier, self.header, self.run)
        # Older checkpoints lack these two.
        self.predictions = state.pop("predictions", {})
        self._meter = Meter(state.pop("costs", None))
        found = state.keys() - {"format", *optional}
        check_entries(found, {"records", "best", *entries}, CHECKPOINT)
        self.records, self.best = state["records"], state["best"]
        self.run.write_records(self.records)
        return state

    def finish(self, trained_parameters: int) -> None:
        if self.predictions:
            write_whole(self.run.path / PREDICTIONS, save(self.predictions))
        write_costs(self.run.path, {"trained_parameters": trained_parameters, **self._meter.read()})

    def store_best(self, method: Method, settings: Any, domains: Collection[str]) -> None:
        description = {
            "algorithm": self.header["args"]["algorithm"],
            "step": select(self.records)["step"],
            "classes": method.model.classes,
            "domains": list(domains),
            "hparams": settings.recorded(),
        }
        self.run.write_model(self.best, description | method.backbone.identity)


def check_entries(found: Collection[str], expected: Collection[str], where: str) -> None:
    """Raise if the checkpoint's keys differ from the expected ones."""
    for verb, names in (("lacks", {*expected} - {*found}), ("has", {*found} - {*expected})):
        if names:
            raise InputError(
                f"{where} {verb} {', '.join(sorted(names))}, unlike this method's code: resume "
                f"with the code that began the run, or delete {CHECKPOINT} and results.jsonl to "
                "start it again"
            )
