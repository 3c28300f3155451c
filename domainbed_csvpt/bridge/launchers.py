"""`--command_launcher csvpt`, `ray` and `slurm`."""

import shlex
import sys
from collections.abc import Sequence
from functools import partial

from domainbed import command_launchers

from ..errors import InputError, RunError
from ..sweep.jobs import Job
from ..sweep.runner import ENGINES, run_jobs
from .named_datasets import folder_of
from .names import warn_taken


def _launch(launcher: str, commands: Sequence[str]) -> None:
    if not commands:
        print("No new jobs. `csvpt resume OUTPUT_DIR` finishes incomplete ones.", file=sys.stderr)
        return
    folders = []
    try:
        # This comes first: no later `sweep launch` passes on a job whose folder exists.
        folders = [Job.from_command(command, folder_of).write() for command in commands]
        run_jobs(folders, launcher)
    except (InputError, RunError) as error:
        print(f"domainbed-csvpt: {error}", file=sys.stderr)
        if folders:
            sweep = shlex.quote(str(folders[0].parent))
            print(f"To try again: csvpt resume {sweep} --launcher {launcher}", file=sys.stderr)
        # Or `sweep` would go on to say "Launched", and exit with 0.
        sys.exit(2 if isinstance(error, InputError) else 1)


def _register() -> None:
    for name in ENGINES:
        if name in command_launchers.REGISTRY:
            warn_taken(f"the launcher {name}")
        else:
            command_launchers.REGISTRY[name] = partial(_launch, name)


_register()
