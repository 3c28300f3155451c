"""Writes a report as one self-contained HTML page, with the chosen runs' learning curves."""

from base64 import b64encode
from collections import defaultdict
from collections.abc import Iterator, Mapping, Sequence
from typing import Any

from ..runs.records import validation_accuracy
from ..templates import render
from .contents import Report
from .selection import SEEN, Choice
from .tables import choice_tables, legend, result_tables, skipped_table


def as_html(report: Report, figures: Mapping[str, bytes]) -> str:
    shown_rule = next((rule for rule in report.rules if rule != SEEN), None)
    charts: dict[str, dict[str, Any]] = defaultdict(dict)
    for (row, rule, dataset, test), score in report.scores.items():
        if rule == shown_rule and dataset is not None and test is not None:
            domain = report.domains[dataset][test]
            charts[f"{row} on {dataset}"][domain] = list(_curves(score.choices, test))
    return render(
        __package__,
        "page.html",
        name=report.sweep.resolve().name,
        legend=legend(report),
        results=[*result_tables(report), *skipped_table(report)],
        pictures={n: b64encode(png).decode() for n, png in figures.items() if n.endswith(".png")},
        choices=choice_tables(report),
        rule=shown_rule,
        charts=charts,
    )


def _curves(choices: Sequence[Choice], test: int) -> Iterator[dict[str, Any]]:
    for choice in choices:
        validation = {r["step"]: validation_accuracy(r) for r in choice.run.records}
        yield {"kind": "validation", "accuracies": validation, "chosen": choice.step}
        tested = {r["step"]: r[f"env{test}_in_acc"] for r in choice.run.records}
        yield {"kind": "test", "accuracies": tested, "chosen": choice.step}
