"""A report as one HTML page that needs no other file, with the chosen runs' learning curves."""

import html
from base64 import b64encode
from collections.abc import Iterator, Mapping, Sequence

from ..display import visible
from ..runs.records import validation_accuracy
from .cells import Table
from .contents import Report
from .selection import SEEN, Choice
from .tables import choice_tables, left_out_table, legend, result_tables

_STYLE = """
body { font: 15px/1.45 system-ui, sans-serif; color: #1b1b1b; background: white;
       max-width: 72rem; margin: 2rem auto; padding: 0 1rem }
h3, summary { font-size: 1rem; font-weight: 600; margin: 1.5rem 0 .4rem }
summary { cursor: pointer }
.wide { overflow-x: auto }
table { border-collapse: collapse; font-variant-numeric: tabular-nums }
th, td { padding: .2rem .7rem; border-bottom: 1px solid #ddd; text-align: left }
.number { text-align: right; white-space: nowrap }
.note { color: #555; font-size: .85rem; margin: .3rem 0 }
img { max-width: 100% }
figure { display: inline-block; margin: 0 1rem .5rem 0; width: 240px; font-size: .85rem }
svg text { font-size: 10px; fill: #555 }
line { stroke: #ddd }
polyline { fill: none; stroke: currentColor; stroke-width: 1.3 }
circle { fill: currentColor }
.validation { color: #0060a8 } .test { color: #b84a00 } .test polyline { stroke-dasharray: 4 2 }
"""
_LEFT, _RIGHT, _TOP, _BOTTOM = 28, 228, 8, 128  # of a chart's plotting area


def as_html(report: Report, figures: Mapping[str, bytes]) -> str:
    title = _escape(f"Results of {report.sweep.resolve().name}")
    parts = [
        '<!doctype html><html lang="en"><head><meta charset="utf-8">',
        '<meta name="viewport" content="width=device-width, initial-scale=1">',
        f"<title>{title}</title><style>{_STYLE}</style></head><body><h1>{title}</h1>",
        f"<p>{_escape(legend(report))}</p>",
    ]
    for table in (*result_tables(report), *left_out_table(report)):
        parts.append(f"<h3>{_escape(table.title)}</h3>{_table(table)}")
    for name, content in figures.items():
        if name.endswith(".png"):
            source = f"data:image/png;base64,{b64encode(content).decode()}"
            parts.append(f'<p><img alt="Accuracy: {_escape(name)}" src="{source}"></p>')
    parts.append("<h2>Chosen settings, steps and models</h2>")
    for table in choice_tables(report):
        parts.append(f"<details><summary>{_escape(table.title)}</summary>{_table(table)}</details>")
    return "\n".join([*parts, *_learning_curves(report), "</body></html>\n"])


def _escape(text: str) -> str:
    return html.escape(visible(text))


def _table(table: Table) -> str:
    def line(tag: str, cells: Sequence[str]) -> str:
        kinds = ["name" if i < table.names else "number" for i in range(len(cells))]
        pairs = zip(kinds, map(_escape, cells), strict=True)
        return "<tr>" + "".join(f'<{tag} class="{k}">{c}</{tag}>' for k, c in pairs) + "</tr>"

    rows = "\n".join([line("th", table.header), *(line("td", row) for row in table.rows)])
    notes = _escape(" ".join(table.notes))
    return f'<div class="wide"><table>{rows}</table></div><p class="note">{notes}</p>'


def _learning_curves(report: Report) -> Iterator[str]:
    for rule in [rule for rule in report.rules if rule != SEEN][:1]:
        yield (
            f'<h2>Learning curves</h2><p class="note">Accuracy in per cent by step, of each '
            f'trial\'s run under {rule} selection: <b class="validation">source validation '
            f'(solid)</b> and <b class="test">test domain (dashed)</b>. '
            "A dot is the chosen step.</p>"
        )
        for dataset, names in report.domains.items():
            for row in report.rows:
                charts = [
                    f"<figure><figcaption>{_escape(name)} left out</figcaption>"
                    f"{_chart(score.choices, i)}</figure>"
                    for i, name in enumerate(names)
                    if (score := report.scores.get((row, rule, dataset, i)))
                ]
                if charts:
                    yield f"<h3>{_escape(f'{row} on {dataset}')}</h3>{''.join(charts)}"


def _chart(choices: Sequence[Choice], test: int) -> str:
    last = max(choice.run.records[-1]["step"] for choice in choices)

    def x(step: float) -> str:
        return f"{_LEFT + (_RIGHT - _LEFT) * step / max(last, 1):.1f}"

    def y(accuracy: float) -> str:
        return f"{_BOTTOM - (_BOTTOM - _TOP) * accuracy:.1f}"

    parts = [
        f'<line x1="{_LEFT}" x2="{_RIGHT}" y1="{y(level)}" y2="{y(level)}"/>'
        f'<text x="{_LEFT - 4}" y="{y(level)}" dy="3" text-anchor="end">{100 * level:g}</text>'
        for level in (0, 0.25, 0.5, 0.75, 1)
    ]
    parts += [
        f'<text x="{x(step)}" y="{_BOTTOM + 13}" text-anchor="middle">{step}</text>'
        for step in sorted({0, last // 2, last})
    ]
    for choice in choices:
        records = choice.run.records
        for kind, curve in (
            ("validation", {r["step"]: validation_accuracy(r) for r in records}),
            ("test", {r["step"]: r[f"env{test}_in_acc"] for r in records}),
        ):
            points = " ".join(f"{x(step)},{y(accuracy)}" for step, accuracy in curve.items())
            dot = f'<circle cx="{x(choice.step)}" cy="{y(curve[choice.step])}" r="2.5"/>'
            parts.append(f'<g class="{kind}"><polyline points="{points}"/>{dot}</g>')
    label = 'role="img" aria-label="accuracy by step"'
    return f'<svg viewBox="0 0 240 146" {label}>{"".join(parts)}</svg>'
