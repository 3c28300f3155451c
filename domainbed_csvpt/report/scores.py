"""Computes a score for each row, selection rule and test domain, and their averages."""

from collections import Counter, defaultdict
from collections.abc import Callable, Mapping, Sequence
from dataclasses import dataclass, field, replace
from statistics import fmean

import numpy as np

from ..data.benchmarks import BENCHMARKS
from .metrics import ACCURACY, Metric
from .published import Published, has_the_papers_data, has_the_papers_settings, published
from .rows import Row
from .runs import Run
from .selection import NEEDS_WHOLE_RUNS, SEEN, Choice, choose


@dataclass(frozen=True)
class Score:
    by_trial: Mapping[int, float]
    draws: Mapping[int, tuple[int, ...]] = field(default_factory=dict)  # of each trial's searches
    choices: Sequence[Choice] = ()  # of a single domain's score
    parts: Sequence["Score"] = ()  # of a summary
    published: Published | None = None

    @property
    def mean(self) -> float:
        return float(np.mean(list(self.by_trial.values())))

    @property
    def error(self) -> float | None:
        """Return DomainBed's standard error, which uses the uncorrected standard deviation."""
        values = list(self.by_trial.values())
        return float(np.std(values) / np.sqrt(len(values))) if len(values) > 1 else None


# A key is (row, selection rule, dataset, domain number). None stands for the average.
Scores = dict[tuple[Row, str, str | None, int | None], Score]


def score_rows(
    rows: Sequence[Row], rules: Sequence[str], domains: Mapping[str, int], metric: Metric
) -> tuple[Scores, list[Run]]:
    """Return the scores, and the runs without predictions. `domains` counts each dataset's."""
    scores: Scores = {}
    lacking: list[Run] = []
    seen = seen_domains(rows)
    for row in rows:
        is_comparable = metric is ACCURACY and has_the_papers_settings(row)
        comparable = {
            name
            for name, runs in row.by_dataset.items()
            if is_comparable and all(map(has_the_papers_data, runs))
        }
        stopped = any(run.stopped_by for run in row.runs)
        for rule in (rule for rule in rules if not (stopped and rule in NEEDS_WHOLE_RUNS)):
            about = row.conditions["backbone"], rule, row.algorithm
            for name in (name for name in domains if name in row.by_dataset):
                for test in range(domains[name]):
                    if score := _score(row, rule, name, test, metric, lacking):
                        scores[row, rule, name, test] = score
                # A row that left several domains out at once is averaged over those.
                tests = row.by_dataset[name][0].args["test_envs"]
                several = row.conditions["trained_on"] and len(tests) > 1
                averaged = (
                    seen[name] if rule == SEEN else tests if several else range(domains[name])
                )
                parts = [scores.get((row, rule, name, i)) for i in averaged]
                if average := combined(parts, metric.over_domains):
                    paper = published(*about, name) if name in comparable else None
                    scores[row, rule, name, None] = replace(average, published=paper)
            parts = [scores.get((row, rule, name, None)) for name in domains]
            if len(domains) > 1 and (average := combined(parts)):
                has_all = comparable == {*domains} == {*BENCHMARKS}
                paper = published(*about, None) if has_all else None
                scores[row, rule, None, None] = replace(average, published=paper)
    return scores, list(dict.fromkeys(lacking))


def seen_domains(rows: Sequence[Row]) -> dict[str, list[int]]:
    """Return each dataset's domains that some run both trained on and is scored on."""
    found = defaultdict(set)
    for run in (run for row in rows for run in row.runs):
        found[run.args["dataset"]].update(run.seen_domains)
    return {name: sorted(domains) for name, domains in found.items()}


def _score(
    row: Row, rule: str, dataset: str, test: int, metric: Metric, lacking: list[Run]
) -> Score | None:
    trials, by_trial, draws, choices = defaultdict(list), {}, {}, []
    for run in row.by_dataset[dataset]:
        trials[run.args["trial_seed"]].append(run)
    # A draw that diverged was tried, and lost. So it counts as a part of the search.
    diverged = Counter(
        (job.args["trial_seed"], *sorted(job.args["test_envs"]))
        for job in row.unfinished
        if job.diverged and job.args and job.args["dataset"] == dataset
    )
    for trial, runs in sorted(trials.items()):
        values = [(choice, metric.of(choice)) for choice in choose(rule, runs, test)]
        lacking += [choice.run for choice, value in values if value is None]
        if known := [(choice, value) for choice, value in values if value is not None]:
            by_trial[trial] = fmean(value for _, value in known)
            draws[trial] = tuple(
                c.draws + diverged[trial, *sorted(c.run.args["test_envs"])] for c, _ in known
            )
            choices += [choice for choice, _ in known]
    return Score(by_trial, draws, choices) if by_trial else None


def combined(
    parts: Sequence[Score | None], combine: Callable[[Sequence[float]], float] = fmean
) -> Score | None:
    """Return the combined score of the trials that have every part."""
    if not parts or len(found := [part for part in parts if part]) < len(parts):
        return None
    whole = sorted(set(found[0].by_trial).intersection(*(part.by_trial for part in found)))
    by_trial = {trial: combine([part.by_trial[trial] for part in found]) for trial in whole}
    draws = {trial: tuple(n for part in found for n in part.draws[trial]) for trial in whole}
    return Score(by_trial, draws, parts=found) if whole else None
