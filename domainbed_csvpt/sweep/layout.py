"""Puts planned jobs into a sweep folder that may hold some of them, never beside unlike ones."""

import json
from collections import defaultdict
from collections.abc import Sequence
from contextlib import suppress
from pathlib import Path
from typing import Any

from ..backbones import canonical_name
from ..errors import InputError
from ..methods.registry import all_methods
from ..methods.settings import configure, ignored, kept_defaults
from ..runs.folder import RECORDS, RunFolder
from ..runs.records import refuse_unlike
from .jobs import JOB_FILE, Job, is_job

_ALIKE = (
    "steps",
    "rounds",
    "halving",
    "checkpoint_freq",
    "holdout_fraction",
    "task",
    "uda_holdout_fraction",
)


def place(jobs: Sequence[Job]) -> list[Job]:
    """`jobs`, each pointed at the folder where it was begun, if it was. This writes nothing.

    DomainBed names a folder by all its job's arguments, so the same job with its data folder
    spelt otherwise would run twice.
    """
    found = {
        folder: earlier
        for point in {job.folder.parent for job in jobs}
        for folder in filter(is_job, point.glob("*"))
        if (earlier := _earlier_job(folder)) is not None
    }
    kept = {earlier.args["algorithm"]: earlier.kept for earlier in found.values() if earlier.kept}
    jobs = [job.model_copy(update={"kept": kept.get(job.args["algorithm"], {})}) for job in jobs]
    points: dict[Path, dict[tuple[str, str], Job]] = defaultdict(dict)
    for job in jobs:  # the jobs of one algorithm and dataset are alike
        points[job.folder.parent].setdefault((job.args["algorithm"], job.args["dataset"]), job)
    begun: dict[str, Path] = {}
    for folder, earlier in sorted(found.items()):
        _refuse_unlike(earlier, list(points[folder.parent].values()), folder)
        begun[_identity(earlier)] = folder
    placed = []
    for job in jobs:
        folder = begun.get(_identity(job), job.folder) if begun else job.folder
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
                args |= {key: job.args[key] for key in {"data_dir", "output_dir"} & {*args}}
            job.model_copy(update={"args": args}).write()
    return [job.folder for job in jobs]


def _identity(job: Job) -> str:
    """The same at every point of a grid that differs only in what the algorithm ignores."""
    keys = ("dataset", "algorithm", "hparams_seed", "trial_seed", "test_envs")
    conditions = _conditions(job)
    # Numbers as floats, since a file may spell the same one as 0 or as 0.0.
    given = json.loads(
        json.dumps({k: v for k, v in conditions.items() if v is not None}), parse_int=float
    )
    return json.dumps([[job.args[key] for key in keys], given], sort_keys=True)


def _earlier_job(folder: Path) -> Job | None:
    if (folder / JOB_FILE).exists():
        return Job.read(folder)
    with suppress(OSError, ValueError, KeyError), (folder / RECORDS).open("rb") as records:
        first = json.loads(records.readline())
        kept = kept_defaults(first["args"]["algorithm"], first["hparams"])
        return Job(args=first["args"], directory="", kept=kept)
    return None  # a stock launcher made the folder, and its job recorded nothing


def _refuse_unlike(earlier: Job, planned: Sequence[Job], folder: Path) -> None:
    same_algorithm = [job for job in planned if job.args["algorithm"] == earlier.args["algorithm"]]
    same_dataset = [job for job in same_algorithm if job.args["dataset"] == earlier.args["dataset"]]
    if earlier.kind != planned[0].kind:
        raise InputError(f"{folder.parent} holds another kind of run: choose a new --out")
    job = (same_dataset or same_algorithm or planned)[0]
    digests = {
        j.data_digest for j in (earlier, *planned) if j.args["dataset"] == earlier.args["dataset"]
    }
    before, now = _conditions(earlier), _conditions(job)
    if not same_dataset:  # each algorithm and dataset has settings of its own
        before, now = (
            {k: c.get(k) for k in (*_ALIKE, "backbone", "image_size")} for c in (before, now)
        )
    refuse_unlike(
        before, now, f"{folder.parent} holds jobs with other settings", "choose a new --out"
    )
    if len(digests - {None}) > 1:
        raise InputError(
            f"{folder.parent} holds jobs on other images of {earlier.args['dataset']}: "
            "choose a new --out"
        )


def _conditions(job: Job) -> dict[str, Any]:
    given = job.given
    if method := all_methods().get(job.args["algorithm"]):
        defaults = configure(method, {}, federated=job.kind == "federated").recorded()
        drawn = method.search if job.kind == "domainbed" else ()
        # A default may be spelt out or not.
        given = {key: value for key, value in defaults.items() if key not in drawn} | given
        unheeded = ignored(method, given, federated=job.kind == "federated")
        given = {key: value for key, value in given.items() if key not in unheeded}
    if isinstance(given.get("backbone"), str):
        given["backbone"] = canonical_name(given["backbone"])
    return given | {key: job.args.get(key) for key in _ALIKE}
