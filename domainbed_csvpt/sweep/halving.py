"""Successive halving: at a few set steps, the worse half of a search's settings stops.

Every job reaches a step before any is judged there, and only on its records up to that step. So
the choices are the same in whatever order jobs finish, and however often the sweep is resumed.
"""

import math
from collections import defaultdict
from collections.abc import Iterator, Mapping
from pathlib import Path

from ..runs.folder import HALVED, STOPPED_KEY, RunFolder
from ..runs.records import validation_accuracy
from .jobs import Job

_SHARES = (1 / 8, 1 / 4, 1 / 2)  # of a run's steps


def rungs_of(steps: int, checkpoint_freq: int) -> list[int]:
    """Return the steps at which jobs are compared: the first checkpoint from each share on."""
    found = {
        math.ceil((steps - 1) * share / checkpoint_freq) * checkpoint_freq for share in _SHARES
    }
    return sorted(step for step in found if 0 < step < steps - 1)


def waiting(jobs: Mapping[str, Job], rung: int) -> Iterator[tuple[str, int]]:
    """Yield each job that has not reached its rung of that number, with the rung's step."""
    for folder, job in jobs.items():
        run = RunFolder(Path(folder))
        if rung < len(job.rungs) and not (run.is_done or run.is_halved):
            records = run.scan_records()[0]
            if not records or records[-1]["step"] < job.rungs[rung]:
                yield folder, job.rungs[rung]


def halve(jobs: Mapping[str, Job], rung: int) -> None:
    """Stop the worse half of each search. A job that failed before the rung is not ranked."""
    searches = defaultdict(list)
    for folder, job in jobs.items():
        run = RunFolder(Path(folder))
        if rung < len(job.rungs) and (records := run.scan_records()[0]):
            step, last = job.rungs[rung], records[-1]
            # A job that stopped early still competes with its best score.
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
