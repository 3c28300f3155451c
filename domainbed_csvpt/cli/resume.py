"""`csvpt resume`."""

from pathlib import Path
from typing import Annotated

from typer import Argument

from .options import Launcher


def resume(
    sweep: Annotated[Path, Argument(help="The --output_dir of a sweep.")],
    launcher: Launcher = "csvpt",
) -> None:
    """Finish a sweep's unfinished jobs, each from its last checkpoint.

    Example: csvpt resume sweep --launcher slurm
    """
    from ..sweep.jobs import job_folders
    from ..sweep.layout import check_unchanged
    from ..sweep.runner import run_jobs

    check_unchanged(folders := job_folders(sweep))
    run_jobs(folders, launcher)
    print(f"All {len(folders)} jobs are done.")
