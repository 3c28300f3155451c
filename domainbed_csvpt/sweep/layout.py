"""Places planned jobs in a sweep folder, and checks that they agree with the jobs already there."""

import io
import json
from collections import defaultdict
from collections.abc import Collection, Iterable, Sequence
from contextlib import redirect_stdout, suppress
from pathlib import Path
from typing import Any

from ..backbones import canonical_name
from ..errors import InputError
from ..methods.registry import all_methods
from ..methods.settings import configure, earlier_defaults, ignored
from ..runs.folder import RECORDS, RunFolder
from ..runs.identity import CODE_KEY, check_equal, check_identity, has_identity, recorded_values
from .execution import find_kind
from .jobs import JOB_FILE, Job, is_job

# All the jobs in one folder must agree on these arguments.
_SHARED_ARGUMENTS = (
    *("steps", "rounds", "halving", "checkpoint_freq"),
    *("holdout_fraction", "task", "uda_holdout_fraction"),
)
# Jobs that agree on these have the same identity, which is therefore computed once.
_IDENTITY_INPUTS = ("algorithm", "dataset", "data_dir", "backbone", "image_size", "skip_unreadable")


def place(jobs: Sequence[Job]) -> list[Job]:
    """Return `jobs`, each with the folder where it was begun, if there is one. Nothing is written.

    DomainBed names a folder by all of its job's arguments, so the same job with another path to
    its data would otherwise run twice.
    """
    found = {f: job for f in neighbours(jobs) if (job := _stored_job(f)) is not None}
    kept = {stored.args["algorithm"]: stored.kept for stored in found.values() if stored.kept}
    jobs = [job.model_copy(update={"kept": kept.get(job.args["algorithm"], {})}) for job in jobs]
    points: dict[Path, dict[tuple[str, str], Job]] = defaultdict(dict)
    for job in jobs:  # the jobs of one algorithm and dataset have the same settings
        points[job.folder.parent].setdefault((job.args["algorithm"], job.args["dataset"]), job)
    begun: dict[str, Path] = {}
    for folder, stored in found.items():
        _check_settings(stored, list(points[folder.parent].values()), folder)
        begun[_job_key(stored)] = folder
    placed = []
    for job in jobs:
        folder = begun.get(_job_key(job), job.folder) if begun else job.folder
        moved = {} if folder == job.folder else {"output_dir": str(folder)}
        placed.append(job.model_copy(update={"args": job.args | moved}))
    return placed


def moved(jobs: Sequence[Job]) -> dict[Path, Job]:
    """Find the jobs that were launched before with another path to their data.

    Return each one by its new folder, and with the folder that it had then.
    """

    def key(job: Job) -> str:
        args = {name: job.args.get(name) for name in jobs[0].args}
        return json.dumps(args | {"data_dir": None, "output_dir": None}, sort_keys=True)

    others = {*neighbours(jobs)} - {job.folder for job in jobs}
    begun = {key(job): f for f in others if (job := _stored_job(f)) is not None}
    return {
        job.folder: job.model_copy(update={"args": job.args | {"output_dir": str(folder)}})
        for job in jobs
        if (folder := begun.get(key(job)))
    }


def with_data_in(data_dir: Path, folders: Iterable[Path]) -> list[Job]:
    """Return the stored jobs, changed to read their datasets from `data_dir`."""
    if not data_dir.is_dir():
        raise InputError(f"there is no folder {data_dir}")
    jobs = {folder: Job.read(folder) for folder in folders if (folder / JOB_FILE).exists()}
    for folder, job in jobs.items():
        job.args |= {"output_dir": str(folder), "data_dir": str(data_dir.absolute())}
        if job.dataset_folder is not None:
            job.dataset_folder = str(data_dir.absolute() / Path(job.dataset_folder).name)
    return list(jobs.values())


def neighbours(jobs: Iterable[Job]) -> list[Path]:
    """Return the job folders that exist in the folders where `jobs` belong."""
    parents = {job.folder.parent for job in jobs}
    return sorted(folder for parent in parents for folder in parent.glob("*") if is_job(folder))


def write(jobs: Sequence[Job]) -> list[Path]:
    """Write each unfinished job's arguments. A job that has begun keeps those it began with."""
    for job in jobs:
        if not RunFolder(job.folder).is_done:
            args = job.args
            if (job.folder / JOB_FILE).exists() and (job.folder / RECORDS).exists():
                args = Job.read(job.folder).args
                args |= {key: job.args[key] for key in {"data_dir", "output_dir"} & {*args}}
            job.model_copy(update={"args": args}).write()
    return [job.folder for job in jobs]


def check_unchanged(
    folders: Iterable[Path], algorithms: Collection[str] = (), planned: Iterable[Job] = ()
) -> None:
    """Raise if the images, names, backbone or source code have changed since a job recorded them.

    Source code is compared only for `algorithms`, if any are given. A dataset is read from the
    place where the `planned` jobs have it, and else from where it was.
    """
    by_dataset, current = {job.args["dataset"]: job for job in planned}, dict[str, Any]()
    for folder in folders:
        records, _ = RunFolder(folder).scan_records()
        if not (records and has_identity(stored := recorded_values(records[-1]))):
            continue
        if algorithms and stored["algorithm"] not in algorithms:
            stored.pop(CODE_KEY, None)
        if (key := json.dumps([stored.get(name) for name in _IDENTITY_INPUTS])) not in current:
            current[key] = _current_values(folder, by_dataset.get(stored["dataset"]))
        check_identity(stored, current[key], folder)


def _current_values(folder: Path, planned: Job | None) -> dict[str, Any]:
    """Return what the job in `folder` would record if it began now, as far as that is known."""
    # Finished jobs need neither their data nor their method. Any other job names what it lacks.
    with suppress(InputError, OSError, RuntimeError), redirect_stdout(io.StringIO()):
        if (job := _stored_job(folder)) is None:
            return {}
        if planned is not None:
            job.dataset_folder, job.directory = planned.dataset_folder, planned.directory
            job.args["data_dir"] = planned.args.get("data_dir")
        kind = find_kind(job.kind)
        with job.in_directory():
            return recorded_values(kind.header(job))
    return {}


def _job_key(job: Job) -> str:
    """Return a key that is equal at grid points which differ only in ignored settings."""
    keys = ("dataset", "algorithm", "hparams_seed", "trial_seed", "test_envs")
    conditions = {key: value for key, value in _conditions(job).items() if value is not None}
    # A file may write the same number as 0 or as 0.0.
    given = json.loads(json.dumps(conditions), parse_int=float)
    return json.dumps([[job.args[key] for key in keys], given], sort_keys=True)


def _stored_job(folder: Path) -> Job | None:
    """Return the job in `folder`. A stock launcher writes no job.json, so its records are read."""
    if (folder / JOB_FILE).exists():
        return Job.read(folder)
    for record in RunFolder(folder).scan_records()[0][:1]:
        kept = earlier_defaults(record["args"]["algorithm"], record["hparams"])
        return Job(args=record["args"], directory="", kept=kept)
    return None


def _check_settings(stored: Job, planned: Sequence[Job], folder: Path) -> None:
    algorithm, dataset = stored.args["algorithm"], stored.args["dataset"]
    remedy = "choose a new --out"
    if stored.kind != planned[0].kind:
        raise InputError(f"{folder.parent} holds another kind of run: {remedy}")
    same_algorithm = [job for job in planned if job.args["algorithm"] == algorithm]
    same_both = [job for job in same_algorithm if job.args["dataset"] == dataset]
    before, now = _conditions(stored), _conditions((same_both or same_algorithm or planned)[0])
    if not same_both:  # each algorithm and dataset has settings of its own
        keys = (*_SHARED_ARGUMENTS, "backbone", "image_size")
        before, now = ({key: side.get(key) for key in keys} for side in (before, now))
    problem = f"{folder.parent} holds jobs with other settings"
    check_equal(before, now, problem=problem, remedy=remedy)
    digests = {job.data_digest for job in planned if job.args["dataset"] == dataset} - {None}
    if digests and stored.data_digest not in (None, *digests):
        raise InputError(f"{folder.parent} holds jobs on other images of {dataset}: {remedy}")


def _conditions(job: Job) -> dict[str, Any]:
    """Return the job's settings with their defaults, but for those that are drawn or ignored."""
    given, federated = job.given, job.kind == "federated"
    if method := all_methods().get(job.args["algorithm"]):
        defaults = configure(method, {}, federated=federated).recorded()
        drawn = method.search if job.kind == "domainbed" else ()
        given = {key: value for key, value in defaults.items() if key not in drawn} | given
        unused = ignored(method, given, federated=federated)
        given = {key: value for key, value in given.items() if key not in unused}
    if isinstance(given.get("backbone"), str):
        given["backbone"] = canonical_name(given["backbone"])
    return given | {key: job.args.get(key) for key in _SHARED_ARGUMENTS}
