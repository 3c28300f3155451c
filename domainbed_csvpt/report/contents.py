"""Builds the contents of a report, independent of its format."""

import json
import os
from collections.abc import Mapping, Sequence
from contextlib import suppress
from dataclasses import dataclass, field
from itertools import chain
from pathlib import Path
from typing import Any
from unicodedata import normalize

from ..config import DOMAINS_KEY, unknown
from ..data.benchmarks import BENCHMARKS
from ..errors import InputError
from ..runs.folder import DESCRIPTION, STOCK_MODEL
from . import stock
from .conditions import unused_name
from .differences import Difference, paired_difference
from .metrics import ACCURACY, Metric
from .notes import notes_on_data, notes_on_row
from .rows import Row, pairs_of, sort_into_rows
from .runs import Run, SkippedRun, read_runs
from .scores import Scores, score_rows
from .selection import LAST, POOLED, RULES

AVERAGE = "average"
UNEQUAL = "unequal searches"
_STORED_RULE = "training-domain"
_NO_PREDICTIONS = "it lacks predictions, which stock launchers and older releases do not keep"
_NO_SIZES = "not for pooled selection: its records lack the sizes of the validation splits"


@dataclass(frozen=True)
class Report:
    sweep: Path  # the folder that holds all the runs
    metric: Metric
    domains: dict[str, list[str]]  # by dataset
    asked: dict[str, list[int]]  # the test domains that have jobs, finished or not
    rows: list[Row]
    rules: list[str]
    scores: Scores
    pairs: list[tuple[Row, Row]]
    skipped: list[SkippedRun]
    _differences: dict[Any, Difference | str | None] = field(default_factory=dict)
    _notes: dict[tuple[Row, str | None], list[str]] = field(default_factory=dict)

    def dataset_name(self, dataset: str | None) -> str:
        """Return the name to show for a dataset or, with None, for the average over datasets."""
        return dataset or unused_name(AVERAGE, self.domains)

    def domain_name(self, dataset: str | None, domain: int | None) -> str:
        """Return the name to show for a domain or, with None, for the summary over domains."""
        names = self.domains[dataset] if dataset else []
        return unused_name(self.metric.summary, names) if domain is None else names[domain]

    def difference(
        self, pair: tuple[Row, Row], rule: str, dataset: str | None, domain: int | None
    ) -> Difference | str | None:
        """Return the paired difference, or UNEQUAL if no trial has two equal searches."""
        if (key := (pair, rule, dataset, domain)) not in self._differences:
            first, second = (self.scores.get((row, rule, dataset, domain)) for row in pair)
            found: Difference | str | None = None
            if first and second and first.by_trial.keys() & second.by_trial.keys():
                any_draws = not all(row.can_search for row in pair)
                if any_draws or len({bool(row.conditions["halving"]) for row in pair}) == 1:
                    found = paired_difference(first, second, self.metric, any_draws=any_draws)
                found = found or UNEQUAL
            self._differences[key] = found
        return self._differences[key]

    def notes(self, row: Row, dataset: str | None) -> list[str]:
        """Return the notes on a row's scores on one dataset or, with None, on all."""
        if (row, dataset) not in self._notes:
            names = [name for name in row.by_dataset if dataset in (None, name)]
            on_data = (notes_on_data(row.by_dataset[name], self.domains[name]) for name in names)
            self._notes[row, dataset] = list(dict.fromkeys(chain(*on_data, notes_on_row(row))))
        return self._notes[row, dataset]

    def unfinished(self, row: Row, dataset: str | None, domain: int | None = None) -> int:
        """Return how many of the row's jobs gave no score. None stands for all."""
        jobs = (job.args for job in row.unfinished if job.args)
        own = [args for args in jobs if dataset in (None, args["dataset"])]
        if dataset is None or domain is None:
            return len(own)
        return sum(domain in (_tests(args, self.domains[dataset]) or [domain]) for args in own)


def build_report(
    *sweeps: Path,
    metric: Metric = ACCURACY,
    rules: Sequence[str] = (),
    compare: Sequence[tuple[str, str]] = (),
) -> Report:
    if invalid := [rule for rule in rules if rule not in RULES]:
        raise InputError(unknown("selection rule", invalid[0], RULES))
    if metric.from_predictions:
        if others := [rule for rule in rules if rule != _STORED_RULE]:
            raise InputError(
                f"a run keeps the predictions of the checkpoint that {_STORED_RULE} selection "
                f"takes, so {others[0]} selection has only the accuracy"
            )
        rules = [_STORED_RULE]
    runs, skipped = read_runs(*sweeps)
    order = [*BENCHMARKS, *sorted({run.args["dataset"] for run in runs} - {*BENCHMARKS})]
    by_dataset: dict[str, list[Run]] = {name: [] for name in order}
    for run in runs:
        by_dataset[run.args["dataset"]].append(run)
    domains = {name: _domain_names(own) for name, own in by_dataset.items() if own}
    asked = {name: _asked(by_dataset[name], skipped, domains[name]) for name in domains}
    rows, repeats = sort_into_rows(runs, skipped, domains)
    on_request = {POOLED} if any(run.is_federated for run in runs) else {POOLED, LAST}
    counts = {name: len(names) for name, names in domains.items()}
    scores, lacking = score_rows(
        rows, rules or [r for r in RULES if r not in on_request], counts, metric
    )
    if POOLED in rules:
        unsized = dict.fromkeys(run.folder for run in runs if not run.validation_sizes)
        skipped += [SkippedRun(folder, _NO_SIZES) for folder in unsized]
    skipped += [*repeats, *(SkippedRun(run.folder, _NO_PREDICTIONS) for run in lacking)]
    scored = {rule for _, rule, _, _ in scores}
    found = sorted((rule for rule in RULES if rule in scored), key=lambda rule: rule != LAST)
    top = sweeps[0] if len(sweeps) == 1 else Path(os.path.commonpath(map(os.path.abspath, sweeps)))
    return Report(
        top, metric, domains, asked, rows, found, scores, [*pairs_of(rows, compare)], skipped
    )


def _asked(runs: Sequence[Run], skipped: Sequence[SkippedRun], names: Sequence[str]) -> list[int]:
    asked = {i for run in runs for i in run.scored_domains}
    for args in (run.args for run in skipped):
        if args is None:  # it may be any job
            return list(range(len(names)))
        if args["dataset"] == runs[0].args["dataset"] and len(args["test_envs"]) != 2:
            asked |= {*_tests(args, names)}
    return sorted(asked & {*range(len(names))})


def _tests(args: Mapping[str, Any], names: Sequence[str]) -> list[int]:
    """Return the domains that a job is scored on. A federated job's numbers may count test rows."""
    named = [normalize("NFC", name) for name in args.get("test_domains", ())]
    return [i for i, name in enumerate(names) if name in named] or args.get(
        "asked_envs", args["test_envs"]
    )


def stored_step(run: Run) -> int | None:
    """Return the step of the model that the run's folder holds."""
    if "step" in (description := _description(run)):
        return description["step"]
    return run.records[-1]["step"] if (run.folder / STOCK_MODEL).exists() else None


def _description(run: Run) -> dict[str, Any]:
    with suppress(OSError, ValueError, TypeError):
        return dict(json.loads((run.folder / DESCRIPTION).read_bytes()))
    return {}


def _domain_names(runs: Sequence[Run]) -> list[str]:
    dataset = runs[0].args["dataset"]
    named = {
        tuple(normalize("NFC", n) for n in run.hparams.get(DOMAINS_KEY, ())) for run in runs
    } - {()}
    if len(counts := {run.n_domains for run in runs}) > 1 or len(named) > 1:
        raise InputError(
            f"the runs on {dataset} have different domains, so they are of two datasets: "
            "report each one's folder by itself"
        )
    [count] = counts
    known = BENCHMARKS[dataset].sizes if dataset in BENCHMARKS else ()
    stored = _description(runs[0]).get("domains", ())
    stored = [name for name in stored if not name.startswith("number ")]  # placeholders
    for names in (*named, stored, known):
        if len(names) == count:
            return list(names)
    letters = stock.domain_names(dataset)
    return list(letters) if len(letters) == count else [f"env{i}" for i in range(count)]
