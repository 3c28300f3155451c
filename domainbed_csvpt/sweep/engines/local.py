"""The `csvpt` engine: a long-lived worker process for each GPU, or one without any."""

import json
import os
import subprocess
import sys
from collections.abc import Iterator, Sequence
from concurrent.futures import FIRST_COMPLETED, ThreadPoolExecutor, wait
from contextlib import contextmanager, suppress
from dataclasses import asdict
from functools import partial
from queue import SimpleQueue

from ...display import notify
from ...errors import OUT_OF_MEMORY
from ...hardware import DEVICE_VARIABLE, chosen_devices, describe_device
from .base import POLL_SECONDS, Engine, JobCall, JobResult


class _Worker:
    """A process that runs one task after another. It is replaced if it dies, or after a crash."""

    def __init__(self, environment: dict[str, str]) -> None:
        self._environment = environment
        self._process: subprocess.Popen[str] | None = None

    def run(self, task: JobCall) -> JobResult:
        if self._process is None or self._process.poll() is not None:
            self._process = subprocess.Popen(
                [sys.executable, "-m", "domainbed_csvpt.sweep.engines.worker"],
                env=self._environment,
                stdin=subprocess.PIPE,
                stdout=subprocess.PIPE,
                text=True,
                start_new_session=True,  # only the runner gets Ctrl-C, and it stops the worker
            )
        process = self._process
        assert process.stdin and process.stdout
        with suppress(BrokenPipeError):
            print(json.dumps(asdict(task)), file=process.stdin, flush=True)
        if answer := process.stdout.readline():
            if (result := JobResult(**json.loads(answer))).crashed:
                self.stop()  # after a CUDA fault, every later call in that process fails
            return result
        status = process.wait()
        cause = f"signal {-status} (perhaps {OUT_OF_MEMORY})" if status < 0 else f"status {status}"
        return JobResult(task.folder, "failed", f"its worker process ended with {cause}")

    def stop(self) -> None:
        if self._process is not None:
            self._process.kill()
            self._process.wait()


@contextmanager
def start() -> Iterator[Engine]:
    workers = [_Worker(environment) for environment in worker_environments()]
    notify(f"running on {'; '.join(map(describe_device, chosen_devices()))}")
    try:
        yield partial(_run, workers)
    finally:
        for worker in workers:
            worker.stop()


def worker_environments() -> list[dict[str, str]]:
    shared = os.environ | {"PYTHONPATH": os.pathsep.join(map(os.path.abspath, sys.path))}
    if (devices := chosen_devices())[0].type != "cuda":
        return [shared | {"CUDA_VISIBLE_DEVICES": ""}]  # some stock algorithms look for themselves
    visible = [gpu.strip() for gpu in shared.get("CUDA_VISIBLE_DEVICES", "").split(",")]
    gpus = [visible[device.index] if visible[0] else str(device.index) for device in devices]
    return [shared | {"CUDA_VISIBLE_DEVICES": gpu, DEVICE_VARIABLE: "cuda"} for gpu in gpus]


def _run(workers: Sequence[_Worker], tasks: Sequence[JobCall]) -> Iterator[list[JobResult]]:
    idle: SimpleQueue[_Worker] = SimpleQueue()
    for worker in workers:
        idle.put(worker)

    def on_idle_worker(task: JobCall) -> JobResult:
        worker = idle.get()
        try:
            return worker.run(task)
        finally:
            idle.put(worker)

    pool = ThreadPoolExecutor(len(workers))
    try:
        pending = {pool.submit(on_idle_worker, task) for task in tasks}
        while pending:
            finished, pending = wait(pending, POLL_SECONDS, FIRST_COMPLETED)
            yield [future.result() for future in finished]
    finally:
        pool.shutdown(wait=False, cancel_futures=True)
