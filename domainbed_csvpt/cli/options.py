"""The arguments that several commands take."""

import re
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
ANY_DATA_HELP = (
    "A folder, DATA/<domain>/<class>/<images> or DATA/<class>/<images>, or a CSV file of path and "
    "label, and perhaps domain and group."
)
AnyData = Annotated[Path, Argument(help=ANY_DATA_HELP)]
Columns = Annotated[
    str | None,
    Option(metavar="ROLE=NAME,...", help="A CSV file's own names: path=file,domain=camera."),
]
TestDomains = Annotated[
    list[str] | None,
    Option(metavar="NAME", help="A domain to score, and never train on. May be repeated."),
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


def assigned(
    assignments: list[str] | None, flag: str = "--set", form: str = "KEY=VALUE, such as lr=3e-4"
) -> dict[str, str]:
    values: dict[str, str] = {}
    for assignment in assignments or []:
        key, equals, value = (part.strip() for part in assignment.partition("="))
        if not equals:
            raise InputError(f"{flag} {assignment} should be {form}")
        if values.setdefault(key, value) != value:
            raise InputError(f"{flag} gives {key} twice, as {values[key]} and as {value}")
    return values


def named_columns(text: str | None) -> dict[str, str]:
    """A comma ends a name only before the next role."""
    parts = re.split(r",(?=[^,=]*=)", text) if text else None
    return assigned(parts, "--columns", "ROLE=NAME, such as label=species")
