"""Says what a reader must know about a row's scores. Every format shows these notes."""

from collections.abc import Iterator, Sequence

from ..data.benchmarks import BENCHMARKS
from ..runs.folder import DROPPED_KEY
from ..runs.identity import DOMAIN_SIZES_KEY, SHARED_KEY
from ..sweep.jobs import pinned_notes
from .images import is_partial_benchmark
from .published import unlike_the_authors
from .rows import Row
from .runs import Run
from .selection import NEEDS_WHOLE_RUNS


def notes_on_row(row: Row) -> Iterator[str]:
    if row.adapts:
        yield f"{row} was given the test domain's images without their labels."
    if reasons := sorted({run.stopped_by for run in row.runs if run.stopped_by}):
        yield (
            f"{row} was stopped early, by {' and '.join(reasons)}, so these selection rules are "
            f"withheld: {', '.join(NEEDS_WHOLE_RUNS)}."
        )
    if unlike := unlike_the_authors(row):
        yield f"{row.algorithm} departs from its authors' training: {'; '.join(unlike)}."
    if count := sum(len(r.get(DROPPED_KEY, ())) for run in row.runs for r in run.records):
        yield f"In {row}, the server dropped {count:,} of the clients' updates."


def notes_on_data(runs: Sequence[Run], domains: Sequence[str]) -> Iterator[str]:
    """Yield the notes on one row's runs on one dataset."""
    name = runs[0].args["dataset"]
    if partial := next(filter(is_partial_benchmark, runs), None):
        sizes, whole = partial.domain_counts(DOMAIN_SIZES_KEY), sum(BENCHMARKS[name].sizes.values())
        count = f": there are {sum(sizes):,}, and it has {whole:,}" if sizes else ""
        yield f"The images are not the whole of {name}{count}."
    if any(counts := [count or 0 for count in count_shared(runs)]):
        listed = ", ".join(
            f"{n:,} in {domain}" for domain, n in zip(domains, counts, strict=True) if n
        )
        yield f"Shared images of {name}, which a source domain has too: {listed}."
    if any(run.test_rows for run in runs):
        yield f"A domain of {name} that has test rows is scored on all of those, and on no others."
    yield from pinned_notes(run.args for run in runs)


def count_shared(runs: Sequence[Run]) -> list[int | None]:
    """Return, for each test domain, its images that a source has too. None: not counted."""
    counts: list[int | None] = [None] * runs[0].n_domains
    for run in runs:
        if own := run.domain_counts(SHARED_KEY):
            for i in run.scored_domains:
                counts[i] = max(counts[i] or 0, own[i])
    return counts
