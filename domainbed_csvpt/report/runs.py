"""Reads every run under a folder, and gives the reason for each run that is skipped."""

import math
import os
from collections import defaultdict
from collections.abc import Iterator, Sequence
from dataclasses import dataclass, replace
from itertools import count, takewhile
from pathlib import Path
from typing import Any

from ..config import DOMAINS_KEY
from ..data.listing import check_depth
from ..errors import InputError
from ..runs.folder import AUTO, DONE, RECORDS, STOPPED_KEY, Record, RunFolder
from ..runs.identity import SIZES_KEY
from ..sweep.jobs import Job, is_job


@dataclass(frozen=True, eq=False)
class Run:
    folder: Path
    records: list[Record]
    # For a run with several test domains: True if it is scored on each of them, and False if it
    # only serves leave-one-out selection.
    scores_several: bool = False

    @property
    def args(self) -> dict[str, Any]:
        return self.records[0]["args"]

    @property
    def hparams(self) -> dict[str, Any]:
        return self.records[0]["hparams"]

    @property
    def is_federated(self) -> bool:
        return "rounds" in self.args

    @property
    def stopped_by(self) -> str | None:
        return self.records[-1].get(STOPPED_KEY)

    @property
    def scored_domains(self) -> list[int]:
        tests = self.args["test_envs"]
        if len(tests) > 1 and not (self.is_federated or self.scores_several):
            return []
        return self.args.get("asked_envs") or tests or list(range(self.n_domains))

    @property
    def validation_sizes(self) -> list[int] | None:
        sizes = self.records[-1]["args"].get(SIZES_KEY)
        return sizes if sizes and len(sizes) == self.n_domains else None

    @property
    def smallest_training_split(self) -> int | None:
        """Return the size of the smallest `in` split, which DomainBed's `epoch` is based on."""
        last = self.records[-1]
        if not last.get("epoch") or "batch_size" not in self.hparams:
            return self.args.get("smallest_training_split")
        return round(last["step"] / last["epoch"] * self.hparams["batch_size"])

    @property
    def n_domains(self) -> int:
        if self.is_federated:
            return len(self.hparams[DOMAINS_KEY])
        return len(list(takewhile(lambda i: f"env{i}_out_acc" in self.records[0], count())))


@dataclass(frozen=True)
class SkippedRun:
    folder: Path
    reason: str
    records: Sequence[Record] = ()  # of an unfinished run
    args: dict[str, Any] | None = None  # where they are known


class _Unusable(Exception):
    records: Sequence[Record] = ()


def read_runs(*sweeps: Path) -> tuple[list[Run], list[SkippedRun]]:
    runs, skipped, seen = [], [], set[str]()
    for sweep in sweeps:
        if not sweep.is_dir():
            raise InputError(f"there is no folder {sweep}")
        folders = list(_run_folders(sweep, seen))
        if not folders and not any(_run_folders(sweep, set())):
            raise InputError(f"{sweep} holds no runs: pass the output folder of a sweep")
        for folder in folders:
            try:
                runs.append(_read(folder))
            except _Unusable as cause:
                skipped.append(_skipped(folder, cause))
    return list(_with_roles(runs)), skipped


def _run_folders(sweep: Path, seen: set[str]) -> Iterator[Path]:
    for parent, folders, files in os.walk(sweep, followlinks=True):
        if (real := os.path.realpath(parent)) in seen:  # through a link
            folders.clear()
            continue
        seen.add(real)
        check_depth(parent, len(Path(parent).parts) - len(sweep.parts))
        folders[:] = sorted(name for name in folders if not name.startswith((".", "__MACOSX")))
        if is_job(Path(parent)) or (not folders and {"err.txt", DONE} & set(files)):
            yield Path(parent)


def _with_roles(runs: Sequence[Run]) -> Iterator[Run]:
    """Set `scores_several`. Stock `sweep` leaves out pairs of domains only for selection."""
    left_out: dict[tuple[str, str], set[tuple[int, ...]]] = defaultdict(set)
    for run in runs:
        left_out[run.args["dataset"], run.args["algorithm"]].add(tuple(run.args["test_envs"]))
    for run in runs:
        count = len(run.args["test_envs"])
        sizes = [len(tests) for tests in left_out[run.args["dataset"], run.args["algorithm"]]]
        selects = count == 2 and 1 in sizes and sizes.count(2) > 1
        if run.is_federated or count == 1 or selects:
            yield run
        if not run.is_federated and count > 1 and (not selects or run.n_domains == count + 1):
            yield replace(run, scores_several=True)


def _read(folder: Path) -> Run:
    if (folder / AUTO).exists():
        raise _Unusable("another protocol: csvpt auto made it, and its card has its scores")
    records, broken = RunFolder(folder).scan_records()
    if not (folder / DONE).exists():
        stopped = f"unfinished at step {records[-1]['step']}" if records else "not begun"
        cause = _Unusable(_failure(folder) or broken or stopped)
        cause.records = records
        raise cause
    if broken or not records:
        raise _Unusable(broken or f"damaged: {RECORDS} is missing or empty")
    _check(run := Run(folder, records))
    return run


def _check(run: Run) -> None:
    tests, steps = run.args["test_envs"], [record["step"] for record in run.records]
    if steps != sorted(set(steps)):
        raise _Unusable(f"damaged: {RECORDS} holds the records of more than one run")
    if steps[-1] + 1 < (run.args.get("steps") or 0) and not run.stopped_by:
        raise _Unusable(f"half-written: its records end at step {steps[-1]} of {run.args['steps']}")
    if not (tests or run.is_federated) or not set(tests) < set(range(run.n_domains)):
        raise _Unusable(f"no score: its test_envs are {tests}, with {run.n_domains} domains")
    needed = [f"env{i}_out_acc" for i in range(run.n_domains)] + [f"env{i}_in_acc" for i in tests]
    for record in run.records if tests else run.records[-1:]:
        for key, value in record.items():
            if isinstance(value, float) and not math.isfinite(value):
                raise _Unusable(f"failed: {key} is not finite at step {record['step']}")
        if lacking := [key for key in needed if not isinstance(record.get(key), int | float)]:
            raise _Unusable(f"damaged: step {record['step']} has no {lacking[0]}")


def _failure(folder: Path) -> str | None:
    path = folder / "err.txt"
    log = path.read_text(encoding="utf-8", errors="replace") if path.exists() else ""
    return f"failed: {log.strip().splitlines()[-1]}" if "Traceback" in log else None


def _skipped(folder: Path, cause: _Unusable) -> SkippedRun:
    try:
        job = Job.read(folder)
    except InputError:
        args = cause.records[0]["args"] if cause.records else None
        return SkippedRun(folder, str(cause), cause.records, args)
    return SkippedRun(folder, f"{cause} ({job})", cause.records, job.args)
