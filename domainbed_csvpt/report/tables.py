"""Builds a report's tables as rows of plain text."""

import os
from collections import defaultdict
from collections.abc import Collection, Iterator, Sequence
from dataclasses import dataclass, field
from itertools import product
from statistics import median
from typing import Any

from ..runs.costs import read_costs
from ..sweep.jobs import pinned_notes
from .conditions import SHARED, format_settings, unused_name
from .contents import AVERAGE, Report, stored_step
from .published import is_partial_benchmark
from .runs import Run
from .scores import Difference, Row, Score, combined
from .selection import MEANINGS, NEEDS_WHOLE_RUNS

MISSING = "X"
_BESIDE = ["published", "difference"]
_UNKNOWN = "-"
_MEDIANS = {
    "step (s)": ("step", ".3f"),
    "job (s)": ("seconds", ",.1f"),
    "memory (GB)": ("memory_gb", ".2f"),
}

Column = tuple[str, str | None, int | None]  # its name, the dataset and the domain


@dataclass(frozen=True)
class Table:
    title: str
    header: list[str]
    rows: list[list[str]]
    notes: list[str] = field(default_factory=list)
    names: int = 1  # how many columns, from the left, hold no numbers
    best: Collection[tuple[int, int]] = ()  # the row and column of each best score


def legend(report: Report) -> str:
    return (
        f"{report.metric.title} in per cent on each test domain: the mean over trials, ± "
        f"DomainBed's standard error where there are several. {MISSING}: no finished run. "
        "An average takes only the trials that have every domain."
    )


def result_tables(report: Report) -> Iterator[Table]:
    metric = report.metric
    for rule in report.rules:
        groups: dict[str | None, list[Column]] = {}
        for name, domains in report.domains.items():
            groups[name] = [(domains[i], name, i) for i in report.asked[name]]
            averages = any((row, rule, name, None) in report.scores for row in report.rows)
            if averages or len(groups[name]) == len(domains):
                groups[name].append((report.domain_name(name, None), name, None))
        if len(groups) > 1:
            groups[None] = [(report.dataset_name(name), name, None) for name in [*groups, None]]
        for dataset, columns in groups.items():
            title = f"{dataset or 'All datasets'}, {rule} selection"
            if metric.from_predictions or (dataset is None and metric.summary != AVERAGE):
                title += f", {metric.title.lower() if metric.from_predictions else 'worst domain'}"
            for table in (
                _accuracies(report, rule, columns, title),
                _source_by_target(report, rule, columns, f"{title}: one source"),
                _differences(report, rule, columns, f"{title}: paired differences"),
            ):
                if table.rows:
                    yield table
    yield from _cost_table(report)


def choice_tables(report: Report) -> Iterator[Table]:
    header = ["algorithm", "dataset", "test domain", "settings", "model folder", "trial", "step"]
    header += ["accuracy", "validation"]
    for rule in report.rules:
        rows = []
        for (row, own_rule, dataset, domain), score in report.scores.items():
            for choice in score.choices if own_rule == rule else ():
                assert dataset is not None and domain is not None
                searched = report.searched(row, choice)
                rows.append(
                    [
                        str(row),
                        dataset,
                        report.domains[dataset][domain],
                        format_settings(
                            {k: f"{v:.3g}" if type(v) is float else v for k, v in searched.items()}
                        ),
                        os.path.relpath(choice.run.folder, report.sweep),
                        str(choice.run.args["trial_seed"]),
                        f"{choice.step}{'' if stored_step(choice.run) == choice.step else '*'}",
                        f"{100 * choice.accuracy:.1f}",
                        f"{100 * choice.validation:.1f}",
                    ]
                )
        notes = [
            "Accuracy is on the test domain. Validation is the accuracy that the rule compares.",
            f"Folders are in {report.sweep}.",
        ]
        if any(row[header.index("step")].endswith("*") for row in rows):
            notes.append("*: the folder holds no model of this step.")
        if rows:
            yield Table(f"Chosen by {rule} selection", header, rows, notes, names=5)


def skipped_table(report: Report) -> Iterator[Table]:
    if report.skipped:
        rows = [[os.path.relpath(run.folder, report.sweep), run.reason] for run in report.skipped]
        yield Table("Left out", ["folder", "reason"], rows, [f"Folders are in {report.sweep}."], 2)


def setup_note(report: Report, dataset: str | None) -> str:
    """Return a note on the conditions that all rows share, on one dataset or on all."""
    runs = {
        row: [r for r in row.runs if dataset in (None, r.args["dataset"])] for row in report.rows
    }
    rows = [row for row in report.rows if runs[row]]
    common = {key: rows[0].conditions.get(key) for key in SHARED}
    common = {k: v for k, v in common.items() if v and not any(k in row.label for row in rows)}
    note = f"{format_settings(common)}." if common else ""
    partial = {r.args["dataset"] for row in rows for r in runs[row] if is_partial_benchmark(r)}
    if partial:
        note += f" The images are not the whole of {' or '.join(sorted(partial))}."
    return note.strip()


def _accuracies(report: Report, rule: str, columns: list[Column], title: str) -> Table:
    scored = {
        row: [report.scores.get((row, rule, name, i)) for _, name, i in columns]
        for row in report.rows
        if not row.source
    }
    scored = {row: scores for row, scores in scored.items() if any(scores)}
    papers = {s.published.source for scores in scored.values() for s in scores if s and s.published}
    spans_datasets = columns[-1][1] is None
    bests = [_best(report, column) for column in zip(*scored.values(), strict=True)]
    names, extra = [name for name, *_ in columns], ["trials"]
    rows, best = list[list[str]](), set()
    for row, scores in scored.items():
        best |= {(len(rows), 1 + i) for i, s in enumerate(scores) if s and _shown(s) == bests[i]}
        counts = sorted({len(score.by_trial) for score in scores if score})
        trials = str(counts[0]) if len(counts) == 1 else f"{counts[0]} to {counts[-1]}"
        rows.append([str(row), *map(_accuracy, scores), trials])
        beside = list(zip(*map(_beside_the_paper, scores), strict=True))
        if papers and not spans_datasets:
            rows[-1] += [part[-1] for part in beside]
        elif any(beside[0]):
            rows += [[f"({n})", *part, ""] for n, part in zip(_BESIDE, beside, strict=True)]
    if papers and not spans_datasets:
        extra += _BESIDE
    header = ["algorithm", *names, *(unused_name(name, names) for name in extra)]
    notes = [f"Selection takes {MEANINGS[rule]}."]
    if scored:
        notes.append(setup_note(report, columns[-1][1]))
        notes += _caveats(scored, columns[-1][1])
    if papers:
        notes.append(f"Published: {'; '.join(sorted(papers))}.")
    return Table(title, header, rows, [note for note in notes if note], best=best)


def _source_by_target(report: Report, rule: str, columns: list[Column], title: str) -> Table:
    dataset, groups = columns[-1][1], defaultdict(list)
    for row in report.rows:
        if row.source and any((row, rule, *column[1:]) in report.scores for column in columns):
            label = {key: value for key, value in row.label.items() if key != "trained_on"}
            groups[str(Row(row.algorithm, label, {}))].append(row)
    rows = []
    for name, own in groups.items():
        for row in own:
            cells = [
                ""
                if head == row.source and i is not None
                else _accuracy(report.scores.get((row, rule, d, i)))
                for head, d, i in columns
            ]
            rows.append([name, str(row.source), *cells])
        overall = combined([report.scores.get((row, rule, dataset, None)) for row in own])
        if dataset and overall and len(own) == len(report.domains[dataset]):
            average = unused_name(AVERAGE, report.domains[dataset])
            rows.append([name, average, *[""] * (len(columns) - 1), _accuracy(Score(overall))])
    notes = [f"Selection takes {MEANINGS[rule]}. Columns are test domains."]
    if rows:
        notes += [
            setup_note(report, dataset),
            *_caveats([r for g in groups.values() for r in g], dataset),
        ]
    header = ["algorithm", "source", *(name for name, *_ in columns)]
    return Table(title, header, rows, [note for note in notes if note], names=2)


def _caveats(rows: Collection[Row], dataset: str | None) -> list[str]:
    stopped = [
        f"{row} was stopped early, by {' and '.join(sorted(reasons))}, so "
        f"{' and '.join(NEEDS_WHOLE_RUNS)} selection are withheld."
        for row in rows
        if (reasons := {run.stopped_by for run in row.runs if run.stopped_by})
    ]
    runs = (run for row in rows for run in row.runs)
    return stopped + pinned_notes(
        run.args for run in runs if dataset in (None, run.args["dataset"])
    )


def _shown(score: Score) -> float:
    return round(100 * score.mean, 1)


def _best(report: Report, column: Sequence[Score | None]) -> float | None:
    values = [_shown(score) for score in column if score]
    return report.metric.best(values) if len(values) > 1 else None


def _differences(report: Report, rule: str, columns: list[Column], title: str) -> Table:
    rows = []
    for pair in report.pairs:
        found = [report.difference(pair, rule, dataset, domain) for _, dataset, domain in columns]
        if any(found):
            rows.append([f"{pair[0]} - {pair[1]}", *map(_difference, found)])
    note = (
        "Differences in points over the trials that both have, with Student's 95% interval if "
        "there are several. An interval that includes 0 is no evidence of a difference."
    )
    return Table(title, ["algorithms", *(name for name, *_ in columns)], rows, [note])


def _accuracy(score: Score | None) -> str:
    if score is None:
        return MISSING
    return f"{100 * score.mean:.1f}" + (
        "" if score.error is None else f" ± {100 * score.error:.1f}"
    )


def _beside_the_paper(score: Score | None) -> tuple[str, str]:
    if score is None or score.published is None:
        return "", ""
    paper = score.published.accuracy
    return f"{100 * paper:.1f}", f"{100 * (score.mean - paper):+z.1f}"


def _difference(difference: Difference | None) -> str:
    if difference is None:
        return MISSING
    text = f"{100 * difference.mean:+z.1f}"
    if difference.interval is None:
        return text
    low, high = difference.interval
    return f"{text} [{100 * low:+.1f}, {100 * high:+.1f}]"


def _cost_table(report: Report) -> Iterator[Table]:
    rows, devices = [], set()
    for row, dataset in product(report.rows, report.domains):
        if runs := [run for run in row.runs if run.args["dataset"] == dataset]:
            costs = [_costs_of(run) for run in runs]
            devices |= {cost["device"] for cost in costs if cost.get("device")}
            medians = [_median(costs, *column) for column in _MEDIANS.values()]
            rows.append([str(row), dataset, _parameters(costs), *medians])
    note = (
        "Times and memory are medians over the jobs. A job's time includes scoring but not "
        "start-up. Memory is the peak of a GPU's tensors, or of the whole process on a CPU. "
        f"{_UNKNOWN}: not recorded."
    )
    notes = [note, *([f"Device: {'; '.join(sorted(devices))}."] if devices else [])]
    if any(cell != _UNKNOWN for row in rows for cell in row[2:]):
        header = ["algorithm", "dataset", "trained parameters", *_MEDIANS]
        yield Table("Costs", header, rows, notes, names=2)


def _costs_of(run: Run) -> dict[str, Any]:
    # The first step also builds the model, and may compute features.
    times = [r["step_time"] for r in run.records[1:] if isinstance(r.get("step_time"), float)]
    recorded = {
        "step": median(times) if times else None,
        "memory_gb": run.records[-1].get("mem_gb") or None,
    }
    return recorded | read_costs(run.folder)


def _parameters(costs: Sequence[dict[str, Any]]) -> str:
    """Return the number of trained parameters, or its range where a search varied it."""
    counts = {cost.get("trained_parameters", -1) for cost in costs} - {-1}
    ends = sorted({min(counts), max(counts)}) if counts else []
    return " to ".join(f"{count:,}" for count in ends) or _UNKNOWN


def _median(costs: Sequence[dict[str, Any]], key: str, form: str) -> str:
    values = [cost[key] for cost in costs if cost.get(key) is not None]
    return format(median(values), form) if values else _UNKNOWN
