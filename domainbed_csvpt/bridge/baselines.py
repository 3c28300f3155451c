"""Adapts stock algorithms to fine-tune our backbones, and refuses those that can't."""

import inspect
from contextlib import suppress
from functools import wraps
from importlib import import_module
from typing import Any

import torch
from torch.nn.attention import SDPBackend, sdpa_kernel

from ..display import notify
from ..errors import InputError
from ..hardware import default_device
from .settings import check_foreign_backbone, uses_our_backbone


def check_can_fine_tune(algorithm_class: type, *, has_cuda: bool) -> None:
    obstacles = (_obstacle(kind, has_cuda) for kind in algorithm_class.__mro__)
    if obstacle := next(filter(None, obstacles), None):
        raise InputError(f"{algorithm_class.__name__} can't fine-tune a backbone: {obstacle}")


def _obstacle(kind: type, has_cuda: bool) -> str | None:
    match kind.__name__:
        case "ARM":
            return "it adds a fourth channel to each image, and a pretrained ViT takes three"
        case "URM":
            return "its code accepts only DomainBed's own networks"
        case "TRM" | "RDM" if not has_cuda:
            return "its code needs CUDA, and there is none here"
        case "Fishr" if import_module("domainbed.algorithms").backpack is None:
            return "it needs backpack: run pip install backpack-for-pytorch"
    return None


def device_for(algorithm_class: type) -> torch.device:
    """Return the device to train on. A stock algorithm whose code names CUDA can't use MPS."""
    device = default_device()
    if device.type in ("cpu", "cuda") or hasattr(algorithm_class, "csvpt_name"):
        return device
    for kind in algorithm_class.__mro__[: algorithm_class.__mro__.index(torch.nn.Module)]:
        with suppress(OSError, TypeError):  # it has no source to read
            if "cuda" in inspect.getsource(kind):
                notify(
                    f"{algorithm_class.__name__} knows only CUDA and the CPU, so it runs on the CPU"
                )
                return torch.device("cpu")
    return device


def adapt_stock_algorithms(algorithms: Any) -> None:
    stock_init = algorithms.Algorithm.__init__

    @wraps(stock_init)
    def __init__(self: Any, *args: Any, **kwargs: Any) -> None:
        stock_init(self, *args, **kwargs)
        hparams = getattr(self, "hparams", None) or {}
        if uses_our_backbone(hparams):
            check_can_fine_tune(type(self), has_cuda=torch.cuda.is_available())
        check_foreign_backbone(type(self), hparams)

    algorithms.Algorithm.__init__ = __init__
    if hasattr(algorithms, "IGA"):
        _allow_second_derivatives(algorithms.IGA)


def _allow_second_derivatives(algorithm_class: Any) -> None:
    """Make `update` use plain attention, since fused attention has no second derivatives."""
    stock_update = algorithm_class.update

    @wraps(stock_update)
    def update(self: Any, *args: Any, **kwargs: Any) -> Any:
        if not uses_our_backbone(self.hparams):
            return stock_update(self, *args, **kwargs)
        with sdpa_kernel(SDPBackend.MATH):
            return stock_update(self, *args, **kwargs)

    algorithm_class.update = update
