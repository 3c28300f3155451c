"""Common-Specific Visual Prompt Tuning on a frozen ViT, for DomainBed and for your own folders.

The names in `__all__` are the whole Python API; every submodule is private.
"""

# Every Python start imports this file, so it imports nothing, not even `typing`.
TYPE_CHECKING = False
if TYPE_CHECKING:
    from .automl.running import auto
    from .methods.base import Method
    from .model.patching import add_prompts
    from .runs.loading import load
    from .training.fitting import fit

__version__ = "0.2.0"
__all__ = ["Method", "add_prompts", "auto", "fit", "load"]

_HOMES = {
    "Method": ".methods.registry",
    "add_prompts": ".model.patching",
    "auto": ".automl.running",
    "fit": ".training.fitting",
    "load": ".runs.loading",
}


def __getattr__(name: str) -> object:
    if name not in _HOMES:
        raise AttributeError(f"module {__name__!r} has no attribute {name!r}")
    from importlib import import_module

    return getattr(import_module(_HOMES[name], __name__), name)


def __dir__() -> list[str]:
    return sorted({*globals(), *__all__})
