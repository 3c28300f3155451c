"""`csvpt auto`."""

import time
from typing import Annotated

from typer import Option

from ..config import MINUTES
from .options import AnyData, Assignments, Columns, NewRun, TestDomains, assigned, named_columns


def auto(
    data: AnyData,
    out: NewRun,
    minutes: Annotated[float, Option(metavar="N", help="The time that it may take.")] = MINUTES,
    test_domain: TestDomains = None,
    seed: Annotated[int, Option(help="Seeds the folds and the training.")] = 0,
    columns: Columns = None,
    assignments: Assignments = None,
) -> None:
    """Train the best model that the time allows, and say how it will do at a new domain.

    Run it again to resume after an interruption.

    Example: csvpt auto photos --out run --minutes 30
    """
    began = time.monotonic()
    from ..automl.request import AutoOptions
    from ..automl.running import run_auto
    from ..methods.settings import typed
    from .summary import print_findings

    given = typed(assigned(assignments))
    request = AutoOptions(
        data, out, minutes, test_domain or [], seed, named_columns(columns), given
    )
    print_findings(run_auto(request, began), out)
