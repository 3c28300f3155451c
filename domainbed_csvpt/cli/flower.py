"""`csvpt flower`: Flower's own programs, with all that calls out turned off."""

import os
import sysconfig
from importlib.util import find_spec

import typer

from ..errors import import_extra

QUIET = {
    "FLWR_TELEMETRY_ENABLED": "0",
    "FLWR_DISABLE_UPDATE_CHECK": "1",
    "FLWR_DISABLE_RUNTIME_DEPENDENCY_INSTALLATION": "1",
}


def flower(context: typer.Context) -> None:
    """Run Flower with its telemetry, update check and package installs off.

    `server ...` is flower-superlink, `client ...` is flower-supernode, and all else goes to flwr.

    Example: csvpt flower client --superlink server:8000 --node-config 'data="photos"'
    """
    arguments = context.args
    if find_spec("flwr") is None:
        import_extra("flwr", "flwr")
    command = ["flwr", *arguments]
    if arguments and arguments[0] in ("server", "client"):
        command[:2] = ["flower-superlink" if arguments[0] == "server" else "flower-supernode"]
    # They start further programs by name, which must be this environment's.
    path = os.pathsep.join([sysconfig.get_path("scripts"), *os.get_exec_path()])
    os.execvpe(command[0], command, QUIET | os.environ | {"PATH": path})
