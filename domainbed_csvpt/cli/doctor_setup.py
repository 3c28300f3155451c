"""Checks the installation for `csvpt doctor`."""

import json
import os
import subprocess
import sys
from collections.abc import Callable
from pathlib import Path

import torch

from .. import __version__, _startup
from ..backbones import load_backbone
from ..checkout import find_checkout
from ..config import Settings
from ..data.cache import ImageCache
from ..errors import InputError, describe
from ..hardware import (
    check_device,
    chosen_device,
    chosen_devices,
    describe_device,
    resolve_precision,
)

# These run in a new Python process, as DomainBed's scripts do.
_IS_HOOKED = "import domainbed_csvpt._startup as s; raise SystemExit(not s.installed())"
_OUR_ALGORITHMS = """
import json
from domainbed import algorithms, command_launchers, datasets, hparams_registry
names = [n for n in algorithms.ALGORITHMS if hasattr(vars(algorithms)[n], "csvpt_name")]
print(json.dumps(names))
"""


def check_setup(settings: Settings) -> None:
    checks: dict[str, Callable[[], str]] = {
        "version": lambda: f"domainbed-csvpt {__version__}, torch {torch.__version__}",
        "hook": _hook,
        "DomainBed": _domainbed,
        "weights": lambda: _weights(settings),
        "device": _device,
        "precision": lambda: resolve_precision(settings.precision, chosen_device()),
        "cache": _cache,
    }
    for name, check in checks.items():
        try:
            finding = check()
        except InputError as error:
            finding = f"PROBLEM: {describe(error)}"
        print(f"{name:<10} {finding}", flush=True)


def _hook() -> str:
    if _startup.disabled():
        return "not active: CSVPT_DISABLE is set"
    if _python(_IS_HOOKED).returncode:
        raise InputError("not active: install the package with pip, into the Python that you run")
    return "active"


def _domainbed() -> str:
    checkout = find_checkout()
    if checkout is None:
        return "not found (only sweeps need it): run from its checkout, or set DOMAINBED"
    answer = _python(_OUR_ALGORITHMS, checkout)
    if answer.returncode:
        raise InputError(
            f"{checkout} can't be imported ({answer.stderr.strip().splitlines()[-1]}): "
            'run pip install ".[domainbed]" in the domainbed-csvpt checkout'
        )
    if complaints := [line for line in answer.stderr.splitlines() if "domainbed-csvpt:" in line]:
        raise InputError(f"{checkout}: {complaints[0]}")
    names = json.loads(answer.stdout.splitlines()[-1])
    return f"{checkout}, with {', '.join(names) or 'none of our algorithms'}"


def _weights(settings: Settings) -> str:
    backbone = load_backbone(settings.backbone, settings.image_size)
    shape = "not a plain ViT, so it takes no prompts"
    if backbone.is_vit:
        shape = f"{len(backbone.vit.blocks)} layers of width {backbone.vit.width}"
    return f"{backbone.name} loads: {shape}, at {backbone.image_size} px"


def _device() -> str:
    for device in (devices := chosen_devices()):
        check_device(device)
    return "; ".join(map(describe_device, devices))


def _cache() -> str:
    cache = ImageCache.from_environment()
    return f"{cache.folder}, up to {cache.limit / 1e9:g} GB" if cache.limit else "off"


def _python(code: str, checkout: Path | None = None) -> subprocess.CompletedProcess[str]:
    paths = filter(None, [os.environ.get("PYTHONPATH"), checkout and str(checkout)])
    environment = os.environ | {"PYTHONPATH": os.pathsep.join(map(str, paths))}
    command = [sys.executable, "-c", code]
    return subprocess.run(command, env=environment, capture_output=True, text=True, check=False)
