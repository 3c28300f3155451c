"""Runs one job of any kind: locks its folder, trains it and records a failure."""

import traceback
from contextlib import suppress
from pathlib import Path
from pkgutil import resolve_name
from subprocess import CalledProcessError
from typing import Any

from ..checkout import make_importable
from ..errors import Diverged, RunError, describe, import_extra
from ..hardware import default_device, reset_peak_memory
from ..runs.folder import DIVERGED, Busy, RunFolder
from .engines.base import JobResult
from .jobs import Job
from .progress import PROGRESS_FILE

# Subclasses of `Sweep`. They are imported late: they import this package, and one needs DomainBed.
_KINDS = {
    "domainbed": "domainbed_csvpt.bridge.sweeps:DomainBedSweep",
    "federated": "domainbed_csvpt.federated.sweeps:FederatedSweep",
    "distance": "domainbed_csvpt.explain.sweeps:DistanceSweep",
}


def find_kind(name: str) -> Any:
    if name == "domainbed":
        make_importable()
        import_extra("domainbed.datasets", "domainbed")
    return resolve_name(_KINDS[name])


def run_job(folder: str, wait: bool, until: int | None = None) -> JobResult:
    """Lock the job's folder, and train the job unless it is done."""
    run = RunFolder(Path(folder))
    try:
        with run.claimed(wait=wait):
            if not run.is_done:
                job = Job.read(run.path)
                default_device()  # it raises now if this machine's device can't be used
                reset_peak_memory()
                train = find_kind(job.kind).train
                for leftover in (DIVERGED, "err.txt"):
                    (run.path / leftover).unlink(missing_ok=True)
                with job.in_directory():
                    if not train(job, run, until):
                        return JobResult(folder, "paused")
                (run.path / PROGRESS_FILE).unlink(missing_ok=True)
                run.mark_done()
    except Busy:
        return JobResult(folder, "busy")
    except Exception as error:
        if _was_requeued(error):
            raise SystemExit(1) from error  # as submitit ends a job that will run again
        with suppress(OSError):  # the disk may be full
            (run.path / "err.txt").write_text(traceback.format_exc(), encoding="utf-8")
            if isinstance(error, Diverged):
                (run.path / DIVERGED).touch()
        crashed = isinstance(error, RuntimeError) and not isinstance(error, RunError)
        return JobResult(folder, "failed", describe(error), crashed)
    return JobResult(folder, "done")


def _was_requeued(error: Exception) -> bool:
    """Return whether Slurm's signal killed the `scontrol requeue` that submitit ran in the job."""
    killed = isinstance(error, CalledProcessError) and error.returncode < 0
    return killed and "requeue" in getattr(error, "cmd", ())
