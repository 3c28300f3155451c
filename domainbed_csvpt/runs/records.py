"""A run's records: which is the best, and whether a stored run is the one that is asked for."""

import json
import math
import re
from collections.abc import Collection, Iterable, Mapping
from contextlib import suppress
from typing import Any

import numpy as np
from safetensors.torch import save
from torch import Tensor

from ..config import DOMAINS_KEY, REVISION_KEY
from ..errors import InputError
from ..files import write_whole
from ..methods.base import Method
from ..methods.registry import all_methods
from ..methods.settings import configure, kept_defaults
from .costs import Meter, write_costs
from .folder import CHECKPOINT, STOPPED_KEY, Record, RunFolder
from .integrity import finished_records
from .predictions import PREDICTIONS, Predictions, flattened

# Folders may move, the backbone's too: the weights' fingerprint is compared instead.
_FREE = {"output_dir", "data_dir", "backbone", "pinned", "asked_envs", DOMAINS_KEY, REVISION_KEY}


def validation_accuracy(record: Record) -> float:
    """The mean over the source domains' `out` splits."""
    tests = record["args"]["test_envs"]
    # A real client that was away at a checkpoint has no score there.
    scored = sorted(int(key[3:-8]) for key in record if re.fullmatch(r"env\d+_out_acc", key))
    return float(np.mean([record[f"env{i}_out_acc"] for i in scored if i not in tests]))


def select(records: Iterable[Record]) -> Record:
    """Training-domain selection. Of equals the first is taken, as in DomainBed.

    Of a run that holds no images out, the last is taken.
    """
    return max(records, key=lambda r: r["step"] if _holds_none_out(r) else validation_accuracy(r))


def _holds_none_out(record: Record) -> bool:
    return record["args"].get("holdout_fraction") == 0


class History:
    """The records so far, and the best one's tensors. `header` is each one's args and hparams."""

    def __init__(self, run: RunFolder, header: Record) -> None:
        self.run, self.header = run, json.loads(json.dumps(header))  # before any step changes it
        self.records: list[Record] = []
        self.best: dict[str, Tensor] = {}
        self.predictions: dict[str, Tensor] = {}
        self._meter = Meter()

    def add(self, measures: Record, tensors: Mapping[str, Tensor]) -> Record:
        """A measure may be `Predictions`, whose accuracy is then recorded."""
        scored = {key: found for key, found in measures.items() if isinstance(found, Predictions)}
        accuracies = {key: found.accuracy() for key, found in scored.items()}
        self.records.append(record := measures | accuracies | self.header)
        if select(self.records) is record:
            self.best = {name: tensor.to("cpu", copy=True) for name, tensor in tensors.items()}
            self.predictions = flattened(scored)
        return record

    def reason_to_stop(self) -> str | None:
        if not self.records:
            return None
        since_best = len(self.records) - 1 - self.records.index(select(self.records))
        if since_best >= (self.header["hparams"].get("patience") or math.inf):
            return "patience"
        return "halving" if self.run.is_halved else None

    def mark_stopped(self) -> None:
        self.records[-1][STOPPED_KEY] = self.reason_to_stop()
        self.run.write_records(self.records)

    def save(self, state: dict[str, Any]) -> None:
        own = {"predictions": self.predictions, "costs": self._meter.read()}
        # The checkpoint comes first and holds the records, so the two can't fall out of step.
        self.run.write_checkpoint({"records": self.records, "best": self.best, **own, **state})
        self.run.write_records(self.records)

    def resume(self, entries: Collection[str]) -> dict[str, Any] | None:
        """The last `state` that was saved, which must have exactly these entries."""
        if (state := self.run.read_checkpoint()) is None:
            return None
        if earlier := state.get("header") or next(iter(state.get("records", ())), None):
            check_same_run(earlier, self.header, self.run)
        # Older checkpoints lack these two.
        self.predictions, self._meter = (
            state.pop("predictions", {}),
            Meter(state.pop("costs", None)),
        )
        check_entries(state.keys() - {"format"}, {"records", "best", *entries}, CHECKPOINT)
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
    """Or a counter that was renamed would start again from zero."""
    for verb, names in (("lacks", {*expected} - {*found}), ("has", {*found} - {*expected})):
        if names:
            raise InputError(
                f"{where} {verb} {', '.join(sorted(names))}, unlike this method's code: resume "
                f"with the code that began the run, or delete {CHECKPOINT} and results.jsonl to "
                "start it again"
            )


def refuse_unlike(there: Mapping[str, Any], here: Mapping[str, Any], what: str, mend: str) -> None:
    for key in sorted({*there, *here}):
        if there.get(key) != here.get(key):
            values = [
                "unset" if side.get(key) is None else repr(side[key]) for side in (there, here)
            ]
            raise InputError(f"{what} ({key} is {values[0]} there and {values[1]} here): {mend}")


def as_begun(algorithm: str, given: Mapping[str, Any], run: RunFolder) -> dict[str, Any]:
    """`given`, over the defaults that have changed since `run` was begun."""
    if kept_defaults(algorithm, {}):
        with suppress(InputError, OSError, LookupError):  # it is new, or is refused later
            state = {} if run.is_done else run.read_checkpoint() or {}
            first = (state.get("records") or [state.get("header")])[0] or run.read_records()[0]
            return kept_defaults(algorithm, first["hparams"]) | dict(given)
    return dict(given)


def check_same_run(record: Record, header: Record, run: RunFolder) -> None:
    """Refuse to go on with a run that was begun otherwise."""
    # For settings that are newer than the run.
    method = all_methods().get(header["args"]["algorithm"], Method)
    defaults = configure(method, {}).recorded()
    there, here = (
        {k: v for k, v in (defaults | r["args"] | r["hparams"]).items() if k not in _FREE}
        for r in (record, header)
    )
    before, now = (side.pop("data_digest", None) for side in (there, here))
    refuse_unlike(there, here, f"{run.path} holds another run", "choose a new folder")
    check_same_images(before, now, run)


def is_finished(run: RunFolder, header: Record) -> bool:
    """Also refuses a folder that holds what another run left."""
    if run.is_done:
        check_same_run(finished_records(run)[0], header, run)
    else:
        run.refuse_foreign()
    return run.is_done


def check_same_images(before: object, now: object, run: RunFolder) -> None:
    if before != now:
        raise InputError(
            f"the images have changed since the run in {run.path} began: "
            "put them back, or start again in a new folder"
        )
