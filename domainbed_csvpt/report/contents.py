"""Builds the contents of a report, independent of its format."""

import json
import os
from collections.abc import Callable, Iterator, Sequence
from contextlib import suppress
from dataclasses import dataclass
from pathlib import Path
from typing import Any
from unicodedata import normalize

from ..config import ALGORITHM_KEY, DOMAINS_KEY, SEARCH_KEY, unknown
from ..data.benchmarks import BENCHMARKS
from ..errors import InputError
from ..methods.registry import all_methods
from ..methods.settings import setting_owners
from ..runs.folder import DESCRIPTION, STOCK_MODEL
from ..runs.identity import NOT_SETTINGS
from .conditions import CODE, IGNORED, differing, unused_name
from .metrics import ACCURACY, Metric
from .runs import Run, SkippedRun, read_runs
from .scores import Difference, Row, Scores, paired_difference, score_rows, sort_into_rows
from .selection import POOLED, RULES, Choice

AVERAGE = "average"
_STORED_RULE = "training-domain"
_NO_PREDICTIONS = "it lacks predictions, which stock launchers and older releases do not keep"
_NO_SIZES = "not for pooled selection: its records lack the sizes of the validation splits"
# The order of the paper's tables. Other algorithms come first.
_ORDER = [
    "ERM",
    "DANN",
    "CORAL",
    "MIRO",
    "ZeroShot",
    "LinearProbe",
    "LogisticProbe",
    "TextLDA",
    "CoOp",
]
_ORDER += [name + depth for depth in ("Shallow", "") for name in ("VPT", "SVPT", "CSVPT")]
_ORDER += ["CSVPTPlus", "CSVPTFast", "PromptFL", "FedCLIP", "DiPrompT"]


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

    def dataset_name(self, dataset: str | None) -> str:
        """Return the name to show for a dataset or, with None, for the average over datasets."""
        return dataset or unused_name(AVERAGE, self.domains)

    def domain_name(self, dataset: str | None, domain: int | None) -> str:
        """Return the name to show for a domain or, with None, for the summary over domains."""
        names = self.domains[dataset] if dataset else []
        return unused_name(self.metric.summary, names) if domain is None else names[domain]

    def difference(
        self, pair: tuple[Row, Row], rule: str, dataset: str | None, domain: int | None
    ) -> Difference | None:
        first, second = (self.scores.get((row, rule, dataset, domain)) for row in pair)
        return paired_difference(first, second) if first and second else None

    def searched(self, row: Row, choice: Choice) -> dict[str, Any]:
        """Return the chosen run's learning rates, and other settings that the search varied."""
        hparams = choice.run.hparams
        rivals = [run for run in row.runs if run.args["dataset"] == choice.run.args["dataset"]]
        keys = differing(run.hparams for run in rivals) - {"total_steps", "backbone", *NOT_SETTINGS}
        keys |= {"lr_g", "lr_d"} if "lr_g" in hparams else {"lr"}
        if ALGORITHM_KEY in hparams:  # the inherited keys are drawn too, to no effect
            keys &= {*setting_owners(), *hparams.get(SEARCH_KEY, ())}
        keys -= {key for key, value in row.conditions.items() if value is IGNORED}
        return {key: hparams[key] for key in sorted(keys & hparams.keys())}


def build_report(
    *sweeps: Path,
    metric: Metric = ACCURACY,
    rules: Sequence[str] = (),
    compare: Sequence[tuple[str, str]] = (),
    stock_names: Callable[[str], Sequence[str]] = lambda dataset: (),
) -> Report:
    """`stock_names` gives DomainBed's names for a dataset's domains, where the runs hold none."""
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
    by_dataset = {name: [run for run in runs if run.args["dataset"] == name] for name in order}
    domains = {name: _domain_names(own, stock_names) for name, own in by_dataset.items() if own}
    asked = {name: _asked(by_dataset[name], skipped) for name in domains}
    rows, repeats = sort_into_rows(runs, domains)
    rows.sort(key=_row_order)
    counts = {name: len(names) for name, names in domains.items()}
    scores, lacking = score_rows(rows, rules or [r for r in RULES if r != POOLED], counts, metric)
    if POOLED in rules:
        unsized = dict.fromkeys(run.folder for run in runs if not run.validation_sizes)
        skipped += [SkippedRun(folder, _NO_SIZES) for folder in unsized]
    skipped += [*repeats, *(SkippedRun(run.folder, _NO_PREDICTIONS) for run in lacking)]
    found = [rule for rule in RULES if any(rule == place[1] for place in scores)]
    top = sweeps[0] if len(sweeps) == 1 else Path(os.path.commonpath(map(os.path.abspath, sweeps)))
    return Report(
        top, metric, domains, asked, rows, found, scores, [*_pairs(rows, compare)], skipped
    )


def _asked(runs: Sequence[Run], skipped: Sequence[SkippedRun]) -> list[int]:
    asked = {i for run in runs for i in run.scored_domains}
    for args in (run.args for run in skipped):
        if args is None:  # it may be any job
            return list(range(runs[0].n_domains))
        if args["dataset"] == runs[0].args["dataset"] and len(args["test_envs"]) != 2:
            asked |= {*args.get("asked_envs", args["test_envs"])}
    return sorted(asked & {*range(runs[0].n_domains)})


def stored_step(run: Run) -> int | None:
    """Return the step of the model that the run's folder holds."""
    if "step" in (description := _description(run)):
        return description["step"]
    return run.records[-1]["step"] if (run.folder / STOCK_MODEL).exists() else None


def _description(run: Run) -> dict[str, Any]:
    with suppress(OSError, ValueError, TypeError):
        return dict(json.loads((run.folder / DESCRIPTION).read_bytes()))
    return {}


def _domain_names(runs: Sequence[Run], stock_names: Callable[[str], Sequence[str]]) -> list[str]:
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
    letters = stock_names(dataset)
    return list(letters) if len(letters) == count else [f"env{i}" for i in range(count)]


def _row_order(row: Row) -> tuple[Any, ...]:
    rank = _ORDER.index(row.algorithm) if row.algorithm in _ORDER else -1
    label = sorted(row.label.items())
    return (
        rank,
        row.algorithm,
        [(k, v if isinstance(v, int | float) else 0, str(v)) for k, v in label],
    )


def _pairs(rows: Sequence[Row], compare: Sequence[tuple[str, str]]) -> Iterator[tuple[Row, Row]]:
    names = list(dict.fromkeys(row.algorithm for row in rows))
    if rows and (invalid := [name for pair in compare for name in pair if name not in names]):
        raise InputError(unknown("algorithm with finished runs", invalid[0], names))
    usual = [(name, other) for name, m in all_methods().items() for other in m.baselines]
    wanted = compare or ([(names[1], names[0])] if len(names) == 2 else usual)
    for pair in dict.fromkeys(wanted):
        firsts, seconds = ([row for row in rows if row.algorithm == name] for name in pair)
        # Two rows are paired if their labels agree, or if each is its algorithm's only row.
        alike = [
            (a, b)
            for a in firsts
            for b in seconds
            if a is not b
            and a.conditions["holdout_fraction"] == b.conditions["holdout_fraction"]
            and a.source == b.source
            and (len(firsts) == len(seconds) == 1 or not _disagree(a, b))
        ]
        if compare and rows and not alike:
            raise InputError(f"{' and '.join(pair)} have no runs under the same conditions")
        yield from alike


def _disagree(a: Row, b: Row) -> bool:
    keys = ({*a.label, *b.label} - {CODE}) & a.conditions.keys() & b.conditions.keys()
    return bool(differing({key: row.conditions[key] for key in keys} for row in (a, b)))
