"""Plots accuracy against a setting that a sweep varied, as in the paper's Figures 2 and 3."""

import textwrap
from collections import defaultdict
from collections.abc import Iterator, Sequence
from itertools import chain
from typing import Any
from urllib.parse import quote

from ..display import visible
from ..plots import new_figure, render
from .contents import Report
from .notes import notes_on_data
from .rows import Row
from .tables import setup_note

_AXES = {"holdout_fraction": "holdout fraction", "n_prompts": "number of prompts N"}
_MARKERS = "os^Dv<>"
_PANELS_A_ROW = 4


def draw_figures(report: Report) -> dict[str, bytes]:
    """Return PNG and PDF files by name. They show the report's first selection rule."""
    files = {}
    for dataset in report.domains:
        for key, curves in _curves(report):
            panels = _panels(report, dataset, key, [row for c in curves.values() for row in c])
            if not panels:
                continue
            columns = min(len(panels), _PANELS_A_ROW)
            lines = -(-len(panels) // columns)
            width = max(5.5, 3.0 * columns)
            names = [textwrap.fill(visible(name), int(13 * width)) for name in curves]
            legend_height = 0.2 * sum(name.count("\n") + 1 for name in names)
            on_data = (
                notes_on_data(row.by_dataset[dataset], report.domains[dataset])
                for row in report.rows
                if dataset in row.by_dataset
            )
            title = f"{dataset}, {report.rules[0]} selection. {setup_note(report, dataset)}"
            title = " ".join([title, *dict.fromkeys(chain(*on_data))])
            with new_figure(width, 0.9 + 2.7 * lines + legend_height) as figure:
                for number, domain in enumerate(panels, 1):
                    axes = figure.add_subplot(lines, columns, number)
                    drawn = _draw_panel(axes, report, dataset, domain, key, curves)
                figure.legend(drawn, names, loc="outside lower center", fontsize="small")
                figure.suptitle(textwrap.fill(visible(title), int(14 * width)), fontsize=9)
                for suffix in ("png", "pdf"):
                    files[f"{quote(f'{dataset}-{key}', safe='')}.{suffix}"] = render(figure, suffix)
    return files


def _curves(report: Report) -> Iterator[tuple[str, dict[str, list[Row]]]]:
    """Yield each numeric setting that varies, with the groups of rows that differ only in it."""
    numeric = {k for row in report.rows for k, v in row.label.items() if type(v) in (int, float)}
    for key in sorted(numeric):
        curves = defaultdict(list)
        for row in report.rows:
            if type(row.label.get(key)) in (int, float) and not row.adapts:
                others = {k: v for k, v in row.label.items() if k != key}
                curves[str(Row(row.algorithm, others, {}))].append(row)
        if lines := {name: rows for name, rows in curves.items() if len(rows) > 1}:
            yield key, lines


def _panels(report: Report, dataset: str, key: str, rows: Sequence[Row]) -> Sequence[int | None]:
    domains = [*range(len(report.domains[dataset])), None]
    scored = {
        i for row in rows for i in domains if (row, report.rules[0], dataset, i) in report.scores
    }
    if key == "holdout_fraction" and None in scored:
        return [None]  # Figure 2 shows the average, and Figure 3 each domain
    return sorted(domain for domain in scored if domain is not None)


def _draw_panel(
    axes: Any,
    report: Report,
    dataset: str,
    domain: int | None,
    key: str,
    curves: dict[str, list[Row]],
) -> list[Any]:
    """Draw a line for each curve, and return the lines."""
    lines, ticks = [], set()
    for number, rows in enumerate(curves.values()):
        scores = {
            r.label[key]: report.scores.get((r, report.rules[0], dataset, domain)) for r in rows
        }
        x = sorted(scores)
        y = [100 * s.mean if s else float("nan") for s in map(scores.get, x)]
        errors = [100 * s.error if s and s.error else 0 for s in map(scores.get, x)]
        style = {"marker": _MARKERS[number % len(_MARKERS)], "markersize": 4, "capsize": 2}
        lines.append(axes.errorbar(x, y, errors if any(errors) else None, **style))
        ticks |= set(x)
    if min(ticks) > 0 and max(ticks) >= 50 * min(ticks):
        axes.set_xscale("log")
    axes.set_xticks(sorted(ticks), [f"{tick:g}" for tick in sorted(ticks)])
    axes.set_xlabel(_AXES.get(key, key))
    axes.set_ylabel(f"{report.metric.title.lower()} on the left-out domain (%)")
    axes.set_title(visible(report.domain_name(dataset, domain)))
    axes.grid(alpha=0.3)
    return lines
