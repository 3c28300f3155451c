"""Registers this package in DomainBed. Importing it does so without the start-up hook.

Each module that extends DomainBed does so in its last lines, so either import order works.
"""

import sys

from .. import _startup

if not _startup.disabled() and not _startup.installed():
    _startup.install()
    for _name in [name for name in _startup.BRIDGES if name in sys.modules]:
        _startup.register(_name)
