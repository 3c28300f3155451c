"""A report for people: in a terminal, in Markdown and in LaTeX."""

import re
from collections.abc import Iterable

from ..display import text_table, visible
from .contents import Report
from .tables import LEGEND, Table, choice_tables, left_out_table, result_tables

_LATEX = str.maketrans(
    {character: "\\" + character for character in "&%$#_{}"}
    | {character: "{" + character + "}" for character in "[]*"}  # or they join a \\ before them
    | {
        "\\": r"\textbackslash{}",
        "~": r"\textasciitilde{}",
        "^": r"\textasciicircum{}",
        "<": r"\textless{}",
        ">": r"\textgreater{}",
        "|": r"\textbar{}",
        "±": r"$\pm$",
    }
)


def as_text(report: Report, *, details: bool = False) -> str:
    tables = [*result_tables(report), *left_out_table(report)]
    if details:
        tables += choice_tables(report)
    blocks = [
        "\n".join(
            [visible(t.title), text_table(t.header, t.rows, left=t.names), *map(visible, t.notes)]
        )
        for t in tables
    ]
    more = "" if details else " For each cell's settings, step and model folder, add --details."
    return "\n\n".join([*blocks, LEGEND + more]) + "\n"


def as_markdown(report: Report) -> str:
    def escape(text: str) -> str:
        return re.sub(r"([\\`*_\[\]<>|&~$#])", r"\\\1", visible(text))

    def line(cells: Iterable[str]) -> str:
        return f"| {' | '.join(cells)} |"

    blocks = [LEGEND]
    for table in (*result_tables(report), *left_out_table(report), *choice_tables(report)):
        rule = ["---" if i < table.names else "--:" for i in range(len(table.header))]
        header, *rows = (line(map(escape, row)) for row in (table.header, *table.rows))
        blocks += [f"### {escape(table.title)}", "\n".join([header, line(rule), *rows])]
        blocks.append(escape(" ".join(table.notes)))
    return "\n\n".join(blocks) + "\n"


def as_latex(report: Report) -> str:
    lines = [r"% Needs \usepackage{booktabs}.", f"% {LEGEND}"]
    lines += [visible(f"% Left out: {run.folder}: {run.reason}") for run in report.left_out]
    return "\n\n".join(["\n".join(lines), *map(_latex_table, result_tables(report))]) + "\n"


def _latex_table(table: Table) -> str:
    def escape(text: str) -> str:
        return visible(text).translate(_LATEX)

    header, *rows = (" & ".join(map(escape, row)) + r" \\" for row in (table.header, *table.rows))
    columns = "l" * table.names + "r" * (len(table.header) - table.names)
    caption = escape(" ".join([f"{table.title}.", *table.notes]))
    return "\n".join(
        [
            *(r"\begin{table}[ht]", r"\centering", rf"\caption{{{caption}}}"),
            *(rf"\begin{{tabular}}{{{columns}}}", r"\toprule", header, r"\midrule", *rows),
            *(r"\bottomrule", r"\end{tabular}", r"\end{table}"),
        ]
    )
