"""Accuracy against measured time, for the methods of sweeps/compute.toml. It resumes.

python benchmarks/compute.py SCRATCH DATASET_FOLDER [ROW...]

Each row is one sweep from an empty cache, with every domain left out in turn. Without ROW, all
are measured, and SCRATCH/compute.png is drawn.
"""

import sys
from pathlib import Path
from statistics import mean

from matplotlib.figure import Figure
from support import measured_once, selected_accuracies

SWEEP = Path(__file__).parent.parent / "sweeps" / "compute.toml"
ROWS = {
    "LogisticProbe": ["algorithms=LogisticProbe", "steps=1"],
    **{f"CSVPTFast-{k}": ["algorithms=CSVPTFast", f"prompt_layers={k}"] for k in (2, 4, 8)},
    "CSVPT": ["algorithms=CSVPT"],
    "CSVPTPlus": ["algorithms=CSVPTPlus"],
}


def draw(points: dict[str, tuple[float, float]], title: str, path: Path) -> None:
    figure = Figure(figsize=(6.4, 3.6), layout="constrained")
    axes = figure.subplots()
    late = [point for name, point in points.items() if "-" in name]
    axes.plot(*zip(*late, strict=True), color="#9ecae1", zorder=1)
    for name, point in points.items():
        axes.scatter(*point, color="#08519c" if "-" in name else "#444")
        label = name.replace("-", ",\n") + (" blocks" if "-" in name else "")
        axes.annotate(label, point, (0, 7), textcoords="offset points", ha="center", fontsize=9)
    axes.set(xlabel="minutes for all test domains", ylabel="accuracy on the test domain (%)")
    axes.set_title(title, fontsize=10)
    axes.margins(0.12, 0.25)
    axes.spines[["top", "right"]].set_visible(False)
    figure.savefig(path, dpi=130)


def main(scratch: Path, data: Path, rows: list[str]) -> None:
    points = {}
    for row in rows or ROWS:
        settings = [f"datasets={data.name}", f"folders.{data.name}={data}", *ROWS[row]]
        command = ["-m", "domainbed_csvpt.cli", "sweep", SWEEP, "--data-dir", data.parent]
        command += ["--out", scratch / row, *(f"--set={setting}" for setting in settings)]
        seconds = measured_once(scratch, row, [command])
        scores = [100 * score for score in selected_accuracies(scratch / row).values()]
        points[row] = seconds / 60, mean(scores)
        print(row, *(f"{s:.1f}" for s in [*scores, mean(scores)]), f"{seconds:.0f} s", sep=" | ")
    if not rows:
        draw(
            points,
            f"DINOv2-S at 112 px on {data.name}, 300 steps, one seed",
            scratch / "compute.png",
        )


if __name__ == "__main__":
    main(Path(sys.argv[1]), Path(sys.argv[2]), sys.argv[3:])
