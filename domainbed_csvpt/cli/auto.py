"""`csvpt auto`."""

import time
from pathlib import Path
from typing import Annotated

from typer import Argument, Option

from ..config import MINUTES
from ..display import notify
from .options import (
    ANY_DATA_HELP,
    Assignments,
    Columns,
    Images,
    NewRun,
    TestDomains,
    assigned,
    named_columns,
)


def auto(
    out: NewRun,
    data: Annotated[Path | None, Argument(help=ANY_DATA_HELP)] = None,
    minutes: Annotated[float, Option(metavar="N", help="The time that it may take.")] = MINUTES,
    test_domain: TestDomains = None,
    seed: Annotated[int, Option(help="Seeds the sample, the folds and the training.")] = 0,
    classes: Annotated[
        str | None, Option(metavar="NAME,...", help="Classes to learn from their names alone.")
    ] = None,
    columns: Columns = None,
    images: Images = None,
    assignments: Assignments = None,
) -> None:
    """Train the best model that the time allows, and say how it will do at a new domain.

    Ctrl-C keeps the best model so far. Run the same command again to go on.

    Example: csvpt auto photos --out run --minutes 30
    """
    began = time.monotonic()
    from ..automl.options import AutoOptions
    from ..automl.running import run_auto
    from ..methods.settings import typed
    from ..runs.folder import DESCRIPTION
    from .summary import print_findings

    given = typed(assigned(assignments))
    names = [] if classes is None else [name.strip() for name in classes.split(",")]
    source = test_domain or [], seed, named_columns(columns)
    options = AutoOptions(data, out, minutes, *source, given, names, images, began)
    try:
        print_findings(run_auto(options), out)
    except KeyboardInterrupt:
        if (out / DESCRIPTION).exists():
            notify(f"stopped. The best model so far is in {out}: run this again to improve it")
        raise
