"""Successive halving: at a few set steps, the worse half of a search's draws stops.

A halving is decided only when every draw that is still in the search has reached its step, and
only from their records up to that step. So it does not depend on the order of the jobs, on a
killed worker, or on the number of launchers.
"""

import math
from collections import defaultdict
from collections.abc import Iterable, Mapping
from contextlib import suppress
from pathlib import Path

from ..errors import InputError
from ..runs.folder import DIVERGED, HALVED, STOPPED_KEY, RunFolder
from ..runs.integrity import fault_in_records
from ..runs.records import validation_accuracy
from .jobs import JOB_FILE, Job

_SHARES = (1 / 8, 1 / 4, 1 / 2)  # of a run's steps

Search = dict[Path, Job]  # the draws of one algorithm, dataset, test domain and trial


def rungs_of(steps: int, checkpoint_freq: int) -> list[int]:
    """Return the steps at which jobs are compared: the first checkpoint from each share on."""
    found = {
        math.ceil((steps - 1) * share / checkpoint_freq) * checkpoint_freq for share in _SHARES
    }
    return sorted(step for step in found if 0 < step < steps - 1)


def searches(jobs: Iterable[tuple[Path, Job]]) -> dict[str, Search]:
    """Group the jobs that halving compares with each other."""
    found: dict[str, Search] = defaultdict(dict)
    for folder, job in jobs:
        if job.rungs:
            about = [job.args[key] for key in ("dataset", "algorithm", "test_envs", "trial_seed")]
            found[ascii([folder.parent, *about])][folder] = job
    return found


def check_same_draws(planned: Iterable[Job]) -> None:
    """Raise if a search would gain or lose draws after it has begun."""
    asked = searches((job.folder, job) for job in planned)
    for key, search in _stored_searches(f for own in asked.values() for f in own).items():
        count, wanted = _size(search), len(asked.get(key, ()))
        has_begun = any(RunFolder(folder).has_begun for folder in search)
        if wanted and (wanted < count or (wanted > count and has_begun)):
            raise InputError(
                f"{min(search).parent} has halving with {count} draws, and its decisions would "
                f"change with {wanted}: set n_hparams to {count}, or choose a new --out"
            )


def next_steps(jobs: Mapping[str, Job]) -> dict[str, int | None]:
    """Return the jobs that can run now, each with the step to pause at. Mark those that stop."""
    steps: dict[str, int | None] = {folder: None for folder, job in jobs.items() if not job.rungs}
    for search in _stored_searches(Path(f) for f, job in jobs.items() if job.rungs).values():
        if len(search) == _size(search) and any(str(folder) in jobs for folder in search):
            steps |= {str(f): step for f, step in _advance(search).items() if str(f) in jobs}
    return steps


def _stored_searches(folders: Iterable[Path]) -> dict[str, Search]:
    """Return the searches that lie beside these jobs. A launcher may know only some of a search."""
    jobs = []
    for parent in {folder.parent for folder in folders}:
        for file in parent.glob(f"*/{JOB_FILE}"):
            with suppress(InputError):  # its search then lacks a draw, and waits
                jobs.append((file.parent, Job.read(file.parent)))
    return searches(jobs)


def _size(search: Search) -> int:
    return max(len(search), *(job.n_draws for job in search.values()))


def _advance(search: Search) -> dict[Path, int | None]:
    alive, steps = list(search), dict[Path, int | None]()
    for step in search[alive[0]].rungs:
        scores = {folder: _score(RunFolder(folder), step) for folder in alive}
        behind = [folder for folder in alive if scores[folder] is None]
        steps |= dict.fromkeys(behind, step)
        # A draw that diverged has lost by its own settings. Any other failure is an accident.
        if not all((folder / DIVERGED).exists() for folder in behind):
            return steps
        ranks = {
            f: (-s, search[f].args["hparams_seed"]) for f, s in scores.items() if s is not None
        }
        ranked, half = sorted(ranks, key=ranks.__getitem__), math.ceil(len(alive) / 2)
        for folder in ranked[half:]:
            steps[folder] = None
            if not RunFolder(folder).is_done:
                (folder / HALVED).touch()
        if not (alive := ranked[:half]):
            break
    return steps | dict.fromkeys(alive)


def _score(run: RunFolder, step: int) -> float | None:
    """Return the best validation accuracy up to `step`, or None if those records are not whole."""
    is_done = run.is_done  # asked first, because another launcher may finish the job meanwhile
    records, problem = run.scan_records()
    if problem or not records or (is_done and fault_in_records(records)):
        return None
    if records[-1]["step"] < step and STOPPED_KEY not in records[-1]:
        return None
    return max(validation_accuracy(record) for record in records if record["step"] <= step)
