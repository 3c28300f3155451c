"""Saves and restores an algorithm's training state, as data that loads with `weights_only=True`.

DomainBed's algorithms keep optimisers, counters and moving averages in plain attributes, which
`state_dict()` leaves out, and a pickle of the whole object could run code when it is read.
So the attributes are walked, and later put back into a new algorithm.
"""

import random
from collections.abc import Callable
from typing import Any

import numpy as np
import torch
from torch import Tensor, nn

from ..config import Settings
from ..errors import RunError
from ..methods.base import Method
from ..runs.records import check_entries

Node = tuple[str, Any]

_MEMBERS = {"_parameters", "_buffers", "_modules"}
_MODULE_INTERNALS = vars(nn.Module()).keys() - _MEMBERS
_PLAIN = (bool, int, float, str, type(None))


def capture(value: Any, seen: set[int] | None = None) -> Node:
    seen = set() if seen is None else seen
    if isinstance(value, np.generic):
        value = value.item()
    if type(value) in _PLAIN:
        return "plain", value
    if isinstance(value, Tensor):
        return "tensor", (value.detach(), value.is_cpu, value.requires_grad)
    if isinstance(value, np.ndarray):
        return "array", torch.from_numpy(value.copy())
    if isinstance(value, dict):
        return "dict", {k: capture(v, seen) for k, v in value.items() if type(k) in _PLAIN}
    if type(value) in (list, tuple):
        return type(value).__name__, [capture(item, seen) for item in value]
    if id(value) in seen or not _has_state(value):
        return "fixed", None
    seen.add(id(value))
    if not isinstance(value, nn.Module) and hasattr(value, "load_state_dict"):
        return "state_dict", capture(value.state_dict(), seen)
    skipped = {*_MODULE_INTERNALS, *getattr(value, "not_saved", ())}
    return "object", capture({k: v for k, v in vars(value).items() if k not in skipped}, seen)


def restore(
    algorithm: nn.Module, node: Node, device: torch.device, step: Callable[[], object]
) -> None:
    """Give a new `algorithm` the captured state. `step` must have it take one training step."""
    if is_ours := isinstance(algorithm, Method):
        step()  # which may make attributes
        _check_names(algorithm, capture(algorithm), node, type(algorithm).__name__)
    (first := _Restorer(device, node)).put(algorithm, node)
    if is_ours and not first.incomplete:
        return
    # Some networks and optimisers are made only by a step, and only in a later phase of training.
    step()
    restorer = _Restorer(device, node)
    restorer.put(algorithm, node)
    if restorer.incomplete:
        raise RunError(
            "this algorithm's state can't be rebuilt, so it can't be resumed: "
            "delete the job's checkpoint.pt to start it again"
        )


def _check_names(module: nn.Module, now: Node, saved: Node, path: str) -> None:
    """Raise if the checkpoint's attribute names differ from the module's.

    A library's plain attributes change with its releases, so only its tensors are compared.
    """
    is_library = type(module).__module__.startswith(("torch.", "timm.", "open_clip."))
    sides = []
    for _, (_, attributes) in (saved, now):
        members = {k: v for kind in _MEMBERS for k, v in attributes[kind][1].items()}
        sides.append(members if is_library else attributes | members)
    stateless = {name for side in sides for name, node in side.items() if node[0] == "fixed"}
    unset = {name for name, node in sides[1].items() if node[0] == "plain" and node[1] is None}
    stateless |= {*unset, *getattr(module, "idle_state", ())} - sides[0].keys()
    if is_library:
        stateless |= {name for side in sides for name, node in side.items() if _is_empty(node)}
    stateless |= {*getattr(module, "not_saved", ())}
    found, expected = (side.keys() - stateless for side in sides)
    check_entries(found, expected, f"the checkpoint's {path}")
    for name, child in module.named_children():
        if name not in stateless:
            _check_names(child, sides[1][name], sides[0][name], f"{path}.{name}")


def _is_empty(node: Node) -> bool:
    """Return whether it is an unset member, or a module with no tensors, such as a dropout."""
    if node[0] != "object" or not (attributes := node[1][1]).keys() >= _MEMBERS:
        return node[0] == "plain"
    return all(_is_empty(member) for kind in _MEMBERS for member in attributes[kind][1].values())


class _Restorer:
    def __init__(self, device: torch.device, saved: Node | None = None) -> None:
        self.device, self.incomplete = device, False
        # A checkpoint from a CPU does not say which tensors must stay on the CPU.
        self._moves_all = saved is not None and not _used_accelerator(saved)

    def put(self, target: Any, node: Node) -> Any:
        """Return `target` with the captured values. It is changed in place where possible."""
        kind, saved = node
        match kind:
            case "plain":
                return saved
            case "array":
                return saved.numpy().copy()
            case "tensor":
                tensor, on_cpu, requires_grad = saved
                if not isinstance(target, nn.Parameter):
                    home = "cpu" if on_cpu and not self._moves_all else self.device
                    return tensor.to(
                        target.device if isinstance(target, Tensor) else home, copy=True
                    )
                target.data.copy_(tensor)
                target.requires_grad_(requires_grad)
            case "dict":
                target = target if isinstance(target, dict) else {}
                for key, item in saved.items():
                    target[key] = self.put(target.get(key), item)
            case "list" | "tuple":
                olds = iter(target if isinstance(target, list | tuple) else ())
                items = [self.put(next(olds, None), item) for item in saved]
                return items if kind == "list" else tuple(items)
            case "state_dict" | "object" if target is None:
                self.incomplete |= not _is_empty(node)
            case "state_dict":
                # It is empty for a loss scaler that was off, on another node's GPU perhaps.
                if state := _Restorer(self.device).put(None, saved):
                    target.load_state_dict(state)
            case "object":
                self.put(vars(target), saved)
        return target


def _used_accelerator(node: Node) -> bool:
    match node:
        case "tensor", (_, on_cpu, _):
            return not on_cpu
        case "dict", items:
            return any(map(_used_accelerator, items.values()))
        case "list" | "tuple", items:
            return any(map(_used_accelerator, items))
        case "object" | "state_dict", inner:
            return _used_accelerator(inner)
    return False


def capture_random(device: torch.device) -> Node:
    states = [random.getstate(), np.random.get_state(), torch.get_rng_state()]
    if device.type != "cpu":
        states.append(torch.get_device_module(device).get_rng_state())
    return capture(states)


def restore_random(node: Node, device: torch.device) -> None:
    python, numpy, cpu, *accelerator = _Restorer(device).put(None, node)
    random.setstate(python)
    np.random.set_state(numpy)
    torch.set_rng_state(cpu)
    if accelerator and device.type != "cpu":
        torch.get_device_module(device).set_rng_state(accelerator[0])


def _has_state(value: object) -> bool:
    if isinstance(value, nn.Module):
        return True
    # Our own plain objects are frozen: the backbone, the settings and the encoder.
    ours = type(value).__module__.startswith("domainbed_csvpt.") or isinstance(value, Settings)
    return hasattr(value, "__dict__") and not callable(value) and not ours
