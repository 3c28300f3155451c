"""Imports users' own methods: the files in CSVPT_METHODS, and installed packages' entry points."""

import hashlib
import inspect
import os
import sys
import traceback
from collections.abc import Callable, Iterator
from contextlib import suppress
from functools import cache, partial
from importlib.metadata import EntryPoints, entry_points
from importlib.util import module_from_spec, spec_from_file_location
from pathlib import Path
from types import ModuleType
from typing import Any

from ..checkout import make_importable
from ..errors import InputError, describe
from .source_code import syntax_trees

VARIABLE = "CSVPT_METHODS"
GROUP = "domainbed_csvpt.methods"
HOW_TO_ADD = f"a method of your own must be installed, or its file named in {VARIABLE}"


def listed_files() -> tuple[str, ...]:
    """Return the files that the variable names, and make its paths absolute for the jobs."""
    files = []
    for part in os.environ.get(VARIABLE, "").split(os.pathsep):
        names = [part] if os.path.isfile(part) else part.replace("\n", ",").split(",")
        files += [os.path.realpath(os.path.expanduser(n.strip())) for n in names if n.strip()]
    if files:
        os.environ[VARIABLE] = os.pathsep.join(files)
    return tuple(dict.fromkeys(files))


def imported(files: tuple[str, ...]) -> Iterator[tuple[str, Any]]:
    """Yield the origin of each file or entry point, and the module or class that it loads."""
    loaders: dict[str, Callable[[], Any]] = {
        f"the entry point {point.name} = {point.value}": point.load for point in _installed()
    }
    loaders |= {file: partial(_import_file, Path(file)) for file in files}
    if loaders:
        with suppress(InputError):  # a file may hold a plain DomainBed algorithm
            make_importable()
    for origin, load in loaders.items():
        try:
            found = load()
            syntax_trees(inspect.getmodule(found))  # now, before the file can be edited
        except (Exception, SystemExit) as error:
            frames = traceback.extract_tb(error.__traceback__)
            lines = [f", line {frame.lineno}" for frame in frames if frame.filename == origin]
            raise InputError(f"{origin}{''.join(lines[-1:])}: {describe(error)}") from error
        yield origin, found


@cache
def _installed() -> EntryPoints:
    return entry_points(group=GROUP)


def _import_file(path: Path) -> ModuleType:
    name = f"csvpt_methods_{hashlib.sha256(os.fsencode(path)).hexdigest()[:12]}"
    spec = spec_from_file_location(name, path)
    if spec is None or not path.is_file():
        raise InputError(f"{VARIABLE} names it, but it is not a .py file")
    sys.modules[name] = module = module_from_spec(spec)
    # Python's cached bytecode can miss an edit that is made within the same second.
    exec(compile(path.read_bytes(), path, "exec"), vars(module))
    return module
