"""Computes a score for each algorithm, selection rule and test domain, and their averages."""

from collections import defaultdict
from collections.abc import Callable, Mapping, Sequence
from dataclasses import dataclass, field
from statistics import fmean
from typing import Any

import numpy as np
from scipy.special import stdtrit

from ..config import ALGORITHM_KEY
from ..data.benchmarks import BENCHMARKS
from .conditions import CODE, IGNORED, SHARED, conditions_of, differing, format_settings
from .metrics import ACCURACY, Metric
from .published import Published, has_the_papers_data, published
from .runs import Run, SkippedRun
from .selection import NEEDS_WHOLE_RUNS, Choice, choose


@dataclass(eq=False)
class Row:
    """An algorithm under one set of conditions."""

    algorithm: str
    label: dict[str, Any]  # the conditions that tell it from other rows
    conditions: dict[str, Any]
    runs: list[Run] = field(default_factory=list)

    @property
    def source(self) -> str | None:
        """Return the row's only source domain, if it left all the other domains out."""
        run = self.runs[0]
        return (
            self.conditions["trained_on"]
            if run.n_domains - 1 == len(run.args["test_envs"]) > 1 and run.scored_domains
            else None
        )

    def __str__(self) -> str:
        return f"{self.algorithm} ({format_settings(self.label)})" if self.label else self.algorithm


@dataclass(frozen=True)
class Score:
    by_trial: Mapping[int, float]
    choices: Sequence[Choice] = ()  # for a single test domain: one for each trial
    published: Published | None = None

    @property
    def mean(self) -> float:
        return float(np.mean(list(self.by_trial.values())))

    @property
    def error(self) -> float | None:
        """Return DomainBed's standard error, which uses the uncorrected standard deviation."""
        values = list(self.by_trial.values())
        return float(np.std(values) / np.sqrt(len(values))) if len(values) > 1 else None


@dataclass(frozen=True)
class Difference:
    mean: float
    interval: tuple[float, float] | None  # 95%; one trial gives none
    trials: int


# A key is (row, selection rule, dataset, domain number). None stands for the average.
Scores = dict[tuple[Row, str, str | None, int | None], Score]


def sort_into_rows(
    runs: Sequence[Run], domains: Mapping[str, Sequence[str]]
) -> tuple[list[Row], list[SkippedRun]]:
    """Return the rows, and the runs that are skipped because they repeat another."""
    conditions = conditions_of(runs, domains)
    shared = differing(conditions.values()) & set(SHARED) if runs else set()
    rows: list[Row] = []
    repeats, seen = [], dict[tuple[Any, ...], Run]()
    for algorithm in {run.args["algorithm"] for run in runs}:
        own = [run for run in runs if run.args["algorithm"] == algorithm]
        keys = shared | _label_keys(own, conditions) | ({CODE} & conditions[own[0]].keys())
        by_label: dict[str, Row] = {}
        for run in own:
            label = {key: conditions[run].get(key) for key in keys}
            label = {key: value for key, value in label.items() if value is not IGNORED}
            label = {k: v for k, v in label.items() if v is not None or k not in SHARED}
            row = by_label.setdefault(
                format_settings(label), Row(algorithm, label, conditions[run])
            )
            job = [run.args[key] for key in ("dataset", "trial_seed", "hparams_seed")]
            first = seen.setdefault((row, *job, *sorted(run.args["test_envs"])), run)
            if first is run:
                row.runs.append(run)
            else:
                repeats.append(SkippedRun(run.folder, f"a repeat of the job in {first.folder}"))
        rows += by_label.values()
    return rows, repeats


def _label_keys(runs: Sequence[Run], conditions: Mapping[Run, dict[str, Any]]) -> set[str]:
    if ALGORITHM_KEY in runs[0].hparams:
        return differing(conditions[run] for run in runs)
    # A stock algorithm's defaults depend on the dataset, so only runs on the same one compare.
    names = {run.args["dataset"] for run in runs}
    groups = ([conditions[run] for run in runs if run.args["dataset"] == name] for name in names)
    return {key for group in groups for key in differing(group)}


def score_rows(
    rows: Sequence[Row], rules: Sequence[str], domains: Mapping[str, int], metric: Metric
) -> tuple[Scores, list[Run]]:
    """Return the scores, and the runs without predictions. `domains` counts each dataset's."""
    scores: Scores = {}
    lacking: list[Run] = []
    for row in rows:
        trials: dict[str, dict[int, list[Run]]] = defaultdict(lambda: defaultdict(list))
        for run in row.runs:
            trials[run.args["dataset"]][run.args["trial_seed"]].append(run)
        comparable = {
            name
            for name in trials
            if metric is ACCURACY
            and row.conditions["trained_on"] is None
            and all(has_the_papers_data(r) for t in trials[name].values() for r in t)
        }
        stopped = any(run.stopped_by for run in row.runs)
        for rule in (rule for rule in rules if not (stopped and rule in NEEDS_WHOLE_RUNS)):
            about = row.conditions["backbone"], rule, row.algorithm
            for name, count in domains.items():
                for test in range(count):
                    chosen = {
                        t: choose(rule, runs, test) for t, runs in sorted(trials[name].items())
                    }
                    values = {t: metric.of(c, test) for t, c in chosen.items() if c}
                    lacking += [c.run for t, c in chosen.items() if c and values[t] is None]
                    if by_trial := {t: value for t, value in values.items() if value is not None}:
                        made = [c for t, c in chosen.items() if c and t in by_trial]
                        scores[row, rule, name, test] = Score(by_trial, made)
                # A row that left several domains out at once is averaged over those.
                own = [run.args["test_envs"] for t in trials[name].values() for run in t]
                several = own and row.conditions["trained_on"] and len(own[0]) > 1
                parts = [
                    scores.get((row, rule, name, i)) for i in (own[0] if several else range(count))
                ]
                if average := combined(parts, metric.over_domains):
                    paper = published(*about, name) if name in comparable else None
                    scores[row, rule, name, None] = Score(average, published=paper)
            parts = [scores.get((row, rule, name, None)) for name in domains]
            if len(domains) > 1 and (average := combined(parts)):
                paper = (
                    published(*about, None) if comparable == {*domains} == {*BENCHMARKS} else None
                )
                scores[row, rule, None, None] = Score(average, published=paper)
    return scores, list(dict.fromkeys(lacking))


def combined(
    parts: Sequence[Score | None], combine: Callable[[Sequence[float]], float] = fmean
) -> dict[int, float]:
    """Return the combined score of each trial that has every part."""
    by_trial = [part.by_trial if part else {} for part in parts]
    whole = sorted(set(by_trial[0]).intersection(*by_trial))
    return {trial: combine([part[trial] for part in by_trial]) for trial in whole}


def paired_difference(first: Score, second: Score) -> Difference | None:
    """Return the mean difference over the shared trials, with Student's t interval."""
    trials = sorted(first.by_trial.keys() & second.by_trial.keys())
    gaps = np.array([first.by_trial[trial] - second.by_trial[trial] for trial in trials])
    if len(gaps) < 2:
        return Difference(float(gaps[0]), None, 1) if trials else None
    mean = float(gaps.mean())
    half = float(stdtrit(len(gaps) - 1, 0.975) * gaps.std(ddof=1) / np.sqrt(len(gaps)))
    return Difference(mean, (mean - half, mean + half), len(gaps))
