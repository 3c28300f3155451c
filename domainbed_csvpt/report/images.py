"""Finds how many images a run had. Stock runs and older ones recorded less than ours do now."""

import math

from ..config import CLASSES_KEY, FINGERPRINT_KEY, HOLDOUT_FRACTION
from ..data.benchmarks import BENCHMARKS
from ..runs.identity import DOMAIN_SIZES_KEY
from .runs import Run


def is_partial_benchmark(run: Run) -> bool:
    """Return True if the data have a benchmark's name but are a sample or a damaged copy of it."""
    benchmark = BENCHMARKS.get(run.args["dataset"])
    if benchmark is None or run.test_rows:
        return False
    if len(run.hparams.get(CLASSES_KEY) or range(benchmark.n_classes)) != benchmark.n_classes:
        return True
    editions = (list(sizes.values()) for sizes in (benchmark.sizes, benchmark.other_sizes) if sizes)
    return not any(_may_have(run, sizes) for sizes in editions)


def scored_images(run: Run, domain: int) -> float | None:
    """Return the number of images in a domain's score or, if that is unknown, a lower limit."""
    holdout, benchmark = _holdout(run), BENCHMARKS.get(run.args["dataset"])
    if sizes := run.domain_counts(DOMAIN_SIZES_KEY):
        size: float = sizes[domain]
    elif sizes := run.validation_sizes:
        size = sizes[domain] / holdout
    elif benchmark and not is_partial_benchmark(run):
        size = list(benchmark.sizes.values())[domain]
    elif smallest := run.smallest_training_split:
        size = smallest / (1 - holdout)
    else:
        return None
    if domain in run.test_rows or (run.has_own_splits and domain in run.args["test_envs"]):
        return size
    if domain not in run.args["test_envs"]:
        return size * holdout
    return size * (1 - holdout) * (1 - run.args.get("uda_holdout_fraction", 0))


def _holdout(run: Run) -> float:
    return run.args.get("holdout_fraction", HOLDOUT_FRACTION)


def _may_have(run: Run, sizes: list[int]) -> bool:
    """Return whether domains of these sizes fit all that the run has recorded."""
    held = [int(size * _holdout(run)) for size in sizes]
    if run.n_domains != len(sizes) or run.domain_counts(DOMAIN_SIZES_KEY) not in (None, sizes):
        return False
    if run.validation_sizes not in (None, held):
        return False
    if FINGERPRINT_KEY in run.hparams and not run.validation_sizes:
        # Each accuracy is a whole number of images, which tells the sizes of the splits.
        right = [run.records[-1].get(f"env{i}_out_acc", 0) * n for i, n in enumerate(held)]
        if not all(math.isclose(count, round(count), abs_tol=1e-3) for count in right):
            return False
    smallest = min(size - count for size, count in zip(sizes, held, strict=True))
    return run.smallest_training_split in (None, smallest) or bool(
        run.args.get("uda_holdout_fraction")  # that share makes a test domain smaller
    )
