"""`csvpt sweep`."""

from pathlib import Path
from typing import Annotated

from typer import Argument, Option

from .options import Assignments, Launcher, assigned


def sweep(
    file: Annotated[Path, Argument(metavar="FILE.toml", help="A sweep file.")],
    out: Annotated[Path, Option(metavar="SWEEP", help="The folder for its jobs.")],
    data_dir: Annotated[Path | None, Option(help="The folder of DomainBed's datasets.")] = None,
    launcher: Launcher = "csvpt",
    dry_run: Annotated[
        bool, Option("--dry-run", help="Check everything, and print the jobs and their hours.")
    ] = False,
    assignments: Assignments = None,
) -> None:
    """Run a sweep file's jobs. Run it again to finish them after an interruption.

    --set takes the file's keys as well as settings, such as steps=100 or datasets=PACS,VLCS.

    Example: csvpt sweep sweeps/table-3.toml --data-dir DATA --out table-3 --dry-run
    """
    from ..sweep.execution import find_kind
    from ..sweep.runner import find_launcher
    from ..sweep.spec import read_sweep_file

    spec = read_sweep_file(file, assigned(assignments))
    find_launcher(launcher)
    planned = find_kind(spec.kind)(spec, data_dir, out)
    if dry_run:
        print(planned.describe())
    else:
        planned.run(launcher)
