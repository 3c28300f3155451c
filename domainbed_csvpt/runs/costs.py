"""Writes and reads run.json: a run's time, memory, device and library versions."""

import json
import platform
import time
from contextlib import suppress
from functools import cache
from importlib.metadata import PackageNotFoundError, version
from pathlib import Path
from typing import Any

from .. import __version__
from ..files import write_json
from ..hardware import describe_device, peak_memory_gb
from .folder import FORMAT

COSTS = "run.json"
_LIBRARIES = ("torch", "torchvision", "timm", "open_clip_torch", "numpy", "pillow", "tokenizers")


class Meter:
    """Measures time and memory from now on, and adds what `earlier` processes measured."""

    def __init__(self, earlier: dict[str, Any] | None = None) -> None:
        self._earlier, self._began = earlier or {}, time.perf_counter()

    def read(self) -> dict[str, Any]:
        earlier = self._earlier
        peaks = filter(None, (earlier.get("memory_gb"), peak_memory_gb()))
        before = [*earlier.get("earlier_versions", ()), earlier.get("versions", versions())]
        return {
            "seconds": earlier.get("seconds", 0) + time.perf_counter() - self._began,
            "memory_gb": max(peaks, default=None),
            "device": describe_device(),
            "versions": versions(),
            "earlier_versions": [found for found in before if found != versions()],
        }


@cache
def versions() -> dict[str, str]:
    found = {"python": platform.python_version(), "domainbed-csvpt": __version__}
    for name in _LIBRARIES:
        with suppress(PackageNotFoundError):
            found[name] = version(name)
    return found


def write_costs(folder: Path, costs: dict[str, Any]) -> None:
    write_json(folder / COSTS, {"format": FORMAT, "versions": versions(), **costs})


def read_costs(folder: Path) -> dict[str, Any]:
    """Return the content of run.json, or an empty dictionary if it is missing or unreadable."""
    with suppress(OSError, ValueError, TypeError):
        return dict(json.loads((folder / COSTS).read_bytes()))
    return {}
