"""Computes a digest of the source code of a user's method, so that an edit is noticed."""

import ast
import hashlib
import sys
from collections.abc import Iterable, Iterator
from contextlib import suppress
from functools import cache
from importlib.machinery import ModuleSpec, PathFinder
from importlib.util import find_spec, resolve_name
from pathlib import Path
from types import ModuleType

_LIBRARIES = {"domainbed", "domainbed_csvpt", *sys.stdlib_module_names}
_LIBRARY_FOLDERS = {"site-packages", "dist-packages"}


def source_digest(kind: type, algorithms: Iterable[type]) -> str:
    """Return a digest of the file that defines `kind`, and of the user's modules that it imports.

    Comments and layout do not count. Neither do the file's other `algorithms`, unless it uses them.
    """
    own, *imported = syntax_trees(sys.modules[kind.__module__])
    others = {other.__name__ for other in algorithms} - {base.__name__ for base in kind.__mro__}
    while True:
        kept = [node for node in own.body if getattr(node, "name", None) not in others]
        used = {n.id for node in kept for n in ast.walk(node) if isinstance(n, ast.Name)}
        if others.isdisjoint(used):
            code = "\n".join(map(ast.unparse, [*kept, *imported]))
            return hashlib.sha256(code.encode()).hexdigest()[:32]
        others -= used


@cache
def syntax_trees(module: ModuleType) -> list[ast.Module]:
    """Parse a module, and the user's modules that it imports directly or indirectly.

    The result is cached, since a later edit does not change the code that this process runs.
    """
    trees, files = [], [(getattr(module, "__file__", None) or "", module.__package__)]
    for file, package in files:  # the list grows
        trees.append(ast.parse(Path(file).read_bytes() if file.endswith(".py") else ""))
        for name in _imported_names(trees[-1], package):
            with suppress(ImportError, ValueError, KeyError):  # it is not the name of a module
                spec = _find_module(name)
                if spec and _is_users(spec, module) and spec.origin not in dict(files):
                    files.append((str(spec.origin), spec.parent))
    return trees


def _imported_names(tree: ast.Module, package: str | None) -> Iterator[str]:
    for node in ast.walk(tree):
        if isinstance(node, ast.Import):
            yield from (alias.name for alias in node.names)
        elif isinstance(node, ast.ImportFrom) and (package or not node.level):
            yield (parent := resolve_name("." * node.level + (node.module or ""), package))
            yield from (f"{parent}.{alias.name}" for alias in node.names)


def _find_module(name: str) -> ModuleSpec | None:
    """Find a module without importing the packages that contain it, which could run any code."""
    if "." not in name:
        return None if name in _LIBRARIES else find_spec(name)
    parent = _find_module(name.rpartition(".")[0])
    return PathFinder.find_spec(name, parent.submodule_search_locations or []) if parent else None


def _is_users(spec: ModuleSpec, module: ModuleType) -> bool:
    """Return whether `spec` is a file in the package of `module`, or outside the libraries."""
    same_package = spec.name.partition(".")[0] == module.__name__.partition(".")[0]
    folders = Path(spec.origin or "").parts
    return spec.has_location and (same_package or _LIBRARY_FOLDERS.isdisjoint(folders))
