"""Imports the matching bridge module right after each DomainBed module that we extend.

This runs at every Python start, so at the top it imports only what is loaded by then.
"""

import os
import sys

TYPE_CHECKING = False
if TYPE_CHECKING:
    from collections.abc import Sequence
    from importlib.machinery import ModuleSpec
    from types import ModuleType
    from typing import Any

BRIDGES = {
    "domainbed.algorithms": "domainbed_csvpt.bridge.algorithms",
    "domainbed.command_launchers": "domainbed_csvpt.bridge.launchers",
    "domainbed.datasets": "domainbed_csvpt.bridge.datasets",
    "domainbed.hparams_registry": "domainbed_csvpt.bridge.hparams",
    "domainbed.networks": "domainbed_csvpt.bridge.networks",
}


def disabled() -> bool:
    return os.environ.get("CSVPT_DISABLE", "").lower() not in ("", "0", "false", "no")


def installed() -> bool:
    return any(isinstance(finder, _Finder) for finder in sys.meta_path)


def install() -> None:
    if not disabled() and not installed():
        sys.meta_path.insert(0, _Finder())


def register(name: str) -> None:
    """Extend the imported DomainBed module `name`. A failure leaves it as it was."""
    from importlib import import_module

    try:
        _refuse_other_api()
        import_module(BRIDGES[name])
    except Exception as error:
        print(f"domainbed-csvpt: not registered in {name}: {error!r}", file=sys.stderr)


def _refuse_other_api() -> None:
    for folder in sys.modules["domainbed"].__path__:
        if os.path.isfile(os.path.join(folder, "algorithms", "__init__.py")):
            raise ImportError(
                f"{folder} is laid out like the SWAD and MIRO fork, which has another API; "
                "use github.com/facebookresearch/DomainBed, or set CSVPT_DISABLE=1"
            )


class _Finder:
    def find_spec(
        self, name: str, path: "Sequence[str] | None", target: "ModuleType | None" = None
    ) -> "ModuleSpec | None":
        if name not in BRIDGES or disabled():
            return None
        for finder in sys.meta_path:
            if not isinstance(finder, _Finder) and (spec := finder.find_spec(name, path, target)):
                spec.loader = _Loader(spec.loader)  # type: ignore[assignment]
                return spec
        return None


class _Loader:
    def __init__(self, loader: "Any") -> None:
        self._loader = loader

    def __getattr__(self, name: str) -> "Any":
        return getattr(self._loader, name)

    def exec_module(self, module: "Any") -> None:
        module.__loader__ = module.__spec__.loader = self._loader
        self._loader.exec_module(module)
        register(module.__name__)
