"""Reads every run under a folder, and gives the reason for each run that is skipped."""

import os
from collections import defaultdict
from collections.abc import Iterator, Sequence
from contextlib import suppress
from dataclasses import dataclass, replace
from functools import cached_property
from itertools import count, takewhile
from pathlib import Path
from typing import Any

from ..config import DOMAINS_KEY
from ..data.listing import check_depth
from ..errors import ERROR_START, NOT_FINITE, InputError
from ..runs.folder import AUTO, DONE, RECORDS, STOPPED_KEY, Record, RunFolder
from ..runs.identity import FILES_KEY, SIZES_KEY, SPLIT_KEY
from ..runs.integrity import cut_short, fault_in_records
from ..runs.official_splits import TEST_ROWS_KEY, merge_test_rows
from ..sweep.jobs import Job, is_job


@dataclass(frozen=True, eq=False)
class Run:
    folder: Path
    records: list[Record]  # with one number for each domain, as `merge_test_rows` gives them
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
    def by_stock_train(self) -> bool:
        """Return whether DomainBed's own loop ran it. Our launchers score no training images."""
        scored = (f"env{i}_in_acc" in self.records[0] for i in range(self.n_domains))
        return FILES_KEY not in self.args and all(scored)

    @property
    def has_own_splits(self) -> bool:
        """Return whether `fit` split it by class and group. Its test domains are scored whole."""
        return SPLIT_KEY in self.args

    @property
    def stopped_by(self) -> str | None:
        return self.records[-1].get(STOPPED_KEY)

    @property
    def scored_domains(self) -> list[int]:
        tests = self.args["test_envs"]
        if len(tests) > 1 and not (self.is_federated or self.scores_several):
            return []
        return self.args.get("asked_envs") or tests

    @property
    def test_rows(self) -> dict[int, int]:
        return self.args.get(TEST_ROWS_KEY, {})

    @property
    def seen_domains(self) -> list[int]:
        """Return the source domains that have images which are only scored."""
        tests = self.args["test_envs"]
        scored = self.test_rows or (() if tests else range(self.n_domains))
        return [i for i in scored if i not in tests]

    def scored_splits(self, domain: int) -> list[str]:
        """Return the names under which the predictions of the domain's score are stored."""
        if (rows := self.test_rows.get(domain)) is not None:
            return [f"env{rows}_in", f"env{rows}_out"][: 1 if self.has_own_splits else 2]
        number = domain
        for rows in sorted(self.test_rows.values()):  # they count among the stored numbers
            number += rows <= number
        return [f"env{number}_{'in' if domain in self.args['test_envs'] else 'out'}"]

    def domain_counts(self, key: str) -> list[int] | None:
        """Return a count for each domain, if the run has recorded it."""
        counts = self.records[-1]["args"].get(key)
        return counts if counts and len(counts) == self.n_domains else None

    @property
    def validation_sizes(self) -> list[int] | None:
        return self.domain_counts(SIZES_KEY)

    @property
    def smallest_training_split(self) -> int | None:
        """Return the size of the smallest `in` split, which DomainBed's `epoch` is based on."""
        last = self.records[-1]
        if not last.get("epoch") or "batch_size" not in self.hparams:
            return self.args.get("smallest_training_split")
        return round(last["step"] / last["epoch"] * self.hparams["batch_size"])

    @cached_property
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

    @property
    def diverged(self) -> bool:
        return NOT_FINITE in self.reason


class _Unusable(Exception):
    """A run that gives no score. The text is the reason."""


def read_runs(*sweeps: Path) -> tuple[list[Run], list[SkippedRun]]:
    runs, skipped, seen = [], [], set[str]()
    for sweep in sweeps:
        if not sweep.is_dir():
            raise InputError(f"there is no folder {sweep}")
        folders = list(_run_folders(sweep, seen))
        if not folders and not holds_runs(sweep):
            raise InputError(f"{sweep} holds no runs: pass the output folder of a sweep")
        for folder in folders:
            records, broken = RunFolder(folder).scan_records()
            with suppress(KeyError):  # a missing accuracy is named below
                records = merge_test_rows(records) if records else []
            try:
                runs.append(_checked(Run(folder, records), broken))
            except _Unusable as cause:
                skipped.append(_skipped(folder, str(cause), records))
    short = cut_short({run.folder: run.records[-1] for run in runs})
    skipped += [
        SkippedRun(r.folder, short[r.folder], r.records, r.args) for r in runs if r.folder in short
    ]
    return list(_with_roles([run for run in runs if run.folder not in short])), skipped


def holds_runs(sweep: Path) -> bool:
    return any(_run_folders(sweep, set()))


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
        if run.is_federated or count <= 1 or selects:
            yield run
        if not run.is_federated and count > 1 and (not selects or run.n_domains == count + 1):
            yield replace(run, scores_several=True)


def _checked(run: Run, broken: str | None) -> Run:
    folder, records = run.folder, run.records
    if (folder / AUTO).exists():
        raise _Unusable("another protocol: csvpt auto made it, and its card has its scores")
    if not (folder / DONE).exists():
        stopped = f"unfinished at step {records[-1]['step']}" if records else "not begun"
        raise _Unusable(_failure(folder) or broken or stopped)
    if broken or not records:
        raise _Unusable(broken or f"damaged: {RECORDS} is missing or empty")
    if fault := fault_in_records(records):
        raise _Unusable(fault)
    tests, count = run.args["test_envs"], run.n_domains
    if not (tests or run.is_federated or run.test_rows) or not set(tests) < set(range(count)):
        raise _Unusable(f"no score: its test_envs are {tests}, with {count} domains")
    if not (tests or run.test_rows) and run.hparams.get("patience"):
        raise _Unusable("no score: patience used its held-out images, and it has no test images")
    needed = [f"env{i}_out_acc" for i in range(count)] + [f"env{i}_in_acc" for i in tests]
    for record in records if tests else records[-1:]:
        if lacking := [key for key in needed if not isinstance(record.get(key), int | float)]:
            if run.has_own_splits and lacking[0].endswith("_out_acc"):
                raise _Unusable("no score: a domain had too few images or groups to hold any out")
            raise _Unusable(f"damaged: step {record['step']} has no {lacking[0]}")
    return run


def _failure(folder: Path) -> str | None:
    path = folder / "err.txt"
    log = path.read_text(encoding="utf-8", errors="replace").strip() if path.exists() else ""
    last = log.rpartition("\n")[2]
    has_failed = "Traceback" in log or last.startswith(ERROR_START)
    return f"failed: {last.removeprefix(ERROR_START)}" if has_failed else None


def _skipped(folder: Path, reason: str, records: Sequence[Record]) -> SkippedRun:
    records = () if (folder / AUTO).exists() else records
    try:
        job = Job.read(folder)
    except InputError:
        return SkippedRun(folder, reason, records, records[0]["args"] if records else None)
    return SkippedRun(folder, f"{reason} ({job})", records, job.args)
