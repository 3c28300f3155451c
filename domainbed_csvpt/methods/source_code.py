"""Computes a digest of the source code of a user's method, so that an edit is noticed."""

import ast
import hashlib
import sys
from collections.abc import Iterable, Iterator
from contextlib import suppress
from functools import cache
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
    trees, specs = [], [module.__spec__]
    for spec in specs:  # the list grows
        has_source = spec and spec.origin and spec.origin.endswith(".py")
        trees.append(ast.parse(Path(str(spec.origin)).read_bytes() if spec and has_source else ""))
        for name in _imported_names(trees[-1], spec and spec.parent):
            with suppress(ImportError, ValueError):  # the name is not that of a module
                if _is_users(name, module) and (found := find_spec(name)) not in [None, *specs]:
                    specs.append(found)
    return trees


def _imported_names(tree: ast.Module, package: str | None) -> Iterator[str]:
    for node in ast.walk(tree):
        if isinstance(node, ast.Import):
            yield from (alias.name for alias in node.names)
        elif isinstance(node, ast.ImportFrom) and (package or not node.level):
            yield (parent := resolve_name("." * node.level + (node.module or ""), package))
            yield from (f"{parent}.{alias.name}" for alias in node.names)


def _is_users(name: str, module: ModuleType) -> bool:
    """Return whether `name` is in the same package as `module`, or is no installed library."""
    top = name.partition(".")[0]
    if top in _LIBRARIES or (spec := find_spec(top)) is None:
        return False
    place = Path(spec.origin or next(iter(spec.submodule_search_locations or ()), ""))
    return top == module.__name__.partition(".")[0] or _LIBRARY_FOLDERS.isdisjoint(place.parts)
