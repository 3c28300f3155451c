"""Writes a report as plain text, Markdown or LaTeX."""

import re
import textwrap
from collections import Counter
from collections.abc import Iterable

from ..display import text_table, visible
from .contents import Report
from .tables import Table, choice_tables, legend, result_tables, skipped_table

_wrap_name = textwrap.TextWrapper(28, break_long_words=False, break_on_hyphens=False).wrap
_LATEX = str.maketrans(
    {character: "\\" + character for character in "&%$#_{}"}
    | {character: "{" + character + "}" for character in "[]*"}  # a \\ would take them in
    | {
        "\\": r"\textbackslash{}",
        "~": r"\textasciitilde{}",
        "^": r"\textasciicircum{}",
        "<": r"\textless{}",
        ">": r"\textgreater{}",
        "|": r"\textbar{}",
        "±": r"$\pm$",
        "²": r"\textsuperscript{2}",
    }
)


def as_text(report: Report, *, details: bool = False) -> str:
    tables = [*result_tables(report), *skipped_table(report)]
    if details:
        tables += choice_tables(report)
    blocks = [
        "\n".join(
            [visible(t.title), text_table(t.header, t.rows, left=t.names), *map(visible, t.notes)]
        )
        for t in tables
    ]
    more = "" if details else " For each cell's settings, step and model folder, add --details."
    return "\n\n".join([*blocks, legend(report) + more]) + "\n"


def as_markdown(report: Report) -> str:
    def escape(text: str) -> str:
        return re.sub(r"([\\`*_\[\]<>|&~$#])", r"\\\1", visible(text))

    def line(cells: Iterable[str]) -> str:
        return f"| {' | '.join(cells)} |"

    blocks = [legend(report)]
    for table in (*result_tables(report), *skipped_table(report), *choice_tables(report)):
        rule = ["---" if i < table.names else "--:" for i in range(len(table.header))]
        header, *rows = (line(map(escape, row)) for row in (table.header, *table.rows))
        blocks += [f"### {escape(table.title)}", "\n".join([header, line(rule), *rows])]
        blocks.append(escape(" ".join(table.notes)))
    return "\n\n".join(blocks) + "\n"


def as_latex(report: Report) -> str:
    lines = [
        r"% Needs \usepackage{booktabs}, and \usepackage{graphicx} to fit wide tables to the page.",
        f"% {legend(report)} The best of a column is bold.",
        *(visible(f"% Left out: {run.folder}: {run.reason}") for run in report.skipped),
        r"\providecommand{\resizebox}[3]{#3}",
    ]
    blocks, labels = ["\n".join(lines)], Counter[str]()
    for table in result_tables(report):
        label = re.sub(r"[^a-z0-9]+", "-", table.title.lower().replace(" selection", "")).strip("-")
        labels[label] += 1
        blocks.append(
            _latex_table(table, f"{label}-{labels[label]}" if labels[label] > 1 else label)
        )
    return "\n\n".join(blocks) + "\n"


def _latex_table(table: Table, label: str) -> str:
    def escape(text: str) -> str:
        return visible(text).translate(_LATEX)

    def cell(text: str, row: int, column: int) -> str:
        is_name = column < table.names
        # Long names and intervals take several lines, so that the table is scaled down less.
        parts = _wrap_name(text) if is_name else re.split(r" (?=\[)", text)
        parts = [escape(part) if is_name else escape(part).replace("-", "$-$") for part in parts]
        if (row, column) in table.best:
            parts = [rf"\textbf{{{part}}}" for part in parts]
        if len(parts) < 2:
            return "".join(parts)
        stack = r"\\ ".join(parts)
        return rf"\begin{{tabular}}[t]{{@{{}}{'l' if is_name else 'r'}@{{}}}}{stack}\end{{tabular}}"

    rows = [[cell(text, r, c) for c, text in enumerate(row)] for r, row in enumerate(table.rows)]
    header, *body = (" & ".join(row) + r" \\" for row in (map(escape, table.header), *rows))
    columns = "l" * table.names + "r" * (len(table.header) - table.names)
    caption = escape(" ".join([f"{table.title}.", *table.notes]))
    caption = re.sub(r"(?<=[/:=])(?=\w)", r"\\allowbreak{}", caption)  # within a backbone's name
    return "\n".join(
        [
            r"\begin{table}[htbp]\centering\small\sloppy\setlength{\tabcolsep}{4pt}",
            rf"\caption{{{caption}}}\label{{tab:{label}}}",
            r"\resizebox{\ifdim\width>\linewidth\linewidth\else\width\fi}{!}{%",
            *(rf"\begin{{tabular}}{{{columns}}}", r"\toprule", header, r"\midrule", *body),
            *(r"\bottomrule", r"\end{tabular}}", r"\end{table}"),
        ]
    )
