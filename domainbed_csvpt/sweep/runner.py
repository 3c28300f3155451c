"""Defines the base class of sweeps, and runs their jobs on an engine."""

import shlex
from abc import ABC, abstractmethod
from collections.abc import Mapping, Sequence
from contextlib import closing, nullcontext, suppress
from pathlib import Path

from ..config import unknown
from ..errors import InputError, RunError
from ..methods.registry import registered
from ..runs.folder import Record, RunFolder
from ..runs.integrity import cut_short, finished_records
from . import halving, layout
from .engines import local, on_ray, on_slurm
from .engines.base import Engine, EngineStarter, JobCall, JobResult
from .execution import find_kind
from .jobs import Job
from .progress import Progress
from .spec import SweepFile

ENGINES: dict[str, EngineStarter] = {
    "csvpt": local.start,
    "ray": on_ray.start,
    "slurm": on_slurm.start,
}


class Sweep(ABC):
    """The base class of each kind of sweep. It plans and checks its jobs, and writes nothing."""

    def __init__(self, spec: SweepFile, data_dir: Path | None, out: Path) -> None:
        self.spec, self.data_dir, self.out = spec, data_dir, out
        self.jobs = layout.place(self.plan())
        halving.check_same_draws(self.jobs)
        layout.check_unchanged(layout.neighbours(self.jobs), spec.algorithms, self.jobs)

    @abstractmethod
    def plan(self) -> list[Job]:
        """Return the jobs. Raise any error that would stop one of them at its start."""

    @abstractmethod
    def describe(self) -> str:
        """Return the text that a dry run prints."""

    @staticmethod
    def header(job: Job) -> Record:
        """Return the `args` and `hparams` that the job would record if it began now."""
        return {"args": {}, "hparams": {}}

    @staticmethod
    def train(job: Job, run: RunFolder, until: int | None) -> bool:
        """Train to the first checkpoint at or after step `until`. Return whether the job ended."""
        raise NotImplementedError

    def run(self, launcher: str) -> None:
        run_jobs(layout.write(self.jobs), launcher)
        rules = self.spec.selection if "last" in self.spec.selection else ()
        out = shlex.join([str(self.out), *(w for rule in rules for w in ("--selection", rule))])
        print(f"All {len(self.jobs)} jobs are done. For the tables: csvpt report {out}")

    @property
    def unfinished(self) -> list[Job]:
        return [job for job in self.jobs if not RunFolder(job.folder).is_done]


def find_launcher(name: str) -> EngineStarter:
    if name not in ENGINES:
        raise InputError(unknown("launcher", name, ENGINES))
    return ENGINES[name]


def run_jobs(folders: Sequence[Path], launcher: str) -> None:
    """Run the jobs until all are done, here or by another runner. Raise if any have failed."""
    start = find_launcher(launcher)
    jobs: dict[str, Job] = {}
    failures: list[JobResult] = []
    ends: dict[Path, Record] = {}
    for folder in folders:
        run = RunFolder(folder)
        try:
            with suppress(InputError) if run.is_done else nullcontext():
                jobs[str(folder)] = Job.read(folder)
            if run.is_done:
                ends[folder] = finished_records(run)[-1]
        except InputError as error:
            failures.append(JobResult(str(folder), "failed", str(error)))
    for folder, fault in cut_short(ends).items():
        failures.append(JobResult(str(folder), "failed", f"{fault}: {RunFolder(folder).remedy()}"))

    def unfinished() -> dict[str, Job]:
        failed = {failure.folder for failure in failures}
        return {f: j for f, j in jobs.items() if f not in failed and not RunFolder(Path(f)).is_done}

    registered()  # the workers inherit the paths of users' files
    for kind in {job.kind for job in unfinished().values()}:
        find_kind(kind)  # the workers inherit the path to DomainBed
    if unfinished():
        with start() as engine:
            while until := halving.next_steps(unfinished()):
                failures += _run(jobs, until, engine)
    lines = [f"{len(failures)} of {len(folders)} jobs failed:"] if failures else []
    for failure in sorted(failures, key=lambda outcome: outcome.folder):
        job = f" ({jobs[failure.folder]})" if failure.folder in jobs else ""
        lines.append(f"  {failure.folder}{job}: {failure.cause}")
    if any("there is no folder" in failure.cause for failure in failures):
        lines.append("If the data have moved, give their new place to csvpt resume as --data-dir")
    if waiting := unfinished():
        lines.append(
            f"{len(waiting)} jobs wait, because halving needs every draw of their search: resume "
            "the whole sweep or, if a job's folder is gone, run csvpt sweep again"
        )
    if lines:
        raise RunError("\n".join(lines))


def _run(jobs: dict[str, Job], until: Mapping[str, int | None], engine: Engine) -> list[JobResult]:
    # Similar jobs run one after another, so that a worker can keep its backbone loaded.
    keys = ("hparams", "dataset", "algorithm")
    left = sorted(until, key=lambda folder: [jobs[folder].args[key] or "" for key in keys])
    failures: list[JobResult] = []
    with closing(Progress(left, pausing=any(until.values()))) as progress:
        # The first pass skips jobs that another runner has locked. The second waits for them.
        for wait in (False, True):
            for outcomes in engine([JobCall(folder, wait, until[folder]) for folder in left]):
                for outcome in outcomes:
                    if outcome.state != "busy":
                        left.remove(outcome.folder)
                    if outcome.state == "failed":
                        failures.append(outcome)
                progress.show(left, len(failures))
            if not left:
                break
    return failures
