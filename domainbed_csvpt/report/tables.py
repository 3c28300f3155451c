"""Builds a report's tables as rows of plain text."""

import os
from collections import defaultdict
from collections.abc import Collection, Iterable, Iterator, Sequence
from dataclasses import dataclass, field, replace
from itertools import chain, product
from statistics import median
from typing import Any

from ..runs.costs import read_costs
from .conditions import IGNORED, SHARED, format_settings, unused_name
from .contents import AVERAGE, Report, stored_step
from .differences import Difference
from .rows import Row
from .runs import Run
from .scores import Score, combined, seen_domains
from .selection import MEANINGS, SEEN

MISSING = "X"
_BESIDE = ["published", "difference"]
_COUNTS = ("trials", "draws", "unfinished")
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
        "An average takes only the trials that have every domain. Draws: the sets of settings that "
        "selection chose from. Unfinished: the row's jobs that gave no score."
    )


def result_tables(report: Report) -> Iterator[Table]:
    for adapts, task in ((False, ""), (True, ", domain adaptation")):
        rows = [row for row in report.rows if row.adapts == adapts]
        pairs = [pair for pair in report.pairs if pair[0].adapts == adapts]
        for rule in report.rules:
            yield from _rule_tables(replace(report, rows=rows, pairs=pairs), rule, task)
    yield from _cost_table(report)


def _rule_tables(report: Report, rule: str, task: str) -> Iterator[Table]:
    metric, groups = report.metric, dict[str | None, list[Column]]()
    asked = seen_domains(report.rows) if rule == SEEN else report.asked
    for name, domains in report.domains.items():
        columns: list[Column] = [(domains[i], name, i) for i in asked.get(name, ())]
        averages = any((row, rule, name, None) in report.scores for row in report.rows)
        if averages or len(columns) == len(domains):
            columns.append((report.domain_name(name, None), name, None))
        groups[name] = columns
    if len(groups) > 1:
        groups[None] = [(report.dataset_name(name), name, None) for name in [*groups, None]]
    for dataset, columns in ((name, own) for name, own in groups.items() if own):
        title = f"{dataset or 'All datasets'}{task}, {rule} selection"
        if metric.from_predictions or (dataset is None and metric.summary != AVERAGE):
            title += f", {metric.title.lower() if metric.from_predictions else 'worst domain'}"
        for table in (
            _accuracies(report, rule, columns, title),
            _source_by_target(report, rule, columns, f"{title}: one source"),
            _differences(report, rule, columns, f"{title}: paired differences"),
        ):
            if table.rows:
                yield table


def choice_tables(report: Report) -> Iterator[Table]:
    header = ["algorithm", "dataset", "test domain", "settings", "model folder", "trial", "step"]
    header += ["accuracy", "validation"]
    for rule in report.rules:
        rows = []
        for (row, own_rule, dataset, domain), score in report.scores.items():
            for choice in score.choices if own_rule == rule else ():
                assert dataset is not None and domain is not None
                searched = row.searched(choice.run)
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
    """Return a note on the defaults that all rows share, on one dataset or on all."""
    rows = [row for row in report.rows if dataset is None or dataset in row.by_dataset]
    common = {
        key: value
        for key in SHARED
        for row in rows
        if key not in row.label and (value := row.conditions.get(key)) and value is not IGNORED
    }
    return f"{format_settings(common)}." if common else ""


def _notes(report: Report, rows: Iterable[Row], dataset: str | None) -> list[str]:
    notes = (note for row in rows for note in report.notes(row, dataset))
    return [note for note in (setup_note(report, dataset), *dict.fromkeys(notes)) if note]


def _counts(
    report: Report, row: Row, scores: Iterable[Score | None], dataset: str | None
) -> list[str]:
    """Return the cells of the columns `_COUNTS`."""
    found = [score for score in scores if score]
    draws = {n for score in found for searches in score.draws.values() for n in searches}
    trials = {len(score.by_trial) for score in found}
    return [_span(trials), _span(draws), str(report.unfinished(row, dataset))]


def _span(counts: Collection[int]) -> str:
    return " to ".join(f"{n:,}" for n in sorted({min(counts), max(counts)})) if counts else _UNKNOWN


def _accuracies(report: Report, rule: str, columns: list[Column], title: str) -> Table:
    scored = {
        row: [report.scores.get((row, rule, name, i)) for _, name, i in columns]
        for row in report.rows
        if rule == SEEN or not row.source
    }
    scored = {row: scores for row, scores in scored.items() if any(scores)}
    papers = {s.published.source for scores in scored.values() for s in scores if s and s.published}
    spans_datasets = columns[-1][1] is None
    bests = [_best(report, column) for column in zip(*scored.values(), strict=True)]
    names, extra = [name for name, *_ in columns], list(_COUNTS)
    rows, best = list[list[str]](), set()
    for row, scores in scored.items():
        best |= {(len(rows), 1 + i) for i, s in enumerate(scores) if s and _shown(s) == bests[i]}
        counts = _counts(report, row, scores, columns[-1][1])
        rows.append([str(row), *map(_accuracy, scores), *counts])
        beside = list(zip(*map(_beside_the_paper, scores), strict=True))
        if papers and not spans_datasets:
            rows[-1] += [part[-1] for part in beside]
        elif any(beside[0]):
            blanks = [""] * len(_COUNTS)
            rows += [[f"({n})", *part, *blanks] for n, part in zip(_BESIDE, beside, strict=True)]
    if papers and not spans_datasets:
        extra += _BESIDE
    header = ["algorithm", *names, *(unused_name(name, names) for name in extra)]
    notes = [f"Selection takes {MEANINGS[rule]}.", *_notes(report, scored, columns[-1][1])]
    if papers:
        notes.append(f"Published: {'; '.join(sorted(papers))}.")
    return Table(title, header, rows, notes, best=best)


def _source_by_target(report: Report, rule: str, columns: list[Column], title: str) -> Table:
    dataset, groups = columns[-1][1], defaultdict(list)
    for row in report.rows if rule != SEEN else ():
        if row.source and any((row, rule, *column[1:]) in report.scores for column in columns):
            label = {key: value for key, value in row.label.items() if key != "trained_on"}
            groups[str(Row(row.algorithm, label, {}))].append(row)
    rows = []
    for name, own in groups.items():
        for row in own:
            scores = [report.scores.get((row, rule, d, i)) for _, d, i in columns]
            cells = [
                "" if head == row.source and i is not None else _accuracy(score)
                for (head, _, i), score in zip(columns, scores, strict=True)
            ]
            rows.append([name, str(row.source), *cells, *_counts(report, row, scores, dataset)])
        overall = combined([report.scores.get((row, rule, dataset, None)) for row in own])
        if dataset and overall and len(own) == len(report.domains[dataset]):
            average = unused_name(AVERAGE, report.domains[dataset])
            cells = [*[""] * (len(columns) - 1), _accuracy(overall), *[""] * len(_COUNTS)]
            rows.append([name, average, *cells])
    notes = [f"Selection takes {MEANINGS[rule]}. Columns are test domains."]
    notes += _notes(report, chain(*groups.values()), dataset)
    names = [name for name, *_ in columns]
    header = ["algorithm", "source", *names, *(unused_name(name, names) for name in _COUNTS)]
    return Table(title, header, rows, notes, names=2)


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
            rows.append([_pair_name(*pair), *map(_difference, found)])
    note = (
        "Differences in points, over the trials in which both searched equally many draws. With "
        "several trials, the 95% interval covers the seeds and the sample of test images. An "
        "interval that includes 0 is no evidence of a difference."
    )
    return Table(title, ["algorithms", *(name for name, *_ in columns)], rows, [note])


def _pair_name(first: Row, second: Row) -> str:
    if first.label and first.label == second.label:
        return f"{first.algorithm} - {second.algorithm} (both with {format_settings(first.label)})"
    return f"{first} - {second}"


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


def _difference(difference: Difference | str | None) -> str:
    if not isinstance(difference, Difference):
        return difference or MISSING
    text = f"{100 * difference.mean:+z.1f}"
    if difference.interval is None:
        return text
    low, high = difference.interval
    return f"{text} [{100 * low:+.1f}, {100 * high:+.1f}]"


def _cost_table(report: Report) -> Iterator[Table]:
    rows, devices = [], set()
    for row, dataset in product(report.rows, report.domains):
        if runs := row.by_dataset.get(dataset):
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
    return _span({cost.get("trained_parameters", -1) for cost in costs} - {-1})


def _median(costs: Sequence[dict[str, Any]], key: str, form: str) -> str:
    values = [cost[key] for cost in costs if cost.get(key) is not None]
    return format(median(values), form) if values else _UNKNOWN
