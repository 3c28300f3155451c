"""`csvpt report`."""

from pathlib import Path
from typing import Annotated

from typer import Argument, Option

from ..errors import InputError


def report(
    sweeps: Annotated[
        list[Path],
        Argument(metavar="SWEEP...", help="Sweeps' folders, ours or DomainBed's, or runs."),
    ],
    form: Annotated[
        str, Option("--format", help="text, markdown, latex, csv, json or html.")
    ] = "text",
    json: Annotated[bool, Option("--json", help="The same as --format json.")] = False,
    out: Annotated[
        Path | None, Option(metavar="FOLDER", help="Also write every format and figure there.")
    ] = None,
    selection: Annotated[
        list[str] | None,
        Option(
            help="Only this rule: training-domain, pooled, test-domain, oracle, leave-one-out, "
            "last or seen-domains."
        ),
    ] = None,
    compare: Annotated[
        list[str] | None,
        Option(metavar="A B", help="Two algorithms. May be repeated. Default: CSVPT VPT."),
    ] = None,
    metric: Annotated[
        str, Option(help="accuracy, balanced-accuracy, macro-f1, worst-domain or ece.")
    ] = "accuracy",
    tensorboard: Annotated[
        Path | None, Option(metavar="FOLDER", help="Also write every run's curves there.")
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
    from ..report.output import print_report

    form = "json" if json else form
    names = compare or []  # `Command` has made sure that they come in pairs
    pairs = list(zip(names[::2], names[1::2], strict=True))
    print_report(
        sweeps,
        form,
        out,
        rules=selection or (),
        compare=pairs,
        metric=metric,
        tensorboard=tensorboard,
        details=details,
    )
