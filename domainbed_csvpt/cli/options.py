"""The arguments that several commands take."""

from pathlib import Path
from typing import Annotated, Any

from typer import Argument, Option
from typer.core import TyperCommand

from ..errors import InputError

DATA_HELP = "A folder, DATA/<domain>/<class>/<images>, or a CSV file of path, label and domain."
Data = Annotated[Path, Argument(help=DATA_HELP)]
NewRun = Annotated[Path, Option(metavar="RUN", help="The run folder to write.")]
StoredRun = Annotated[Path, Argument(help="A run folder, or a model.pkl of our algorithms.")]
Launcher = Annotated[str, Option(help="csvpt, ray or slurm.")]
Assignments = Annotated[
    list[str] | None,
    Option("--set", metavar="KEY=VALUE", help="A setting, such as lr=3e-4. May be repeated."),
]


class Command(TyperCommand):
    """What typer's annotations can't say."""

    def __init__(self, *args: Any, **kwargs: Any) -> None:
        super().__init__(*args, **kwargs)
        for option in self.params:
            if option.metavar == "A B":
                option.nargs = 2


def assigned(assignments: list[str] | None) -> dict[str, str]:
    values: dict[str, str] = {}
    for assignment in assignments or []:
        key, equals, value = (part.strip() for part in assignment.partition("="))
        if not equals:
            raise InputError(f"--set {assignment} should be KEY=VALUE, such as lr=3e-4")
        if values.setdefault(key, value) != value:
            raise InputError(f"--set gives {key} twice, as {values[key]} and as {value}")
    return values
