"""`csvpt resume`."""

from pathlib import Path
from typing import Annotated

from typer import Argument, Option

from .options import Launcher


def resume(
    sweep: Annotated[Path, Argument(help="The --output_dir of a sweep.")],
    launcher: Launcher = "csvpt",
    data_dir: Annotated[
        Path | None, Option(help="The folder that holds the datasets now, if they have moved.")
    ] = None,
) -> None:
    """Finish a sweep's unfinished jobs, each from its last checkpoint.

    Example: csvpt resume sweep --launcher slurm
    """
    from ..sweep.jobs import job_folders
    from ..sweep.layout import check_unchanged, with_data_in, write
    from ..sweep.runner import run_jobs

    folders = job_folders(sweep)
    moved = with_data_in(data_dir, folders) if data_dir else []
    check_unchanged(folders, planned=moved)
    write(moved)
    run_jobs(folders, launcher)
    print(f"All {len(folders)} jobs are done.")
