"""What every kind of job does around its own work."""

import os
import traceback
from collections.abc import Callable
from contextlib import chdir, nullcontext, suppress
from pathlib import Path
from subprocess import CalledProcessError

from ..errors import describe
from ..training.run_folder import Busy, RunFolder
from .engine import Outcome
from .jobs import Job
from .progress import PROGRESS_FILE


def attempt(folder: str, wait: bool, train: Callable[[Job, RunFolder], None]) -> Outcome:
    """Claim the job, and train it unless it is done."""
    run = RunFolder(Path(folder))
    try:
        with run.claimed(wait=wait):
            if not run.is_done:
                job = Job.read(run.path)
                with chdir(job.directory) if os.path.isdir(job.directory) else nullcontext():
                    train(job, run)
                for leftover in (PROGRESS_FILE, "err.txt"):
                    (run.path / leftover).unlink(missing_ok=True)
                run.mark_done()
    except Busy:
        return Outcome(folder, "busy")
    except Exception as error:
        if _was_requeued(error):
            raise SystemExit(1) from error  # as submitit ends a job that will run again
        with suppress(OSError):  # the disk may be full
            (run.path / "err.txt").write_text(traceback.format_exc(), encoding="utf-8")
        return Outcome(folder, "failed", describe(error))
    return Outcome(folder, "done")


def _was_requeued(error: Exception) -> bool:
    """submitit requeues from within the job, so Slurm's signal can end `scontrol` itself."""
    killed = isinstance(error, CalledProcessError) and error.returncode < 0
    return killed and "requeue" in getattr(error, "cmd", ())
