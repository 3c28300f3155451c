"""Decides whether a run that is marked as done is complete. Reports and launchers both ask here."""

import json
import math
from collections import defaultdict
from collections.abc import Mapping, Sequence
from contextlib import suppress
from itertools import pairwise
from pathlib import Path
from typing import Any

from ..config import ALGORITHM_KEY
from ..errors import NOT_FINITE, InputError
from .folder import DESCRIPTION, DROPPED_KEY, PLAN_KEY, RECORDS, STOPPED_KEY, Record, RunFolder


def finished_records(run: RunFolder) -> list[Record]:
    """Return the records of a run that is marked as done. Raise if a file is damaged."""
    records = run.read_records()
    if fault := fault_in_records(records):
        raise InputError(f"the run in {run.path} is {fault}: {run.remedy()}")
    if "data_digest" in records[-1]["args"] or ALGORITHM_KEY in records[-1]["hparams"]:
        _check_model(run)
    return records


def holds_model_alone(run: RunFolder) -> bool:
    """Return whether `adapt` or `save` wrote the folder. Only training gives a model a `step`."""
    with suppress(OSError, ValueError, TypeError):
        return not run.has_begun and "step" not in json.loads((run.path / DESCRIPTION).read_bytes())
    return False


def fault_in_records(records: Sequence[Record]) -> str | None:
    """Return the reason why these are not the records of one whole run, or None."""
    steps, length = [record["step"] for record in records], planned_length(records[-1])
    if steps != sorted(set(steps)):
        return f"damaged: {RECORDS} holds the records of more than one run"
    if steps[-1] + 1 < (length or 0) and STOPPED_KEY not in records[-1]:
        return f"damaged: {RECORDS} ends at step {steps[-1]} of {length}"
    if missing := sorted({*_checkpoints(records[-1], steps)} - {*steps}):
        return f"damaged: {RECORDS} lacks step {missing[0]}"
    for record in records:
        broken = [k for k, v in record.items() if isinstance(v, float) and not math.isfinite(v)]
        # A real client may be faulty on its own, and the server goes on without it.
        dropped = () if "clients" in record["args"] else record.get(DROPPED_KEY, ())
        broken += ["an update" for update in dropped if update["cause"].endswith(NOT_FINITE)]
        if broken:
            return f"failed: {broken[0]} {NOT_FINITE} at step {record['step']}"
    return None


def cut_short(last_records: Mapping[Path, Record]) -> dict[Path, str]:
    """Return the fault of each run of unknown length that ends before others of its kind."""
    groups: dict[str, dict[Path, int]] = defaultdict(dict)
    for folder, record in last_records.items():
        if not planned_length(record) and STOPPED_KEY not in record:
            kind = [record["args"].get(key) for key in ("dataset", "algorithm", "hparams")]
            groups[ascii([folder.parent, *kind])][folder] = record["step"]
    return {
        folder: f"damaged: {RECORDS} ends at step {step} of {longest + 1}"
        for ends in groups.values()
        for longest in [max(ends.values())]
        for folder, step in ends.items()
        if step < longest
    }


def planned_length(record: Record) -> int | None:
    """Return the run's steps or rounds. A stock algorithm may not have recorded them."""
    return record["args"].get("rounds") or _planned(record, "steps") or _total_steps(record)


def _planned(record: Record, key: str) -> Any:
    return record["args"].get(key) or record["args"].get(PLAN_KEY, {}).get(key)


def _total_steps(record: Record) -> int | None:
    return record["hparams"].get("total_steps") if ALGORITHM_KEY in record["hparams"] else None


def _checkpoints(record: Record, steps: Sequence[int]) -> range:
    """Return the steps before the last that the run must have scored."""
    end, every = steps[-1], _planned(record, "checkpoint_freq")
    if not every:  # the last step may come early, so only the others tell how far apart they are
        if len(steps) < 3:
            return range(0)
        end, every = steps[-2], min(after - before for before, after in pairwise(steps[:-1]))
    if "rounds" in record["args"]:
        return range(every - 1, end, every)
    return range(0 if record["hparams"].get("score_step_0", True) else every, end, every)


def _check_model(run: RunFolder) -> None:
    try:
        json.loads((run.path / DESCRIPTION).read_bytes())["classes"]
    except (FileNotFoundError, ValueError, KeyError, TypeError) as error:
        raise run.damaged(DESCRIPTION, "it is missing or unreadable") from error
    run.read_tensors()
