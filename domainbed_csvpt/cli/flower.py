"""`csvpt flower`: Flower's own programs, with all that calls out turned off."""

import os
import sysconfig
from collections.abc import Sequence
from importlib.util import find_spec
from typing import NoReturn

from ..errors import import_extra

QUIET = {
    "FLWR_TELEMETRY_ENABLED": "0",
    "FLWR_DISABLE_UPDATE_CHECK": "1",
    "FLWR_DISABLE_RUNTIME_DEPENDENCY_INSTALLATION": "1",
}


def run_flower(arguments: Sequence[str]) -> NoReturn:
    if find_spec("flwr") is None:
        import_extra("flwr", "flwr")
    command = ["flwr", *arguments]
    if arguments and arguments[0] in ("server", "client"):
        command[:2] = ["flower-superlink" if arguments[0] == "server" else "flower-supernode"]
    # They start further programs by name, which must be this environment's.
    path = os.pathsep.join([sysconfig.get_path("scripts"), *os.get_exec_path()])
    os.execvpe(command[0], command, QUIET | os.environ | {"PATH": path})
