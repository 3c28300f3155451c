"""Sorts runs into the rows of a report, and finds the rows that can be compared in pairs."""

from collections import defaultdict
from collections.abc import Iterator, Mapping, Sequence
from dataclasses import dataclass, field
from functools import cached_property
from itertools import product
from pathlib import Path
from typing import Any

from ..config import ALGORITHM_KEY, SEARCH_KEY, unknown
from ..errors import InputError
from ..methods.registry import all_methods
from ..methods.settings import ignored, setting_owners
from ..runs.identity import FILES_KEY, NOT_SETTINGS
from .conditions import CODE, IGNORED, SHARED, conditions_of, differing, format_settings
from .runs import Run, SkippedRun

# The order of the paper's tables. Other algorithms come first.
_ORDER = ["ERM", "DANN", "CORAL", "MIRO", "ZeroShot", "LinearProbe", "LogisticProbe", "TextLDA"]
_ORDER += [
    "CoOp",
    *(name + depth for depth in ("Shallow", "") for name in ("VPT", "SVPT", "CSVPT")),
]
_ORDER += ["CSVPTPlus", "CSVPTFast", "PromptFL", "FedCLIP", "DiPrompT"]
# Two rows are paired only if they agree in these, since they decide what is seen and scored.
_PROTOCOL = ("task", "holdout_fraction", "uda_holdout_fraction", "data")


@dataclass(eq=False)
class Row:
    """An algorithm under one set of conditions."""

    algorithm: str
    label: dict[str, Any]  # its departures from the defaults, and what tells it from other rows
    conditions: dict[str, Any]
    varied: set[str] = field(default_factory=set)  # the keys that tell it from other rows
    departures: set[str] = field(default_factory=set)
    runs: list[Run] = field(default_factory=list)
    unfinished: list[SkippedRun] = field(default_factory=list)  # its jobs that gave no score

    @property
    def source(self) -> str | None:
        """Return the row's only source domain, if it left all the other domains out."""
        run = self.runs[0]
        return (
            self.conditions["trained_on"]
            if run.n_domains - 1 == len(run.args["test_envs"]) > 1 and run.scored_domains
            else None
        )

    @property
    def adapts(self) -> bool:
        """Return whether it was given the test domains' images, without labels."""
        return self.conditions["task"] == "domain_adaptation"

    @cached_property
    def by_dataset(self) -> dict[str, list[Run]]:
        found = defaultdict(list)
        for run in self.runs:
            found[run.args["dataset"]].append(run)
        return dict(found)

    @cached_property
    def can_search(self) -> bool:
        """Return False if its draws would all be equal, so that one is as good as many."""
        if (method := all_methods().get(self.algorithm)) is None or method.default_steps != 1:
            return True
        hparams = self.runs[0].hparams
        drawn = {*method.search, *hparams.get(SEARCH_KEY, ())}
        return bool(drawn - ignored(method, dict.fromkeys(drawn) | hparams))

    def searched(self, run: Run) -> dict[str, Any]:
        """Return a run's learning rates, and the other settings that the search varied."""
        hparams = run.hparams
        keys = self._drawn[run.args["dataset"]] | (
            {"lr_g", "lr_d"} if "lr_g" in hparams else {"lr"}
        )
        keys = {key for key in keys & hparams.keys() if self.conditions.get(key) is not IGNORED}
        return {key: hparams[key] for key in sorted(keys)}

    @cached_property
    def _drawn(self) -> dict[str, set[str]]:
        found = {}
        for dataset, runs in self.by_dataset.items():
            keys = differing(run.hparams for run in runs) - {
                "total_steps",
                "backbone",
                *NOT_SETTINGS,
            }
            if ALGORITHM_KEY in runs[0].hparams:  # the inherited keys are drawn too, to no effect
                keys &= {*setting_owners(), *runs[0].hparams.get(SEARCH_KEY, ())}
            found[dataset] = keys
        return found

    def __str__(self) -> str:
        return f"{self.algorithm} ({format_settings(self.label)})" if self.label else self.algorithm


def sort_into_rows(
    runs: Sequence[Run], skipped: Sequence[SkippedRun], domains: Mapping[str, Sequence[str]]
) -> tuple[list[Row], list[SkippedRun]]:
    """Return the rows, and the runs that are skipped because they repeat another."""
    conditions, departures = conditions_of(runs, domains)
    shared = differing({key: own.get(key) for key in SHARED} for own in conditions.values())
    by_algorithm, rows = defaultdict(list), dict[tuple[str, str], Row]()
    repeats, seen = [], dict[tuple[Any, ...], Run]()
    for run in runs:
        by_algorithm[run.args["algorithm"]].append(run)
    for algorithm, own in by_algorithm.items():
        varied = shared | _varied_keys(own, conditions) | ({CODE} & conditions[own[0]].keys())
        keys = varied.union(*map(departures.__getitem__, own))
        for run in own:
            label = {key: conditions[run].get(key) for key in sorted(keys)}
            label = {key: value for key, value in label.items() if value is not IGNORED}
            label = {k: v for k, v in label.items() if v is not None or k not in SHARED}
            # A file may write the same number as 0 or as 0.0.
            name = format_settings({k: float(v) if type(v) is int else v for k, v in label.items()})
            row = rows.setdefault((algorithm, name), Row(algorithm, label, conditions[run], varied))
            job = [run.args[key] for key in ("dataset", "trial_seed", "hparams_seed")]
            first = seen.setdefault((row, *job, *sorted(run.args["test_envs"])), run)
            if first is run:
                row.runs.append(run)
                row.departures |= departures[run]
            else:
                repeats.append(SkippedRun(run.folder, f"a repeat of the job in {first.folder}"))
    _add_unfinished(list(rows.values()), skipped)
    return sorted(rows.values(), key=_row_order), repeats


def _varied_keys(runs: Sequence[Run], conditions: Mapping[Run, dict[str, Any]]) -> set[str]:
    if ALGORITHM_KEY in runs[0].hparams:
        return differing(conditions[run] for run in runs)
    # A stock algorithm's defaults depend on the dataset, so only runs on the same one compare.
    groups = defaultdict(list)
    for run in runs:
        groups[run.args["dataset"]].append(conditions[run])
    return set().union(*map(differing, groups.values()))


def _add_unfinished(rows: Sequence[Row], skipped: Sequence[SkippedRun]) -> None:
    """Give each job without a score to the row whose jobs were launched like it."""

    def launch(folder: Path, args: Mapping[str, Any], hparams: Any, several: bool) -> str:
        is_federated, tests = "rounds" in args, args["test_envs"]
        keys = () if is_federated else ("hparams", "steps", "task", "holdout_fraction")
        about = [args.get(key) for key in ("algorithm", *keys)]
        is_fit = FILES_KEY in args and not is_federated  # its settings are not among its arguments
        return ascii([folder.parent, about, is_fit and hparams, tests if several else bool(tests)])

    owners = {
        launch(run.folder, run.args, run.hparams, len(run.scored_domains) > 1): row
        for row in (rows if skipped else ())
        for run in row.runs
    }
    for job, args in ((job, job.args) for job in skipped if job.args):
        about = job.folder, args, job.records[0]["hparams"] if job.records else None
        # A job with two test domains may only serve leave-one-out selection.
        row = owners.get(launch(*about, True)) or owners.get(
            launch(*about, len(args["test_envs"]) > 2)
        )
        if row:
            row.unfinished.append(job)


def _row_order(row: Row) -> tuple[Any, ...]:
    rank = _ORDER.index(row.algorithm) if row.algorithm in _ORDER else -1
    label = [(k, v if isinstance(v, int | float) else 0, str(v)) for k, v in row.label.items()]
    return rank, row.algorithm, label


def pairs_of(rows: Sequence[Row], compare: Sequence[tuple[str, str]]) -> Iterator[tuple[Row, Row]]:
    """Yield the rows of each pair of algorithms that ran under the same conditions."""
    by_name = defaultdict(list)
    for row in rows:
        by_name[row.algorithm].append(row)
    names = list(by_name)
    if rows and (invalid := [name for pair in compare for name in pair if name not in names]):
        raise InputError(unknown("algorithm with finished runs", invalid[0], names))
    usual = [(name, other) for name, m in all_methods().items() for other in m.baselines]
    for pair in dict.fromkeys(compare or ([(names[1], names[0])] if len(names) == 2 else usual)):
        alike = list(_alike(by_name[pair[0]], by_name[pair[1]]))
        if compare and rows and not alike:
            raise InputError(f"{' and '.join(pair)} have no runs under the same conditions")
        yield from alike


def _alike(firsts: Sequence[Row], seconds: Sequence[Row]) -> Iterator[tuple[Row, Row]]:
    """Two rows are alike if they agree in all that the sweep varied, or if each is the only one."""
    varied = set().union(*(row.varied for row in (*firsts[:1], *seconds[:1]))) - {CODE}
    varied = set() if len(firsts) == len(seconds) == 1 else varied

    def by_used_keys(rows: Sequence[Row]) -> dict[frozenset[str], list[Row]]:
        groups = defaultdict(list)
        for row in rows:
            used = (key for key in varied if row.conditions.get(key, IGNORED) is not IGNORED)
            groups[frozenset(used)].append(row)
        return groups

    def values(row: Row, keys: Sequence[str]) -> str:
        found = [row.conditions.get(key) for key in keys]
        run = row.runs[0]  # a federated run names its sources even if it leaves out one domain
        sources = None if len(run.args["test_envs"]) == 1 else row.conditions["trained_on"]
        return ascii([sources, *(float(v) if type(v) is int else v for v in found)])

    for ours, theirs in product(by_used_keys(firsts).items(), by_used_keys(seconds).items()):
        keys, index = [*_PROTOCOL, *ours[0] & theirs[0]], defaultdict(list)
        for row in theirs[1]:
            index[values(row, keys)].append(row)
        yield from ((a, b) for a in ours[1] for b in index[values(a, keys)] if a is not b)
