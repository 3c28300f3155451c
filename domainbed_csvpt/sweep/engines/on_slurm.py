"""The `slurm` engine: job arrays through submitit, requeued on pre-emption and on time-out."""

import json
import os
import shlex
import shutil
import subprocess
import sys
import time
from collections.abc import Iterator, Sequence
from contextlib import contextmanager
from dataclasses import dataclass
from functools import partial
from pathlib import Path
from typing import Any

from ...errors import InputError, RunError, describe, import_extra
from .base import POLL_SECONDS, Engine, Outcome, Task

_ARRAY_SIZE = 1000  # Slurm's default limit
_TIMEOUTS = 20  # how often a job may run out of time and go on from its checkpoint
_QUEUE_SECONDS = 15  # between questions to the controller
_DEFAULTS = {"job_name": "csvpt", "time": 240}
_GPU_DEFAULTS = {"gpus_per_node": 1, "cpus_per_task": 4}


@dataclass(frozen=True)
class _Requeued:
    task: Task

    def __call__(self) -> Outcome:
        return self.task()

    def checkpoint(self) -> Any:
        """What submitit is to requeue: the same task, which resumes by itself."""
        return import_extra("submitit", "slurm").helpers.DelayedSubmission(self)


@contextmanager
def start() -> Iterator[Engine]:
    submitit = import_extra("submitit", "slurm")
    if not shutil.which("sbatch"):
        raise InputError("there is no sbatch here: launch from a Slurm login node")
    yield partial(_run, submitit, _parameters())


def _parameters() -> dict[str, Any]:
    text = os.environ.get("CSVPT_SLURM") or "{}"
    try:
        given = json.loads(text)
    except ValueError:
        given = None
    if not isinstance(given, dict):
        raise InputError(f'CSVPT_SLURM is {text!r}, but should be JSON like {{"partition": "gpu"}}')
    names_gpus = any("gpu" in key or key == "gres" for key in given)
    partition = [f"--partition={given['partition']}"] if "partition" in given else []
    has_gpus = "gpu" in (_ask("sinfo", "--format=%G", *partition) or "")
    return _DEFAULTS | (_GPU_DEFAULTS if has_gpus and not names_gpus else {}) | given


def _run(
    submitit: Any, parameters: dict[str, Any], tasks: Sequence[Task]
) -> Iterator[list[Outcome]]:
    logs = Path(tasks[0].folder).parent / ".slurm"
    executor = submitit.SlurmExecutor(logs, max_num_timeout=_TIMEOUTS)
    paths = shlex.quote(os.pathsep.join(map(os.path.abspath, sys.path)))
    setup = [*parameters.get("setup", []), f"export PYTHONPATH={paths}"]
    try:
        executor.update_parameters(**parameters | {"setup": setup})
    except ValueError as error:
        raise InputError(f"CSVPT_SLURM: {error}") from error
    pending: dict[Any, Task] = {}
    for start in range(0, len(tasks), _ARRAY_SIZE):
        array = tasks[start : start + _ARRAY_SIZE]
        try:
            jobs = executor.submit_array([_Requeued(task) for task in array])
        except submitit.core.utils.FailedJobError as error:
            raise RunError(f"Slurm refused the jobs: {error}") from error
        pending |= dict(zip(jobs, array, strict=True))

    # submitit learns of a killed job from sacct, which not every cluster has; squeue always is.
    # A job counts as lost at the second look, since its result may be slow to cross the network.
    asked, absent = time.monotonic(), set[Any]()
    while pending:
        time.sleep(POLL_SECONDS)
        lost = set[Any]()
        if time.monotonic() - asked > _QUEUE_SECONDS:
            asked = time.monotonic()
            if (queue := _ask("squeue", "--me", "--all", "--array", "--format=%i")) is not None:
                queued = set(queue.split())
                gone = {job for job in pending if job.job_id not in queued}
                lost, absent = gone & absent, gone
        ended = [job for job in pending if job in lost or job.paths.result_pickle.exists()]
        yield [_outcome(job, pending.pop(job)) for job in ended]


def _outcome(job: Any, task: Task) -> Outcome:
    if not job.paths.result_pickle.exists():
        cause = f"Slurm ended job {job.job_id} before it finished: see {job.paths.stderr}"
        return Outcome(task.folder, "failed", cause)
    if error := job.exception():
        return Outcome(task.folder, "failed", describe(error))
    return job.result()


def _ask(*command: str) -> str | None:
    """A Slurm command's answer, or None while the controller gives none."""
    answer = subprocess.run([*command, "--noheader"], capture_output=True, text=True, check=False)
    return None if answer.returncode else answer.stdout
