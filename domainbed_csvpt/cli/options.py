"""The arguments that several commands take."""

from itertools import pairwise, takewhile
from pathlib import Path
from typing import Annotated, Any

from typer import Argument, Option
from typer.core import TyperCommand

from ..errors import InputError
from ..files import refuse_link_loop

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

    def parse_args(self, context: Any, args: list[str]) -> list[str]:
        """Of an option that is given twice, the parser would keep the last without a word."""
        words = [*takewhile(lambda word: word != "--", args), ""]
        for option in self.params:
            if option.multiple or getattr(option, "is_flag", True):
                continue
            values = {after for word, after in pairwise(words) if word in option.opts}
            values |= {
                w.partition("=")[2]
                for w in words
                if "=" in w and w.partition("=")[0] in option.opts
            }
            if len(values) > 1:
                raise InputError(
                    f"{option.opts[0]} takes one value, not {' and '.join(sorted(values))}"
                )
        return super().parse_args(context, args)

    def invoke(self, context: Any) -> Any:
        for option in self.params:
            value = context.params.get(option.name)
            if option.type.name == "path" and value:
                for path in value if isinstance(value, list | tuple) else [value]:
                    refuse_link_loop(path)
        return super().invoke(context)


def assigned(assignments: list[str] | None) -> dict[str, str]:
    values: dict[str, str] = {}
    for assignment in assignments or []:
        key, equals, value = (part.strip() for part in assignment.partition("="))
        if not equals:
            raise InputError(f"--set {assignment} should be KEY=VALUE, such as lr=3e-4")
        if values.setdefault(key, value) != value:
            raise InputError(f"--set gives {key} twice, as {values[key]} and as {value}")
    return values
