"""`csvpt fit`."""

from typing import Annotated, Any

from typer import Option

from ..config import CHECKPOINT_FREQ
from .options import (
    Assignments,
    Columns,
    Data,
    Images,
    NewRun,
    TestDomains,
    assigned,
    named_columns,
)


def fit(
    data: Data,
    out: NewRun,
    test_domain: TestDomains = None,
    algorithm: Annotated[
        str,
        Option(help="CSVPT, CSVPTPlus, LogisticProbe, ZeroShot, or another of ours or yours."),
    ] = "CSVPT",
    steps: Annotated[
        int | None,
        Option(help="Training steps. Default: 5,001, or 1 for a method without gradient steps."),
    ] = None,
    checkpoint_freq: Annotated[int, Option(help="Steps between evaluations.")] = CHECKPOINT_FREQ,
    seed: Annotated[int, Option(help="Seeds the splits and the training.")] = 0,
    columns: Columns = None,
    images: Images = None,
    assignments: Assignments = None,
) -> None:
    """Train on a folder of images. Run it again to resume after an interruption.

    Example: csvpt fit photos --out run --test-domain sketch --set lr=3e-4
    """
    from ..methods.registry import find_method
    from ..methods.settings import typed
    from ..training.fitting import fit_folder
    from .summary import print_summary

    given = typed(assigned(assignments), find_method(algorithm))
    counts: dict[str, Any] = {"steps": steps, "checkpoint_freq": checkpoint_freq, "seed": seed}
    where = images, named_columns(columns)
    print_summary(fit_folder(data, out, given, test_domain, algorithm, True, *where, **counts))
