"""Successive halving: at a few set steps, the poorer half of a search's settings stops.

Every job reaches a step before any is judged there, and only on its records up to that step. So
the choices are the same in whatever order jobs finish, and however often the sweep is resumed.
"""

import math
from collections import defaultdict
from collections.abc import Iterator, Mapping
from contextlib import suppress
from pathlib import Path

from ..errors import InputError
from ..runs.folder import HALVED, Record, RunFolder
from ..runs.records import STOPPED_KEY, validation_accuracy
from .jobs import Job

_SHARES = (1 / 8, 1 / 4, 1 / 2)  # of a run's steps


def rungs_of(steps: int, checkpoint_freq: int) -> list[int]:
    """The first checkpoint at or after each share, short of the last step."""
    found = {
        math.ceil((steps - 1) * share / checkpoint_freq) * checkpoint_freq for share in _SHARES
    }
    return sorted(step for step in found if 0 < step < steps - 1)


def waiting(jobs: Mapping[str, Job], rung: int) -> Iterator[tuple[str, int]]:
    """The jobs that have yet to reach their rung of that number, and its step."""
    for folder, job in jobs.items():
        run = RunFolder(Path(folder))
        if rung < len(job.rungs) and not (run.is_done or run.is_halved):
            records = _records(run)
            if not records or records[-1]["step"] < job.rungs[rung]:
                yield folder, job.rungs[rung]


def halve(jobs: Mapping[str, Job], rung: int) -> None:
    """Mark the poorer half of each search. A job that failed before the rung has no place."""
    searches = defaultdict(list)
    for folder, job in jobs.items():
        run = RunFolder(Path(folder))
        if rung < len(job.rungs) and (records := _records(run)):
            step, last = job.rungs[rung], records[-1]
            # One that ran out of patience still competes with its best.
            if last["step"] >= step or last.get(STOPPED_KEY) == "patience":
                score = max(validation_accuracy(r) for r in records if r["step"] <= step)
                about = (
                    job.args[key] for key in ("dataset", "algorithm", "test_envs", "trial_seed")
                )
                searches[run.path.parent, ascii([*about])].append(
                    (-score, job.args["hparams_seed"], run)
                )
    for ranked in searches.values():
        ranked.sort(key=lambda entry: entry[:2])
        for *_, run in ranked[math.ceil(len(ranked) / 2) :]:
            if not run.is_done:
                (run.path / HALVED).touch()


def _records(run: RunFolder) -> list[Record]:
    with suppress(InputError):  # it has not begun, or its checkpoint will write them again
        return run.read_records()
    return []
