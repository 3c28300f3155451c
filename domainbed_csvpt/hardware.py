"""Finds the device, the precision and the memory use of this machine."""

import os
import re
from contextlib import AbstractContextManager, nullcontext, suppress
from pathlib import Path

import torch
from torch import Tensor, nn

from .overrides import overridden

DTYPES = {"fp32": torch.float32, "bf16": torch.bfloat16, "fp16": torch.float16}


def default_device() -> torch.device:
    accelerator = torch.accelerator.is_available() and torch.accelerator.current_accelerator()
    return accelerator or torch.device("cpu")


def usable_cores() -> int:
    """Return how many cores this process may use. On a cluster, the node may have more."""
    return len(os.sched_getaffinity(0)) if hasattr(os, "sched_getaffinity") else os.cpu_count() or 1


def describe_device() -> str:
    device = default_device()
    if device.type == "cuda":
        return f"cuda: {torch.cuda.get_device_name()}"
    return f"cpu: {usable_cores()} cores" if device.type == "cpu" else device.type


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
    return overridden(torch.backends.cudnn, "allow_tf32", False)


def run_in(precision: str, model: nn.Module, images: Tensor) -> Tensor:
    """Run the model in a resolved `precision`, and return its output in the type of `images`."""
    if precision == "fp32":
        with without_tf32(images.device):
            return model(images)
    with torch.autocast(images.device.type, DTYPES[precision]):
        return model(images).to(images.dtype)
