"""The `ray` engine: a task for each job, on a local instance or at `RAY_ADDRESS`."""

import json
import os
import sys
from collections import deque
from collections.abc import Iterator, Sequence
from contextlib import AbstractContextManager, contextmanager, suppress
from functools import partial
from typing import Any

from ...display import notify
from ...errors import InputError, describe, import_extra
from ...hardware import asked_device
from ...overrides import overridden
from .base import POLL_SECONDS, Engine, JobCall, JobResult

_RETRIES = 5  # for a job whose node or worker died
_SPARE = 8  # tasks that are submitted beyond what the cluster can run
_FORWARDED = ("CSVPT_", "HF_")


@contextmanager
def start() -> Iterator[Engine]:
    address = os.environ.get("RAY_ADDRESS") or "local"
    os.environ.setdefault("RAY_USAGE_STATS_ENABLED", "0")
    if address == "local":
        # Read at import. Ray then listens on loopback, and does not probe for its own address.
        os.environ.setdefault("RAY_ENABLE_WINDOWS_OR_OSX_CLUSTER", "0")
    ray = import_extra("ray", "ray")
    try:
        with without_dashboard():
            ray.init(address, include_dashboard=False, log_to_driver=False, logging_level="error")
    except ConnectionError as error:
        raise InputError(f"can't reach Ray at RAY_ADDRESS={address}: {error}") from error
    try:
        yield partial(_run, ray)
    finally:
        ray.shutdown()


def without_dashboard() -> AbstractContextManager[object]:
    """Keep Ray from starting its dashboard process.

    It does so even with `include_dashboard=False` and usage statistics off, and that process
    asks three clouds' metadata services where it is running.
    """
    node = import_extra("ray._private.node", "ray").Node
    return overridden(node, "start_api_server", lambda *_, **__: None)


def _run(ray: Any, tasks: Sequence[JobCall]) -> Iterator[list[JobResult]]:
    remote, given = ray.remote(max_retries=_RETRIES, max_calls=0)(_call), _given_share()
    # A worker keeps the GPU that it has used, so it must end before Ray gives that to another task.
    once = ray.remote(max_retries=_RETRIES, max_calls=1)(_call)
    environment = {k: v for k, v in os.environ.items() if k.startswith(_FORWARDED)}
    paths = [os.path.abspath(path) for path in sys.path]
    waiting, pending, named = deque(tasks), dict[Any, JobCall](), ""
    while waiting or pending:
        # Nodes come and go, so resources are chosen late. Queued tasks make a cluster scale up.
        nodes = [node["Resources"] for node in ray.nodes() if node["Alive"]]
        share = given or _share(nodes)
        device = str(asked_device() or ("cuda" if share.get("num_gpus") else "cpu"))
        if device != named:
            named = device
            notify(f"running on Ray, each job on {device}")
        slots = sum(node.get("GPU", 1) for node in nodes)
        while waiting and len(pending) < 2 * slots + _SPARE:
            call = (once if share.get("num_gpus") else remote).options(**share)
            pending[call.remote(waiting[0], environment, paths)] = waiting[0]
            waiting.popleft()
        ready, _ = ray.wait(list(pending), num_returns=len(pending), timeout=POLL_SECONDS)
        results = []
        for reference in ready:
            task = pending.pop(reference)
            try:
                results.append(ray.get(reference))
            except ray.exceptions.RayError as error:
                results.append(JobResult(task.folder, "failed", describe(error)))
        yield results


def _given_share() -> dict[str, Any]:
    text = os.environ.get("CSVPT_RAY") or "{}"
    with suppress(ValueError, RecursionError, AttributeError):
        if (given := json.loads(text)).keys() <= {"num_cpus", "num_gpus", "memory", "resources"}:
            return given
    raise InputError(f'CSVPT_RAY is {text[:200]!r}, but should be JSON like {{"num_gpus": 1}}')


def _share(resources: Sequence[dict[str, float]]) -> dict[str, float]:
    """Return a job's resources: one GPU, or a whole node's cores in a cluster without GPUs."""
    gpu_nodes = [node for node in resources if node.get("GPU")]
    if gpu_nodes and str(asked_device()) != "cpu":
        return {"num_gpus": 1, "num_cpus": min(n.get("CPU", 0) // n["GPU"] for n in gpu_nodes)}
    return {"num_cpus": min((node["CPU"] for node in resources if node.get("CPU")), default=1)}


def _call(task: JobCall, environment: dict[str, str], paths: list[str]) -> JobResult:
    os.environ.update(environment)
    sys.path += [path for path in paths if path not in sys.path]  # DomainBed's checkout
    return task()
