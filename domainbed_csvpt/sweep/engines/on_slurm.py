"""The `slurm` engine: job arrays through submitit, requeued on pre-emption and on time-out."""

import os
import re
import shlex
import shutil
import sys
import time
from collections.abc import Iterator, Sequence
from contextlib import contextmanager
from dataclasses import dataclass
from functools import partial
from pathlib import Path
from typing import Any

from ...display import notify
from ...errors import InputError, RunError, describe, import_extra
from ...hardware import asked_device
from .base import POLL_SECONDS, Engine, JobCall, JobResult
from .slurm_settings import array_size, ask, parameters

_TIMEOUTS = 20  # how often a job may run out of time and go on from its checkpoint
_QUEUE_SECONDS = 15  # between two queries to the controller
# How Slurm refuses more jobs than a site lets one user queue.
_QUEUE_IS_FULL = re.compile(r"MaxSubmit|submit limit|temporarily unable|array spec", re.IGNORECASE)


@dataclass(frozen=True)
class _Requeued:
    task: JobCall

    def __call__(self) -> JobResult:
        return self.task()

    def checkpoint(self) -> Any:
        """Tell submitit to requeue the same task, which resumes by itself."""
        return import_extra("submitit", "slurm").helpers.DelayedSubmission(self)


@contextmanager
def start() -> Iterator[Engine]:
    submitit = import_extra("submitit", "slurm")
    if not shutil.which("sbatch"):
        raise InputError("there is no sbatch here: launch from a Slurm login node")
    given, device = parameters(), asked_device() or "its GPU if it gets one, or else the CPU"
    notify(f"running on Slurm, each job on {device}. A job's run.json names its device")
    yield partial(_run, submitit, given)


class _Submitter:
    """Submits as many jobs as the site allows, and the rest as the queue empties."""

    def __init__(self, submitit: Any, given: dict[str, Any], tasks: Sequence[JobCall]) -> None:
        self.waiting, self.pending = list(tasks), dict[Any, JobCall]()
        self._refusal, self._given = submitit.core.utils.FailedJobError, given
        self._executor = submitit.SlurmExecutor(
            Path(tasks[0].folder).parent / ".slurm", max_num_timeout=_TIMEOUTS
        )
        self._size = array_size()
        paths = shlex.quote(os.pathsep.join(map(os.path.abspath, sys.path)))
        try:
            self._executor.update_parameters(
                **given | {"setup": [*given.get("setup", []), f"export PYTHONPATH={paths}"]}
            )
        except ValueError as error:
            raise InputError(f"CSVPT_SLURM: {error}") from error

    def submit(self) -> None:
        size = self._size
        while self.waiting and size:
            # The limit holds within one array, so there is only one in the queue at a time.
            if "array_parallelism" in self._given and self.pending:
                return
            array = self.waiting[:size]
            try:
                jobs = self._executor.submit_array([_Requeued(task) for task in array])
            except self._refusal as error:
                size = len(array) // 2
                if not _QUEUE_IS_FULL.search(str(error)) or not (size or self.pending):
                    raise RunError(f"Slurm refused the jobs: {error}") from error
                continue
            self.pending |= dict(zip(jobs, array, strict=True))
            del self.waiting[: len(array)]


def _run(
    submitit: Any, given: dict[str, Any], tasks: Sequence[JobCall]
) -> Iterator[list[JobResult]]:
    submitter = _Submitter(submitit, given, tasks)
    submitter.submit()
    pending = submitter.pending
    # submitit finds killed jobs with sacct, which some clusters lack. All clusters have squeue.
    # A job is lost once it is missing twice, because its result file may be slow to appear.
    asked, absent = time.monotonic(), set[Any]()
    while pending or submitter.waiting:
        time.sleep(POLL_SECONDS)
        lost = set[Any]()
        if time.monotonic() - asked > _QUEUE_SECONDS:
            asked = time.monotonic()
            submitter.submit()
            if (
                queue := ask("squeue", "--noheader", "--me", "--all", "--array", "--format=%i")
            ) is not None:
                queued = set(queue.split())
                gone = {job for job in pending if job.job_id not in queued}
                lost, absent = gone & absent, gone
        ended = [job for job in pending if job in lost or job.paths.result_pickle.exists()]
        yield [_result(job, pending.pop(job)) for job in ended]


def _result(job: Any, task: JobCall) -> JobResult:
    if not job.paths.result_pickle.exists():
        cause = f"Slurm ended job {job.job_id} before it finished: see {job.paths.stderr}"
        return JobResult(task.folder, "failed", cause)
    if error := job.exception():
        return JobResult(task.folder, "failed", describe(error))
    return job.result()
