"""Finds DomainBed for the `csvpt` command, which is not run from inside its checkout."""

import os
import sys
from importlib.util import find_spec
from pathlib import Path

from .errors import InputError


def find_checkout() -> Path | None:
    """Return the checkout on the Python path, in $DOMAINBED, here or in ~/DomainBed, if any."""
    spec = find_spec("domainbed")
    importable = [Path(p).parent for p in (spec and spec.submodule_search_locations) or []]
    named = os.environ.get("DOMAINBED")
    others = [Path(named).expanduser()] if named else [Path.cwd(), Path.home() / "DomainBed"]
    holding = (p for p in [*importable, *others] if (p / "domainbed" / "scripts").is_dir())
    return next(holding, None)


def make_importable() -> None:
    checkout = find_checkout()
    if checkout is None:
        raise InputError(
            "DomainBed was not found: set DOMAINBED to a checkout of "
            "github.com/facebookresearch/DomainBed"
        )
    if str(checkout.absolute()) not in sys.path:
        sys.path.append(str(checkout.absolute()))
