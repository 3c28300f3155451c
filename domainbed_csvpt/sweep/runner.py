"""Hands unfinished jobs to an engine, shows their progress and reports their failures."""

from collections.abc import Sequence
from contextlib import closing, suppress
from pathlib import Path

from ..config import unknown
from ..errors import InputError, RunError
from ..training.run_folder import RECORDS, RunFolder
from . import on_local, on_ray, on_slurm
from .engine import EngineStarter, Outcome, Task
from .jobs import JOB_FILE, Job
from .progress import Progress

ENGINES: dict[str, EngineStarter] = {
    "csvpt": on_local.start,
    "ray": on_ray.start,
    "slurm": on_slurm.start,
}


def job_folders(sweep: Path) -> list[Path]:
    if not sweep.is_dir():
        raise InputError(f"there is no folder {sweep}")
    if (sweep / JOB_FILE).exists():
        return [sweep.absolute()]
    # The jobs of a grid lie one level down, in a folder for each point.
    found = [*sweep.absolute().glob("*"), *sweep.absolute().glob("*=*/*")]
    folders = sorted(filter(is_job, found))
    if not folders:
        raise InputError(f"{sweep} holds no jobs: pass the --output_dir of a sweep")
    return folders


def find_launcher(name: str) -> EngineStarter:
    if name not in ENGINES:
        raise InputError(unknown("launcher", name, ENGINES))
    return ENGINES[name]


def run_jobs(folders: Sequence[Path], launcher: str, function: str) -> None:
    """Return once every job is done, by this runner or by another; else list the failures."""
    start = find_launcher(launcher)
    jobs: dict[str, Job] = {}
    failures: list[Outcome] = []
    for folder in folders:
        if not RunFolder(folder).is_done:
            try:
                jobs[str(folder)] = Job.read(folder)
            except InputError as error:
                failures.append(Outcome(str(folder), "failed", str(error)))
    if jobs:
        failures += _run(jobs, start, function)
    if failures:
        lines = [f"{len(failures)} of {len(folders)} jobs failed:"]
        for failure in sorted(failures, key=lambda outcome: outcome.folder):
            job = f" ({jobs[failure.folder]})" if failure.folder in jobs else ""
            lines.append(f"  {failure.folder}{job}: {failure.cause}")
        raise RunError("\n".join(lines))


def _run(jobs: dict[str, Job], start: EngineStarter, function: str) -> list[Outcome]:
    # Like jobs follow each other, so that a worker keeps its backbone and its features.
    keys = ("hparams", "dataset", "algorithm")
    left = sorted(jobs, key=lambda folder: [jobs[folder].args[key] or "" for key in keys])
    failures: list[Outcome] = []
    with start() as engine, closing(Progress(left)) as progress:
        # Jobs that another runner has are passed over at first, and then waited for.
        for wait in (False, True):
            for outcomes in engine([Task(function, folder, wait) for folder in left]):
                for outcome in outcomes:
                    if outcome.state != "busy":
                        left.remove(outcome.folder)
                    if outcome.state == "failed":
                        failures.append(outcome)
                progress.show(left, len(failures))
            if not left:
                break
    return failures


def is_federated(folder: Path) -> bool:
    with suppress(InputError):
        return Job.read(folder).args.get("kind") == "federated"
    return False


def is_job(folder: Path) -> bool:
    named_by_domainbed = len(folder.name) == 32 and set(folder.name) <= set("0123456789abcdef")
    has_files = (folder / JOB_FILE).exists() or (folder / RECORDS).exists()
    return folder.is_dir() and (named_by_domainbed or has_files)
