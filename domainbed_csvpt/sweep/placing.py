"""Puts planned jobs into a sweep folder that may hold some of them, never beside unlike ones."""

import json
from collections.abc import Sequence
from contextlib import suppress
from pathlib import Path
from typing import Any

from ..backbones import canonical_name
from ..config import Settings
from ..errors import InputError
from ..methods import METHODS
from ..training.run_folder import RECORDS, RunFolder
from .jobs import JOB_FILE, Job
from .runner import is_job

_ALIKE = ("steps", "checkpoint_freq", "holdout_fraction", "task", "uda_holdout_fraction")


def place(jobs: Sequence[Job]) -> list[Job]:
    """`jobs`, each pointed at the folder where it was begun, if it was. This writes nothing.

    DomainBed names a folder by all its job's arguments, so the same job with its data folder
    spelt otherwise would run twice.
    """
    begun: dict[tuple[object, ...], Path] = {}
    for point in dict.fromkeys(job.folder.parent for job in jobs):
        planned = [job for job in jobs if job.folder.parent == point]
        for folder in sorted(filter(is_job, point.glob("*"))):
            if (earlier := _earlier_job(folder)) is not None:
                _refuse_unlike(earlier, planned, folder)
                begun[point, *_identity(earlier)] = folder
    placed = []
    for job in jobs:
        folder = begun.get((job.folder.parent, *_identity(job)), job.folder)
        moved = {} if folder == job.folder else {"output_dir": str(folder)}
        placed.append(job.model_copy(update={"args": job.args | moved}))
    return placed


def write(jobs: Sequence[Job]) -> list[Path]:
    """Give each unfinished job its arguments. One that has begun keeps those it began with."""
    for job in jobs:
        if not RunFolder(job.folder).is_done:
            args = job.args
            if (job.folder / JOB_FILE).exists() and (job.folder / RECORDS).exists():
                args = Job.read(job.folder).args
                args |= {key: job.args[key] for key in ("data_dir", "output_dir")}
            job.model_copy(update={"args": args}).write()
    return [job.folder for job in jobs]


def _identity(job: Job) -> list[object]:
    keys = ("dataset", "algorithm", "hparams_seed", "trial_seed")
    return [*(job.args[key] for key in keys), tuple(job.args["test_envs"])]


def _earlier_job(folder: Path) -> Job | None:
    if (folder / JOB_FILE).exists():
        return Job.read(folder)
    with suppress(OSError, ValueError, KeyError), (folder / RECORDS).open("rb") as records:
        return Job(args=json.loads(records.readline())["args"], directory="")
    return None  # a stock launcher made the folder, and its job recorded nothing


def _refuse_unlike(earlier: Job, planned: Sequence[Job], folder: Path) -> None:
    same_algorithm = [job for job in planned if job.args["algorithm"] == earlier.args["algorithm"]]
    same_dataset = [job for job in same_algorithm if job.args["dataset"] == earlier.args["dataset"]]
    if "kind" in earlier.args:
        raise InputError(f"{folder.parent} holds another kind of run: choose a new --out")
    job = (same_dataset or same_algorithm or planned)[0]
    digests = {
        j.data_digest for j in (earlier, *planned) if j.args["dataset"] == earlier.args["dataset"]
    }
    before, now = _conditions(earlier), _conditions(job)
    # Each algorithm and dataset has settings of its own, so only their shared ones are compared.
    keys = before.keys() | now.keys() if same_dataset else {*_ALIKE, "backbone", "image_size"}
    for key in sorted(keys):
        if before.get(key) != now.get(key):
            there, here = (
                repr(c[key]) if c.get(key) is not None else "unset" for c in (before, now)
            )
            raise InputError(
                f"{folder.parent} holds jobs with other settings ({key} is {there} there and "
                f"{here} here): choose a new --out"
            )
    if len(digests - {None}) > 1:
        raise InputError(
            f"{folder.parent} holds jobs on other images of {earlier.args['dataset']}: "
            "choose a new --out"
        )


def _conditions(job: Job) -> dict[str, Any]:
    given = json.loads(job.args.get("hparams") or "{}")
    if job.args["algorithm"] in METHODS:
        defaults = Settings().for_algorithm(job.args["algorithm"]).model_dump(exclude={"lr"})
        given = defaults | given  # a default may be spelt out or not
    if isinstance(given.get("backbone"), str):
        given["backbone"] = canonical_name(given["backbone"])
    return given | {key: job.args.get(key) for key in _ALIKE}
