"""`csvpt evaluate`."""

from json import dumps
from typing import Annotated

from typer import Option

from ..errors import InputError
from .options import AnyData, Assignments, Columns, StoredRun, assigned, named_columns

_READING = ("skip_unreadable", "bit_depth")


def evaluate(
    run: StoredRun,
    data: AnyData,
    json: Annotated[bool, Option("--json", help="One JSON object a domain, then all.")] = False,
    only_present_classes: Annotated[
        bool, Option("--only-present-classes", help="Never predict a class that DATA lacks.")
    ] = False,
    columns: Columns = None,
    assignments: Assignments = None,
) -> None:
    """Score a stored model on labelled images, by domain and by class.

    Example: csvpt evaluate run new_site
    """
    if strays := sorted((given := assigned(assignments)).keys() - {*_READING}):
        raise InputError(f"evaluate takes the settings {' and '.join(_READING)}, not {strays[0]}")
    from ..config import Settings, parse_as
    from ..methods.settings import typed
    from ..training.scoring import examine
    from .summary import print_scores

    reading = parse_as(Settings, typed(given))
    lines = examine(run, data, named_columns(columns), reading, only_present_classes)
    if json:
        print(*map(dumps, lines), sep="\n")
    else:
        print_scores(lines)
