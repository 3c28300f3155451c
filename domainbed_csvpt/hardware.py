"""Chooses the device and the precision, and runs work on them."""

import os
import re
from collections import deque
from collections.abc import Callable, Iterable, Iterator
from concurrent.futures import Future, ThreadPoolExecutor
from contextlib import AbstractContextManager, contextmanager, nullcontext, suppress
from functools import cache
from pathlib import Path
from typing import TypeVar

import torch
from torch import Tensor, nn

from .display import notify
from .errors import InputError, describe, is_out_of_memory
from .overrides import overridden

Item = TypeVar("Item")
Result = TypeVar("Result")
DTYPES = {"fp32": torch.float32, "bf16": torch.bfloat16, "fp16": torch.float16}
DEVICE_VARIABLE = "CSVPT_DEVICE"


def asked_device() -> torch.device | None:
    """Return the device that CSVPT_DEVICE names, if it is set. It may be another machine's."""
    if not (name := os.environ.get(DEVICE_VARIABLE, "").strip().lower()):
        return None
    if not re.fullmatch(r"cpu|mps|cuda(:[1-9]?[0-9])?", name):
        raise InputError(f"{DEVICE_VARIABLE} is {name!r}, but should be cpu, mps, cuda or cuda:N")
    return torch.device(name)


def chosen_device() -> torch.device:
    """Return the device that was asked for, or else the best one. Nothing runs on it yet."""
    accelerator = torch.accelerator.is_available() and torch.accelerator.current_accelerator()
    device = asked_device() or accelerator or torch.device("cpu")
    if device.type != "cpu" and not (accelerator and accelerator.type == device.type):
        raise InputError(
            f"{DEVICE_VARIABLE} is {device}, but torch {torch.__version__} finds no such device"
        )
    if device.index and device.index >= (count := torch.cuda.device_count()):
        raise InputError(f"{DEVICE_VARIABLE} is {device}, but the last GPU is cuda:{count - 1}")
    return device


def chosen_devices() -> list[torch.device]:
    """Return the devices that a sweep may use: every visible GPU, unless one was asked for."""
    count = torch.cuda.device_count() if asked_device() in (None, torch.device("cuda")) else 0
    return [torch.device("cuda", number) for number in range(count)] or [chosen_device()]


def default_device() -> torch.device:
    """Return the device to run on. Raise if the installed torch can't use it."""
    device = chosen_device()
    if device.index is not None:
        torch.cuda.set_device(device)  # torch and DomainBed use the current GPU unless told
    check_device(device)
    return device


@cache
def check_device(device: torch.device) -> None:
    """Run a few kernels, because torch can find a GPU and still have no code for it."""
    try:
        ones = torch.ones(8, 8, device=device)
        (ones @ ones).softmax(0).sum().item()
    except RuntimeError as error:
        cause = "has no free memory"
        if not is_out_of_memory(error):
            cause = (
                f"can't run torch {torch.__version__} ({describe(error)[:200]}): "
                "install a build for this GPU from pytorch.org"
            )
        raise InputError(f"{device} {cause}. To use the CPU, set {DEVICE_VARIABLE}=cpu") from error


def usable_cores() -> int:
    """Return how many cores this process may use. On a cluster, the node may have more."""
    return len(os.sched_getaffinity(0)) if hasattr(os, "sched_getaffinity") else os.cpu_count() or 1


def prefetched(
    function: Callable[[Item], Result], items: Iterable[Item], most_threads: int = 16
) -> Iterator[Result]:
    """Yield `function(item)` for each item in order, computed a few items ahead by threads."""
    threads = min(usable_cores(), most_threads)
    with ThreadPoolExecutor(threads) as pool:
        ahead: deque[Future[Result]] = deque()
        for item in items:
            ahead.append(pool.submit(function, item))
            if len(ahead) > threads:
                yield ahead.popleft().result()
        while ahead:
            yield ahead.popleft().result()


def describe_device(device: torch.device | None = None) -> str:
    device = device or chosen_device()
    if device.type == "cuda":
        return f"{device}: {torch.cuda.get_device_name(device)}"
    return f"cpu: {usable_cores()} cores" if device.type == "cpu" else device.type


def announce_device(device: torch.device, precision: str) -> None:
    notify(f"running on {describe_device(device)}, in {resolve_precision(precision, device)}")


@contextmanager
def seeded(seed: int, device: torch.device) -> Iterator[None]:
    """Seed torch on the CPU and on `device`, and restore the caller's random state afterwards."""
    others = [] if device.type == "cpu" else [device]
    with torch.random.fork_rng(others, device_type=device.type):
        torch.default_generator.manual_seed(seed)
        if others:
            torch.get_device_module(device).manual_seed(seed)
        yield


def within_memory(score: Callable[[Tensor], Tensor], x: Tensor) -> Tensor:
    """Return `score(x)`. Without gradients, halve the batch for as long as memory runs out."""
    try:
        return score(x)
    except (MemoryError, RuntimeError) as error:
        if torch.is_grad_enabled() or len(x) < 2 or not is_out_of_memory(error):
            raise
    # This is outside `except`, because the error's traceback holds the failed pass's tensors.
    return torch.cat([within_memory(score, half) for half in x.chunk(2)])


def peak_memory_gb() -> float | None:
    """Return the peak memory of the GPU's tensors, or else of this process, if it is known."""
    if torch.cuda.is_initialized():
        return torch.cuda.max_memory_allocated() / 2**30
    with suppress(OSError):
        if found := re.search(r"VmHWM:\s*(\d+)", Path("/proc/self/status").read_text()):
            return int(found[1]) / 2**20
    return None


def reset_peak_memory() -> None:
    if torch.cuda.is_initialized():
        torch.cuda.reset_peak_memory_stats()
    with suppress(OSError):
        Path("/proc/self/clear_refs").write_text("5")


def resolve_precision(precision: str, device: torch.device) -> str:
    """Return the precision that "auto" means here. Emulated 16 bits would be slower than fp32."""
    if precision != "auto":
        return precision
    if device.type == "cuda":
        if torch.cuda.is_bf16_supported(including_emulation=False):
            return "bf16"
        # Tensor cores came with compute capability 7.
        return "fp16" if torch.cuda.get_device_capability(device)[0] >= 7 else "fp32"
    if device.type == "cpu" and (cpu_has("avx512_bf16") or cpu_has("amx_tile")):
        return "bf16"
    return "fp32"


def cpu_has(feature: str) -> bool:
    if hasattr(torch.cpu, "get_capabilities"):
        return bool(torch.cpu.get_capabilities().get(feature))
    return getattr(torch.cpu, f"_is_{feature}_supported")()  # older releases have only this


def without_tf32(device: torch.device) -> AbstractContextManager[object]:
    """Return a context in which cuDNN does not round fp32 convolutions to 10 bits."""
    if device.type != "cuda" or torch.compiler.is_compiling():
        return nullcontext()
    if hasattr(torch.backends.cudnn, "conv"):  # the older flag raises once a program has set this
        return overridden(torch.backends.cudnn.conv, "fp32_precision", "ieee")
    return overridden(torch.backends.cudnn, "allow_tf32", False)


def run_in(precision: str, model: nn.Module, images: Tensor) -> Tensor:
    """Run the model in a resolved `precision`, and return its output in the type of `images`."""
    if precision == "fp32":
        with without_tf32(images.device):
            return model(images)
    with torch.autocast(images.device.type, DTYPES[precision]):
        return model(images).to(images.dtype)
