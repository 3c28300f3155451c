"""The `ray` engine: a task for each job, on a local instance or at `RAY_ADDRESS`."""

import os
import sys
from collections.abc import Iterator, Sequence
from contextlib import AbstractContextManager, contextmanager
from functools import partial
from typing import Any

from ...errors import InputError, describe, import_extra
from ...swapping import swapped
from .base import POLL_SECONDS, Engine, Outcome, Task

_RETRIES = 5  # for a job whose node or worker died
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
    """Keeps Ray from starting its dashboard process.

    It does so even with `include_dashboard=False` and usage statistics off, and that process
    asks three clouds' metadata services where it is running.
    """
    node = import_extra("ray._private.node", "ray").Node
    return swapped(node, "start_api_server", lambda *_, **__: None)


def _run(ray: Any, tasks: Sequence[Task]) -> Iterator[list[Outcome]]:
    # max_calls=0 keeps a GPU worker, and the backbone that it has read, for the next job.
    remote = ray.remote(max_retries=_RETRIES, max_calls=0, **_share(ray.nodes()))(_call)
    environment = {k: v for k, v in os.environ.items() if k.startswith(_FORWARDED)}
    paths = [os.path.abspath(path) for path in sys.path]
    pending = {remote.remote(task, environment, paths): task for task in tasks}
    while pending:
        ready, _ = ray.wait(list(pending), num_returns=len(pending), timeout=POLL_SECONDS)
        outcomes = []
        for reference in ready:
            task = pending.pop(reference)
            try:
                outcomes.append(ray.get(reference))
            except ray.exceptions.RayError as error:
                outcomes.append(Outcome(task.folder, "failed", describe(error)))
        yield outcomes


def _share(nodes: Sequence[dict[str, Any]]) -> dict[str, float]:
    """One job for each GPU. A cluster that has none gives a job as many cores as a node has."""
    resources = [node["Resources"] for node in nodes if node["Alive"]]
    if gpu_nodes := [node for node in resources if node.get("GPU")]:
        return {"num_gpus": 1, "num_cpus": min(n.get("CPU", 0) // n["GPU"] for n in gpu_nodes)}
    return {"num_cpus": min((node["CPU"] for node in resources if node.get("CPU")), default=1)}


def _call(task: Task, environment: dict[str, str], paths: list[str]) -> Outcome:
    os.environ.update(environment)
    sys.path += [path for path in paths if path not in sys.path]  # DomainBed's checkout
    return task()
