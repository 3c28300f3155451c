"""Draws a sweep's accuracies, a line for each test domain.

python benchmarks/plot_domains.py SWEEP OUT.png
"""

import sys
from pathlib import Path

from domainbed_csvpt.plots import new_figure, render
from domainbed_csvpt.report.contents import build_report

RULE = "training-domain"


def main(sweep: Path, out: Path) -> None:
    report = build_report(sweep, rules=[RULE])
    cells = [(name, i) for name, domains in report.domains.items() for i in range(len(domains))]
    places = [n + 0.7 * [*report.domains].index(name) for n, (name, _) in enumerate(cells)]
    with new_figure(6.4, 3.6) as figure:
        axes = figure.subplots()
        found = [[100 * report.scores[row, RULE, *c].mean for c in cells] for row in report.rows]
        axes.hlines(places, [*map(min, *found)], [*map(max, *found)], color="#bbb", zorder=1)
        for row, means, marker in zip(report.rows, found, "os^D", strict=False):
            axes.scatter(means, places, marker=marker, label=str(row), s=28)
        axes.set_yticks(places, [f"{name}: {report.domains[name][i]}" for name, i in cells])
        axes.invert_yaxis()
        conditions = report.rows[0].conditions
        axes.set_title(f"{conditions['backbone']} at {conditions['image_size']} px, frozen")
        axes.set_xlabel("accuracy on the left-out domain (%), mean over the trials")
        axes.grid(axis="x", alpha=0.3)
        axes.legend(loc="upper left")
        out.write_bytes(render(figure, "png"))


if __name__ == "__main__":
    main(Path(sys.argv[1]), Path(sys.argv[2]))
