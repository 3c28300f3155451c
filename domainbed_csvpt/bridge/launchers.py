"""Adds the launchers `csvpt`, `ray` and `slurm` to DomainBed's `--command_launcher`."""

import shlex
import sys
from collections.abc import Sequence
from contextlib import suppress
from functools import partial
from pathlib import Path

from domainbed import command_launchers

from ..errors import InputError, RunError
from ..sweep import layout
from ..sweep.jobs import Job, is_job
from ..sweep.runner import ENGINES, run_jobs
from .named_datasets import folder_of
from .names import exiting_on_mistakes, refuse_federated, script_arguments, warn_taken


def _launch(launcher: str, commands: Sequence[str]) -> None:
    with exiting_on_mistakes():
        jobs = [Job.from_command(command, folder_of) for command in commands]
        for job in jobs:  # a later `sweep launch` would skip every job whose folder exists
            with suppress(OSError):
                job.folder.rmdir()
        for name in {job.args["algorithm"] for job in jobs}:
            refuse_federated(name)
        moved = layout.moved(jobs)
        if args := script_arguments("sweep"):
            stored = sorted(filter(is_job, Path(args.output_dir).absolute().glob("*")))
            layout.check_unchanged(stored, args.algorithms, jobs)
        folders = layout.write([moved.get(job.folder, job) for job in jobs])
    if not folders:
        print("No new jobs. `csvpt resume OUTPUT_DIR` finishes incomplete ones.", file=sys.stderr)
        return
    try:
        run_jobs(folders, launcher)
    except (InputError, RunError) as error:
        print(f"domainbed-csvpt: {error}", file=sys.stderr)
        sweep = shlex.quote(str(folders[0].parent))
        print(f"To try again: csvpt resume {sweep} --launcher {launcher}", file=sys.stderr)
        # Otherwise `sweep` would print "Launched" and exit with status 0.
        sys.exit(2 if isinstance(error, InputError) else 1)


for _name in ENGINES:
    if _name in command_launchers.REGISTRY:
        warn_taken(f"the launcher {_name}")
    else:
        command_launchers.REGISTRY[_name] = partial(_launch, _name)
