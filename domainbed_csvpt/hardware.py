"""Which device and precision this machine is best used with."""

import os
import re
from contextlib import suppress
from pathlib import Path

import torch
from torch import Tensor, nn

DTYPES = {"fp32": torch.float32, "bf16": torch.bfloat16, "fp16": torch.float16}


def default_device() -> torch.device:
    accelerator = torch.accelerator.is_available() and torch.accelerator.current_accelerator()
    return accelerator or torch.device("cpu")


def usable_cores() -> int:
    """The cores that this process may use, which on a cluster are fewer than the node's."""
    return len(os.sched_getaffinity(0)) if hasattr(os, "sched_getaffinity") else os.cpu_count() or 1


def describe_device() -> str:
    device = default_device()
    if device.type == "cuda":
        return f"cuda: {torch.cuda.get_device_name()}"
    return f"cpu: {usable_cores()} cores" if device.type == "cpu" else device.type


def peak_memory_gb() -> float | None:
    """A GPU's tensors, or else all that this process held in memory. None where that is unknown."""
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
    """Turn "auto" into a 16-bit type only where it is native: emulated, it is slower than fp32."""
    if precision != "auto":
        return precision
    if device.type == "cuda":
        if torch.cuda.is_bf16_supported(including_emulation=False):
            return "bf16"
        # Tensor cores came with compute capability 7.
        return "fp16" if torch.cuda.get_device_capability(device)[0] >= 7 else "fp32"
    if device.type == "cpu" and (
        torch.cpu._is_avx512_bf16_supported() or torch.cpu._is_amx_tile_supported()
    ):
        return "bf16"
    return "fp32"


def run_in(precision: str, model: nn.Module, images: Tensor) -> Tensor:
    """The model's output, computed in a resolved `precision`, in the type of `images`."""
    if precision == "fp32":
        return model(images)
    with torch.autocast(images.device.type, DTYPES[precision]):
        return model(images).to(images.dtype)
