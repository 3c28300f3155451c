"""The arguments that several commands take."""

import re
import signal
import sys
from collections.abc import Callable, Iterator, Sequence
from contextlib import contextmanager
from functools import wraps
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
    Option(metavar="ROLE=NAME,...", help="A CSV file's own names: path=file,split=set,test=2."),
]
Images = Annotated[
    Path | None, Option(metavar="FOLDER", help="Where a CSV file's images are. Default: beside it.")
]
TestDomains = Annotated[
    list[str] | None,
    Option(metavar="NAME", help="A domain to score, and never train on. May be repeated."),
]


class Command(TyperCommand):
    """A command that reads `--option A B`, and refuses two values for an option that takes one."""

    def parse_args(self, context: Any, args: list[str]) -> list[str]:
        words = list(takewhile(lambda word: word != "--", args))
        rest = args[len(words) :]
        for option in self.params:
            if option.metavar == "A B":
                words = _split_pairs(words, option.opts[0])
            elif not (option.multiple or getattr(option, "is_flag", True)):
                _refuse_two_values(words, option.opts)
        return super().parse_args(context, words + rest)

    def get_help(self, context: Any) -> str:
        # typer 0.20 escapes "[required]" for rich, even when rich does not print the help.
        return super().get_help(context).replace("\\[", "[")


def _split_pairs(words: list[str], flag: str) -> list[str]:
    """Rewrite `FLAG A B` as `FLAG A FLAG B`, because typer has no option for a list of pairs."""
    result, remaining = [], iter(words)
    for word in remaining:
        name, equals, first = word.partition("=")
        if name != flag:
            result.append(word)
            continue
        pair = first if equals else next(remaining, "-"), next(remaining, "-")
        if any(value.startswith("-") for value in pair):
            raise InputError(f"{flag} takes two values, as in {flag} A B")
        result += [flag, pair[0], flag, pair[1]]
    return result


def _refuse_two_values(words: list[str], flags: Sequence[str]) -> None:
    """Raise if the option has two different values. The parser would silently keep the last."""
    values = {after for word, after in pairwise([*words, ""]) if word in flags}
    values |= {w.partition("=")[2] for w in words if "=" in w and w.partition("=")[0] in flags}
    if len(values) > 1:
        raise InputError(f"{flags[0]} takes one value, not {' and '.join(sorted(values))}")


def checking_paths(command: Callable[..., None]) -> Callable[..., None]:
    """Wrap a command, so that it first refuses any path that is a link to itself."""

    @wraps(command)
    def checked(**arguments: Any) -> None:
        for value in arguments.values():
            for item in value if isinstance(value, list) else [value]:
                if isinstance(item, Path):
                    refuse_link_loop(item)
        command(**arguments)

    return checked


@contextmanager
def cleaning_up() -> Iterator[None]:
    """Make SIGTERM an exception, so that half-written files are removed as after Ctrl-C."""
    before = signal.signal(signal.SIGTERM, lambda number, _: sys.exit(128 + number))
    try:
        yield
    finally:
        signal.signal(signal.SIGTERM, before)


def assigned(
    assignments: list[str] | None, flag: str = "--set", form: str = "KEY=VALUE, such as lr=3e-4"
) -> dict[str, str]:
    """Parse the KEY=VALUE words of one option into a dictionary."""
    values: dict[str, str] = {}
    for assignment in assignments or []:
        key, equals, value = (part.strip() for part in assignment.partition("="))
        if not equals:
            raise InputError(f"{flag} {assignment} should be {form}")
        if values.setdefault(key, value) != value:
            raise InputError(f"{flag} gives {key} twice, as {values[key]} and as {value}")
    return values


def named_columns(text: str | None) -> dict[str, str]:
    """Parse `--columns`. A comma is part of a name, unless the next role follows it."""
    parts = re.split(r",(?=[^,=]*=)", text) if text else None
    return assigned(parts, "--columns", "ROLE=NAME, such as label=species")
