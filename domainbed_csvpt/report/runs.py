"""Reads every run under a folder, and says of each that does not count why not."""

import json
import math
import os
from collections.abc import Iterator
from dataclasses import dataclass
from itertools import count, takewhile
from pathlib import Path
from typing import Any

from pydantic import BaseModel, ValidationError

from ..config import DOMAINS_KEY
from ..errors import InputError
from ..runs.folder import DONE, RECORDS, Record
from ..sweep.jobs import Job, is_job


class _Args(BaseModel, strict=True):
    dataset: str
    algorithm: str
    test_envs: list[int]
    hparams_seed: int
    trial_seed: int


class _Record(BaseModel, strict=True):
    step: int
    args: _Args
    hparams: dict[str, Any]


@dataclass(frozen=True, eq=False)
class Run:
    folder: Path
    records: list[Record]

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
    def n_domains(self) -> int:
        if self.is_federated:
            return len(self.hparams[DOMAINS_KEY])
        return len(list(takewhile(lambda i: f"env{i}_out_acc" in self.records[0], count())))


@dataclass(frozen=True)
class LeftOut:
    folder: Path
    reason: str


class _Unusable(Exception):
    pass


def read_runs(sweep: Path) -> tuple[list[Run], list[LeftOut]]:
    if not sweep.is_dir():
        raise InputError(f"there is no folder {sweep}")
    runs, left_out = [], []
    for folder in _run_folders(sweep):
        try:
            runs.append(_read(folder))
        except _Unusable as cause:
            left_out.append(LeftOut(folder, f"{cause}{_job_note(folder)}"))
    if not runs and not left_out:
        raise InputError(f"{sweep} holds no runs: pass the output folder of a sweep")
    return runs, left_out


def _run_folders(sweep: Path) -> Iterator[Path]:
    for parent, folders, files in os.walk(sweep, followlinks=True):
        folders[:] = sorted(name for name in folders if not name.startswith((".", "__MACOSX")))
        if is_job(Path(parent)) or (not folders and {"err.txt", DONE} & set(files)):
            yield Path(parent)


def _read(folder: Path) -> Run:
    path, records, broken = folder / RECORDS, [], None
    for number, line in enumerate(path.read_bytes().splitlines() if path.exists() else [], 1):
        try:
            if line.strip():
                _Record.model_validate(record := json.loads(line))
                records.append(record)
        except ValidationError:
            broken = f"damaged: line {number} of {RECORDS} is no DomainBed record"
        except ValueError:
            broken = f"half-written: line {number} of {RECORDS} is incomplete"
    if not (folder / DONE).exists():
        stopped = f"unfinished at step {records[-1]['step']}" if records else "not begun"
        raise _Unusable(_failure(folder) or broken or stopped)
    if broken or not records:
        raise _Unusable(broken or f"damaged: {RECORDS} is missing or empty")
    _check(run := Run(folder, records))
    return run


def _check(run: Run) -> None:
    tests, steps = run.args["test_envs"], [record["step"] for record in run.records]
    if steps != sorted(set(steps)):
        raise _Unusable(f"damaged: {RECORDS} holds the records of more than one run")
    if steps[-1] + 1 < (run.args.get("steps") or 0):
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


def _job_note(folder: Path) -> str:
    try:
        return f" ({Job.read(folder)})"
    except InputError:
        return ""
