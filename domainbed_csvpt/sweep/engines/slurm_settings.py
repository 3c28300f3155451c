"""Builds submitit's parameters from CSVPT_SLURM and the site's own settings."""

import json
import math
import os
import re
import subprocess
from typing import Any

from ...errors import InputError
from ...hardware import asked_device

_DEFAULTS = {"job_name": "csvpt", "time": 240}
_ARRAY_SIZE = 1000  # Slurm's default limit
_CPUS_A_GPU = 4
_GPU_REQUESTS = {"gpus", "num_gpus", "gpus_per_node", "gpus_per_task", "gpus_per_socket"}


def parameters() -> dict[str, Any]:
    text = os.environ.get("CSVPT_SLURM") or "{}"
    try:
        given = json.loads(text)
        more = dict(given.get("additional_parameters", {}))
    except (ValueError, RecursionError, AttributeError, TypeError):
        raise InputError(
            f'CSVPT_SLURM is {text[:200]!r}, but should be JSON like {{"partition": "gpu"}}'
        ) from None
    asked = {key.replace("-", "_"): value for key, value in (given | more).items()}
    found = (
        _DEFAULTS
        | given
        | {"time": _minutes(more.pop("time", given.get("time", _DEFAULTS["time"])))}
    )
    # Many sites requeue only the jobs that ask for it.
    found["additional_parameters"] = more if "no_requeue" in asked else {"requeue": True} | more
    requests = [asked[key] for key in asked.keys() & _GPU_REQUESTS]
    if "gpu" in str(asked.get("gres", "")):
        requests.append(1)
    if not requests and str(asked_device()) != "cpu" and _has_gpus(asked.get("partition")):
        requests.append(found.setdefault("gpus_per_node", 1))
    if any(requests) and not asked.keys() & {"cpus_per_task", "cpus_per_gpu"}:
        found["cpus_per_task"] = _CPUS_A_GPU
    return found


def array_size() -> int:
    found = re.search(r"MaxArraySize\s*=\s*(\d+)", ask("scontrol", "show", "config") or "")
    return max(min(int(found[1]), _ARRAY_SIZE), 1) if found else _ARRAY_SIZE


def ask(*command: str) -> str | None:
    """Return a Slurm command's output, or None if it fails."""
    answer = subprocess.run(command, capture_output=True, text=True, check=False)
    return None if answer.returncode else answer.stdout


def _has_gpus(partitions: str | None) -> bool:
    """Return whether these partitions, or else the default one (starred by sinfo), have GPUs."""
    partitions = partitions or os.environ.get("SBATCH_PARTITION")
    for line in (ask("sinfo", "--noheader", "--format=%P %G") or "").splitlines():
        name, _, resources = line.partition(" ")
        is_used = name.rstrip("*") in partitions.split(",") if partitions else name.endswith("*")
        if is_used and "gpu" in resources:
            return True
    return False


def _minutes(time: object) -> int:
    """Convert any of sbatch's time formats to minutes, which submitit needs to requeue a job."""
    found = re.fullmatch(r"(?:(\d+)-)?(\d+)(?::(\d+))?(?::(\d+))?", str(time).removesuffix(".0"))
    if not found:
        raise InputError(f'CSVPT_SLURM: time is {time!r}, but should be minutes, or like "4:00:00"')
    days, first, second, third = (int(part or 0) for part in found.groups())
    if found[1] or found[4]:
        return math.ceil(1440 * days + 60 * first + second + third / 60)
    return math.ceil(first + second / 60)
