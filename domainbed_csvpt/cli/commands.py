"""Parses the command line. Each command imports torch only once its arguments are sound."""

import io
import logging
import sys
from pathlib import Path
from typing import Annotated

import click
import typer
from typer import Argument, Option

from .. import __version__
from ..config import (
    CHECKPOINT_FREQ,
    ROUNDS,
    ROUNDS_BETWEEN_CHECKPOINTS,
    STEPS,
    FederatedSettings,
    Settings,
    parse_as,
    parse_settings,
)
from ..errors import InputError, RunError, describe, import_extra

# Flower holds typer at a release that raises click's errors. Later ones have their own.
_USAGE_ERROR: type[click.ClickException] = getattr(typer, "TyperException", click.ClickException)

app = typer.Typer(add_completion=False, rich_markup_mode=None, pretty_exceptions_enable=False)

Assignments = Annotated[
    list[str] | None,
    Option("--set", metavar="KEY=VALUE", help="A setting, such as lr=3e-4. May be repeated."),
]
Launcher = Annotated[str, Option(help="csvpt, ray or slurm.")]
StoredRun = Annotated[Path, Argument(help="A run folder, or a model.pkl of our algorithms.")]
_DATA_HELP = "A folder, DATA/<domain>/<class>/<images>, or a CSV file of path, label and domain."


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
    """Check the plugin, DomainBed, the weights, the device, and the data if given.

    DATA may also be DomainBed's --data_dir: its benchmarks are then checked for completeness.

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
        str,
        Option(help="CSVPTPlus, CSVPT, VPT, SVPT (or ...Shallow), LinearProbe, ZeroShot or MIRO."),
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
def federate(
    data: Annotated[Path, Argument(help=_DATA_HELP)],
    out: Annotated[Path, Option(metavar="RUN", help="The run folder to write.")],
    test_domain: Annotated[
        list[str] | None,
        Option(metavar="NAME", help="A domain to score, which no client holds. May be repeated."),
    ] = None,
    algorithm: Annotated[
        str, Option(help="DiPrompT, PromptFL, FedCLIP, ZeroShot, or a visual one such as CSVPT.")
    ] = "DiPrompT",
    rounds: Annotated[int, Option(help="Rounds of training.")] = ROUNDS,
    checkpoint_freq: Annotated[
        int, Option(help="Rounds between evaluations.")
    ] = ROUNDS_BETWEEN_CHECKPOINTS,
    seed: Annotated[int, Option(help="Seeds the splits, the clients and the training.")] = 0,
    assignments: Assignments = None,
) -> None:
    """Simulate clients that keep their images. Run it again to resume after an interruption.

    Example: csvpt federate photos --out run --test-domain sketch --set n_clients=10
    """
    settings = parse_as(FederatedSettings, _assigned(assignments), from_text=True)
    from ..federated.simulation import prepare
    from .federate import run_simulation

    simulation = prepare(
        data,
        out,
        settings,
        test_domains=test_domain or (),
        algorithm=algorithm,
        rounds=rounds,
        checkpoint_freq=checkpoint_freq,
        seed=seed,
    )
    run_simulation(simulation, out)


@app.command()
def distance(
    data: Annotated[Path, Argument(help=_DATA_HELP)],
    out: Annotated[
        Path | None, Option(metavar="FIGURE.png", help="Also draw a heat map: .png, .pdf or .svg.")
    ] = None,
    json: Annotated[bool, Option("--json", help="One JSON object, with both matrices.")] = False,
    assignments: Assignments = None,
) -> None:
    """Print how far apart the domains lie in the backbone's features.

    Example: csvpt distance photos --out distances.png
    """
    settings = _settings(assignments)
    from .distance import print_distances

    print_distances(data, settings, out, as_json=json)


@app.command()
def predict(
    run: StoredRun,
    images: Annotated[list[Path], Argument(metavar="IMAGE_OR_FOLDER...")],
    json: Annotated[bool, Option("--json", help="One JSON object a line.")] = False,
    csv: Annotated[bool, Option("--csv", help="CSV, with every class's probability.")] = False,
    as_domainbed: Annotated[
        bool, Option("--as-domainbed", help="Ignore EXIF rotation and transparency, as it does.")
    ] = False,
) -> None:
    """Label images. Prints each one's path, label and probability.

    Example: csvpt predict run new_photos --json
    """
    if json and csv:
        raise InputError("--json and --csv are two formats: choose one")
    from .predict import print_predictions

    form = "json" if json else "csv" if csv else "text"
    print_predictions(run, images, form, as_domainbed=as_domainbed)


@app.command()
def export(
    run: StoredRun, out: Annotated[Path, Option(metavar="FILE.onnx", help="The file to write.")]
) -> None:
    """Write the whole model as one ONNX file.

    Example: csvpt export run --out model.onnx
    """
    from ..training.exporting import export_onnx

    model, gap = export_onnx(run, out)
    size = model.image_size
    print(
        f"{out} takes images, RGB from 0 to 1 as [batch, 3, {size}, {size}], and gives logits as "
        f"[batch, {len(model.classes)}]. onnxruntime agrees with PyTorch to {gap:.0e}."
    )


@app.command()
def explain(
    runs: Annotated[list[Path], Argument(metavar="RUN...", help="Run folders or model.pkl files.")],
    image: Annotated[list[Path], Option(help="An image to explain. May be repeated.")],
    out: Annotated[Path, Option(metavar="FIGURE.png", help="A .png, .pdf or .svg file.")],
) -> None:
    """Draw where the pretrained backbone and each run look, and the prompts' share of attention.

    Example: csvpt explain vpt csvpt --image dog.jpg --out figure.png
    """
    from .explain import explain_runs

    explain_runs(runs, image, out)


@app.command()
def sweep(
    file: Annotated[Path, Argument(metavar="FILE.toml", help="A sweep file.")],
    out: Annotated[Path, Option(metavar="SWEEP", help="The folder for its jobs.")],
    data_dir: Annotated[Path | None, Option(help="The folder of DomainBed's datasets.")] = None,
    launcher: Launcher = "csvpt",
    dry_run: Annotated[
        bool, Option("--dry-run", help="Check everything, and print the jobs and their hours.")
    ] = False,
    assignments: Assignments = None,
) -> None:
    """Run a sweep file's jobs. Run it again to finish them after an interruption.

    --set takes the file's keys as well as settings, such as steps=100 or datasets=PACS,VLCS.

    Example: csvpt sweep sweeps/table-3.toml --data-dir DATA --out table-3 --dry-run
    """
    from ..bridge.checkout import make_importable
    from ..sweep.sweep_file import read_sweep_file

    content = read_sweep_file(file, _assigned(assignments))
    if content.kind != "domainbed":
        from .other_sweeps import run_distances, run_federated

        if content.kind == "distance":
            return run_distances(content, data_dir, out, dry_run=dry_run)
        return run_federated(content, data_dir, out, launcher=launcher, dry_run=dry_run)
    make_importable()
    import_extra("domainbed.datasets", "domainbed")
    from .sweep import run_sweep

    run_sweep(content, data_dir, out, launcher=launcher, dry_run=dry_run)


@app.command()
def report(
    sweep: Annotated[Path, Argument(help="A sweep's folder, ours or DomainBed's, or one run.")],
    form: Annotated[
        str, Option("--format", help="text, markdown, latex, csv, json or html.")
    ] = "text",
    json: Annotated[bool, Option("--json", help="The same as --format json.")] = False,
    out: Annotated[
        Path | None, Option(metavar="FOLDER", help="Also write every format and figure there.")
    ] = None,
    selection: Annotated[
        list[str] | None,
        Option(help="Only training-domain, test-domain, oracle, leave-one-out or seen-domains."),
    ] = None,
    compare: Annotated[
        tuple[str, str] | None, Option(metavar="A B", help="Two algorithms. Default: CSVPT VPT.")
    ] = None,
    details: Annotated[
        bool, Option("--details", help="Print each cell's settings, step and model folder.")
    ] = False,
) -> None:
    """Print a sweep's accuracies under each selection rule, and paired differences.

    Example: csvpt report table-3 --out table-3-report
    """
    if json and form not in ("text", "json"):
        raise InputError(f"--json and --format {form} are two formats: choose one")
    from .report import print_report

    form = "json" if json else form
    print_report(sweep, form, out, rules=selection or (), compare=compare, details=details)


@app.command()
def resume(
    sweep: Annotated[Path, Argument(help="The --output_dir of a sweep.")],
    launcher: Launcher = "csvpt",
) -> None:
    """Finish a sweep's unfinished jobs, each from its last checkpoint.

    Example: csvpt resume sweep --launcher slurm
    """
    from ..sweep.runner import is_federated, job_folders, run_jobs

    folders = job_folders(sweep)
    if any(map(is_federated, folders)):
        from ..federated.jobs import JOB_FUNCTION
    else:
        from ..bridge import JOB_FUNCTION
        from ..bridge.checkout import make_importable

        make_importable()
    run_jobs(folders, launcher, JOB_FUNCTION)
    print(f"All {len(folders)} jobs are done.")


@app.command(context_settings={"allow_extra_args": True, "allow_interspersed_args": False})
def flower(context: typer.Context) -> None:
    """Run Flower with its telemetry, update check and package installs off.

    `server ...` is flower-superlink, `client ...` is flower-supernode, and all else goes to flwr.

    Example: csvpt flower client --superlink server:8000 --node-config 'data="photos"'
    """
    from .flower import run_flower

    run_flower(context.args)


def _settings(assignments: list[str] | None) -> Settings:
    return parse_settings(_assigned(assignments), from_text=True)


def _assigned(assignments: list[str] | None) -> dict[str, str]:
    values: dict[str, str] = {}
    for assignment in assignments or []:
        key, equals, value = (part.strip() for part in assignment.partition("="))
        if not equals:
            raise InputError(f"--set {assignment} should be KEY=VALUE, such as lr=3e-4")
        if values.setdefault(key, value) != value:
            raise InputError(f"--set gives {key} twice, as {values[key]} and as {value}")
    return values


def main() -> None:
    logging.disable(logging.ERROR)  # libraries log what they then raise, and we report that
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


def _fail(message: str, status: int) -> None:
    print(f"csvpt: {message}", file=sys.stderr)
    sys.exit(status)
