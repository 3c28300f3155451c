"""`csvpt doctor`."""

from pathlib import Path
from typing import Annotated

from typer import Argument

from .options import ANY_DATA_HELP, Assignments, Columns, assigned, named_columns


def doctor(
    data: Annotated[Path | None, Argument(help=ANY_DATA_HELP)] = None,
    columns: Columns = None,
    assignments: Assignments = None,
) -> None:
    """Check the plugin, DomainBed, the weights, the device, and the data if given.

    DATA may also be DomainBed's --data_dir: its benchmarks are then checked for completeness.

    Example: csvpt doctor photos --set backbone=hf:facebook/dinov2-small
    """
    from ..methods.base import Method
    from ..methods.settings import configure, typed
    from .doctor_data import examine_data
    from .doctor_setup import examine_setup

    settings = configure(Method, typed(assigned(assignments)))
    examine_setup(settings)
    if data is not None:  # only that it can't be used is an error
        examine_data(data, named_columns(columns), settings)
