"""The `csvpt` command. Each subcommand imports torch only after its arguments are checked."""

import io
import logging
import sys
import warnings
from typing import Annotated, Any

import typer
from typer import Option

from .. import __version__
from ..errors import InputError, RunError, describe, is_out_of_memory
from . import (
    adapt,
    auto,
    check,
    demo,
    distance,
    doctor,
    evaluate,
    explain,
    export,
    federate,
    fit,
    flower,
    predict,
    report,
    resume,
    sweep,
)
from .options import Command, checking_paths

# It is click's up to typer 0.25, and then typer's own, under several names.
_USAGE_ERROR: Any = next(c for c in typer.BadParameter.__mro__ if c.__name__ == "UsageError")

app = typer.Typer(add_completion=False, rich_markup_mode=None, pretty_exceptions_enable=False)
for _command in (
    *(demo.demo, doctor.doctor, auto.auto, fit.fit, evaluate.evaluate, check.check),
    *(adapt.adapt, predict.predict, export.export, federate.federate, distance.distance),
    *(explain.explain, sweep.sweep, report.report, resume.resume),
):
    app.command(cls=Command)(checking_paths(_command))
app.command(context_settings={"allow_extra_args": True, "allow_interspersed_args": False})(
    flower.flower
)


@app.callback(invoke_without_command=True)
def _top(
    context: typer.Context,
    version: Annotated[bool, Option("--version", help="Show the version.")] = False,
) -> None:
    """Image classifiers for domains they never saw: visual prompt tuning on a frozen ViT.

    Example: csvpt demo
    """
    if version or context.invoked_subcommand is None:
        print(f"domainbed-csvpt {__version__}" if version else context.get_help())
        raise typer.Exit


def main() -> None:
    logging.disable(logging.ERROR)  # libraries log what they then raise, and we report that
    warnings.filterwarnings("ignore", "Image size .* exceeds limit")  # we have our own limit
    if isinstance(sys.stdout, io.TextIOWrapper):
        sys.stdout.reconfigure(errors="backslashreplace")  # a file's name need not be text
    try:
        sys.exit(app(prog_name="csvpt", standalone_mode=False))
    except _USAGE_ERROR as error:
        _fail(f"{error.format_message()} See csvpt --help.", 2)
    except InputError as error:
        _fail(describe(error), 2)
    except RunError as error:
        _fail(str(error), 1)
    except OSError as error:
        wrong_path = FileNotFoundError | FileExistsError | NotADirectoryError | PermissionError
        _fail(str(error), 2 if isinstance(error, wrong_path) else 1)
    except (MemoryError, RuntimeError) as error:
        if not is_out_of_memory(error):
            raise
        _fail(describe(error), 1)


def _fail(message: str, status: int) -> None:
    print(f"csvpt: {message}", file=sys.stderr)
    sys.exit(status)
