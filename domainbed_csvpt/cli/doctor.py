"""`csvpt doctor`."""

from pathlib import Path
from typing import Annotated

from typer import Argument

from .options import ANY_DATA_HELP, Assignments, Columns, Images, assigned, named_columns


def doctor(
    data: Annotated[Path | None, Argument(help=ANY_DATA_HELP)] = None,
    columns: Columns = None,
    images: Images = None,
    assignments: Assignments = None,
) -> None:
    """Check the plugin, DomainBed, the weights, the device, and the data if given.

    DATA may also be DomainBed's --data_dir: its benchmarks are then checked for completeness.

    Example: csvpt doctor photos --set backbone=hf:facebook/dinov2-small
    """
    from ..methods.base import Method
    from ..methods.settings import configure, typed
    from .doctor_data import check_data
    from .doctor_setup import check_setup

    settings = configure(Method, typed(assigned(assignments)))
    check_setup(settings)
    if data is not None:
        check_data(data, named_columns(columns), images, settings)
