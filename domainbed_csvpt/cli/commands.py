"""Parses the command line. Each command imports torch only once its arguments are sound."""

import logging
import sys
from pathlib import Path
from typing import Annotated

import typer
from typer import Argument, Option

from .. import __version__
from ..config import CHECKPOINT_FREQ, STEPS, Settings, parse_settings
from ..errors import InputError, RunError, describe

app = typer.Typer(add_completion=False, rich_markup_mode=None, pretty_exceptions_enable=False)

Assignments = Annotated[
    list[str] | None,
    Option("--set", metavar="KEY=VALUE", help="A setting, such as lr=3e-4. May be repeated."),
]
_DATA_HELP = "A folder laid out as DATA/<domain>/<class>/<images>."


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


@app.command()
def demo(
    data: Annotated[Path | None, Option(help=f"{_DATA_HELP} Default: drawn shapes.")] = None,
) -> None:
    """Compare LinearProbe and CSVPT on DINOv2-S, with the last domain left out.

    Example: csvpt demo
    """
    from .demo import run_demo

    run_demo(data)


@app.command()
def doctor(
    data: Annotated[Path | None, Argument(help=_DATA_HELP)] = None, assignments: Assignments = None
) -> None:
    """Check the plugin, DomainBed, the weights, the device, and a data folder if given.

    Example: csvpt doctor photos --set backbone=hf:facebook/dinov2-small
    """
    settings = _settings(assignments)
    from .doctor import examine

    examine(data, settings)


@app.command()
def fit(
    data: Annotated[Path, Argument(help=_DATA_HELP)],
    out: Annotated[Path, Option(metavar="RUN", help="The run folder to write.")],
    test_domain: Annotated[
        str | None, Option(metavar="NAME", help="A domain to score, and never train on.")
    ] = None,
    algorithm: Annotated[
        str, Option(help="CSVPT, VPT or SVPT, one of them with Shallow, or LinearProbe.")
    ] = "CSVPT",
    steps: Annotated[int, Option(help="Training steps.")] = STEPS,
    checkpoint_freq: Annotated[int, Option(help="Steps between evaluations.")] = CHECKPOINT_FREQ,
    seed: Annotated[int, Option(help="Seeds the splits and the training.")] = 0,
    assignments: Assignments = None,
) -> None:
    """Train on a folder of images. Run it again to resume after an interruption.

    Example: csvpt fit photos --out run --test-domain sketch --set lr=3e-4
    """
    settings = _settings(assignments)
    from ..training.fitting import fit_folder
    from .summary import print_summary

    run = fit_folder(
        data,
        out,
        settings,
        test_domain=test_domain,
        algorithm=algorithm,
        steps=steps,
        checkpoint_freq=checkpoint_freq,
        seed=seed,
    )
    print_summary(run)


@app.command()
def predict(
    run: Annotated[Path, Argument(help="A run folder, or a model.pkl of our algorithms.")],
    images: Annotated[list[Path], Argument(metavar="IMAGE_OR_FOLDER...")],
    json: Annotated[bool, Option("--json", help="One JSON object a line.")] = False,
) -> None:
    """Label images. Prints each one's path, label and probability.

    Example: csvpt predict run new_photos --json
    """
    from .predict import print_predictions

    print_predictions(run, images, as_json=json)


@app.command()
def resume(
    sweep: Annotated[Path, Argument(help="The --output_dir of a sweep.")],
    launcher: Annotated[str, Option(help="csvpt, ray or slurm.")] = "csvpt",
) -> None:
    """Finish a sweep's unfinished jobs, each from its last checkpoint.

    Example: csvpt resume sweep --launcher slurm
    """
    from ..bridge import JOB_FUNCTION
    from ..bridge.checkout import make_importable
    from ..sweep.runner import job_folders, run_jobs

    folders = job_folders(sweep)
    make_importable()
    run_jobs(folders, launcher, JOB_FUNCTION)
    print(f"All {len(folders)} jobs are done.")


def _settings(assignments: list[str] | None) -> Settings:
    values: dict[str, str] = {}
    for assignment in assignments or []:
        key, equals, value = (part.strip() for part in assignment.partition("="))
        if not equals:
            raise InputError(f"--set {assignment} should be KEY=VALUE, such as lr=3e-4")
        if values.setdefault(key, value) != value:
            raise InputError(f"--set gives {key} twice, as {values[key]} and as {value}")
    return parse_settings(values, from_text=True)


def main() -> None:
    logging.disable(logging.ERROR)  # libraries log what they then raise, and we report that
    try:
        sys.exit(app(prog_name="csvpt", standalone_mode=False))
    except typer.TyperException as error:
        _fail(f"{error.format_message()} See csvpt --help.", 2)
    except InputError as error:
        _fail(describe(error), 2)
    except RunError as error:
        _fail(str(error), 1)
    except OSError as error:
        wrong_path = FileNotFoundError | FileExistsError | NotADirectoryError | PermissionError
        _fail(str(error), 2 if isinstance(error, wrong_path) else 1)


def _fail(message: str, status: int) -> None:
    print(f"csvpt: {message}", file=sys.stderr)
    sys.exit(status)
