"""A pretend GPU, for machines with none. It changes torch for good, so it needs its own process.

A tensor is "on the device" if its storage is marked. It then reports cuda:0, but computes on the
CPU. Mixing it with an unmarked one raises, as on CUDA, and every wait for the device is counted.
A mark on the storage follows views, `.data` and autograd, which a tensor subclass does not.
"""

from contextlib import contextmanager
from types import SimpleNamespace

import torch
from torch import Tensor
from torch.overrides import TorchFunctionMode
from torch.utils._python_dispatch import TorchDispatchMode
from torch.utils._pytree import tree_leaves, tree_map

CUDA, CPU = torch.device("cuda", 0), torch.device("cpu")
aten = torch.ops.aten
_WAITS = {aten._local_scalar_dense, aten.nonzero, aten.bincount, aten._unique2, aten.equal}
_TAKE_CPU_INDICES = {aten.index, aten.index_put_, aten.index_put, aten._index_put_impl_}
state = SimpleNamespace(waits=0, making=False, on=False, seed=None, watched=None)


def on_device(value):
    with torch._C.DisableTorchFunction():
        return isinstance(value, Tensor) and hasattr(value.untyped_storage(), "is_pretend")


def _is_cuda(value):
    return isinstance(value, str | torch.device) and str(value).startswith("cuda")


def _mark(value):
    if isinstance(value, Tensor):
        value.untyped_storage().is_pretend = True
    return value


class _Move(torch.autograd.Function):
    @staticmethod
    def forward(context, x, to_device):
        context.to_device, state.making = to_device, None
        return _mark(x.clone()) if to_device else x.clone()

    @staticmethod
    def backward(context, gradient):
        before = state.making
        try:
            return _Move.apply(gradient, not context.to_device), None
        finally:
            state.making = before


def _move(x, to_device, non_blocking=False):
    if on_device(x) == to_device:
        return x
    state.waits += not (to_device and non_blocking)
    return _Move.apply(x, to_device)


class _Functions(TorchFunctionMode):
    """What Python sees: `.device`, `.to` and `device=`."""

    def __torch_function__(self, function, types, args=(), kwargs=None):
        kwargs, name = dict(kwargs or {}), getattr(function, "__name__", "")
        here = bool(args) and on_device(args[0])
        if name == "__get__" and here:
            faked = {Tensor.device: CUDA, Tensor.is_cuda: True, Tensor.is_cpu: False}
            if function.__self__ in faked:
                return faked[function.__self__]
        if name in ("numpy", "__array__") and here:
            raise TypeError("can't convert cuda:0 device type tensor to numpy")
        state.waits += here and name == "tolist"
        before, places = state.making, [*args[1:], *kwargs.values()]
        inputs = args[:1] if name == "__deepcopy__" else tree_leaves((args, kwargs))  # not its memo
        state.making = any(map(on_device, inputs))
        try:
            if name in ("cuda", "cpu"):
                return _move(args[0], name == "cuda")
            if name in ("to", "type_as") and isinstance(args[0], Tensor):
                named = [p for p in places if isinstance(p, str | torch.device | Tensor)]
                wanted = (_is_cuda(named[0]) or on_device(named[0])) if named else here
                real = tree_map(lambda x: CPU if _is_cuda(x) else x, (args, kwargs))
                state.making = here
                quick = kwargs.get("non_blocking") or any(p is True for p in args[1:])
                return _move(function(*real[0], **real[1]), wanted, quick)
            if kwargs.get("device") is not None and str(kwargs["device"]) != "meta":
                wanted, kwargs["device"] = _is_cuda(kwargs["device"]), CPU
                if name in ("tensor", "as_tensor") or name.endswith("_like"):
                    state.making = here
                    return _move(function(*args, **kwargs), wanted, name.endswith("_like"))
                state.making = wanted
            return function(*args, **kwargs)
        finally:
            state.making = before


class _Operators(TorchDispatchMode):
    """What the kernels see, in the backward pass too."""

    def __torch_dispatch__(self, operator, types, args=(), kwargs=None):
        kwargs, packet = kwargs or {}, operator.overloadpacket
        if state.making is None:  # a copy between the two
            return operator(*args, **kwargs)
        tensors = [x for x in tree_leaves((args, kwargs)) if isinstance(x, Tensor)]
        there = [on_device(x) for x in tensors]
        if packet is aten.copy_:
            state.waits += there[0] != there[1] and tensors[1].ndim > 0
            return operator(*args, **kwargs)
        strays = [x for x, on in zip(tensors, there, strict=True) if not on and x.ndim]
        if packet in _TAKE_CPU_INDICES and there[0]:
            state.waits += any(x.dtype == torch.bool for x in tensors[1:])
            strays = [x for x in strays if x.is_floating_point()]
        if any(there) and strays:
            raise RuntimeError(f"{operator} expected one device, but found cuda:0 and cpu")
        state.waits += any(there) and packet in _WAITS
        result = operator(*args, **kwargs)
        return tree_map(_mark, result) if any(there) or (state.making and not tensors) else result


def _watch_for_waits(mode):
    before, state.watched = state.watched, state.waits if mode == "error" else None
    if before not in (None, state.waits):
        raise RuntimeError("called a synchronizing CUDA operation")


def install():
    autocast, group = torch.autocast, torch.optim.Optimizer._group_tensors_by_device_and_dtype

    def grouped(lists, with_indices=False):
        device = CUDA if on_device(lists[0][0]) else CPU
        return {(device, dtype): v for (_, dtype), v in group(lists, with_indices).items()}

    torch.autocast = lambda device_type, *a, **k: autocast("cpu", *a, **k)
    torch.optim.Optimizer._group_tensors_by_device_and_dtype = staticmethod(grouped)
    empty = torch.empty
    torch.empty = lambda *a, pin_memory=False, **k: empty(*a, **k)
    Tensor.pin_memory, Tensor.is_pinned = lambda x: x, lambda x: True
    torch.accelerator.is_available = torch.cuda.is_available = lambda: state.on
    torch.accelerator.current_accelerator = lambda *_, **__: (
        torch.device("cuda") if state.on else None
    )
    answers = {
        "is_bf16_supported": True, "get_device_capability": (8, 0), "get_device_name": "pretend",
        "is_current_stream_capturing": False, "max_memory_allocated": 0, "set_rng_state": None,
        "get_rng_state": torch.zeros(16, dtype=torch.uint8), "manual_seed_all": None,
        "set_device": None, "synchronize": None,
    }  # fmt: skip
    for name, answer in answers.items():
        setattr(torch.cuda, name, lambda *_, answer=answer, **__: answer)
    torch.accelerator.synchronize = torch.cuda.synchronize
    torch.cuda.device_count = lambda: int(state.on)
    torch.cuda.manual_seed = lambda seed: setattr(state, "seed", seed)
    torch.cuda.set_sync_debug_mode = _watch_for_waits
    for name in ("_cuda_graph_capture_health_check", "_accelerator_graph_capture_health_check"):
        setattr(torch.optim.Optimizer, name, lambda _: None)


@contextmanager
def plugged_in():
    state.on = True
    try:
        with _Functions(), _Operators():
            yield state
    finally:
        state.on = False


def plug_in_for_good():
    """For the rehearsal of `make test-gpu`. Torch can't compile for this device."""
    if state.on:  # a virtual environment runs its .pth files twice
        return
    install()
    torch.compile = lambda function, **_: function
    state.on = True
    _Functions().__enter__()
    _Operators().__enter__()
