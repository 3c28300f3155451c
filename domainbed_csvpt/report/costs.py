"""The table of trained parameters, time and memory."""

from collections.abc import Iterator, Sequence
from itertools import product
from statistics import median
from typing import Any

from ..runs.costs import read_costs
from .cells import Table
from .contents import Report
from .runs import Run

_UNKNOWN = "-"
_COSTS = {
    "trained parameters": ("trained_parameters", ",.0f"),
    "step (s)": ("step", ".3f"),
    "job (s)": ("seconds", ",.1f"),
    "memory (GB)": ("memory_gb", ".2f"),
}


def cost_table(report: Report) -> Iterator[Table]:
    rows, devices = [], set()
    for row, dataset in product(report.rows, report.domains):
        if runs := [run for run in row.runs if run.args["dataset"] == dataset]:
            costs = [_costs_of(run) for run in runs]
            devices |= {cost["device"] for cost in costs if cost.get("device")}
            rows.append(
                [str(row), dataset, *(_median(costs, *column) for column in _COSTS.values())]
            )
    note = (
        "Medians over the jobs. A job's time has its scoring in it, but not its start-up. "
        "Memory is the peak of a GPU's "
        f"tensors, or of the whole process on a CPU. {_UNKNOWN}: not recorded."
    )
    notes = [note, *([f"Device: {'; '.join(sorted(devices))}."] if devices else [])]
    if any(cell != _UNKNOWN for row in rows for cell in row[2:]):
        yield Table("Costs", ["algorithm", "dataset", *_COSTS], rows, notes, names=2)


def _costs_of(run: Run) -> dict[str, Any]:
    # The first step also builds the model, and may compute features.
    times = [r["step_time"] for r in run.records[1:] if isinstance(r.get("step_time"), float)]
    recorded = {
        "step": median(times) if times else None,
        "memory_gb": run.records[-1].get("mem_gb") or None,
    }
    return recorded | read_costs(run.folder)


def _median(costs: Sequence[dict[str, Any]], key: str, form: str) -> str:
    values = [cost[key] for cost in costs if cost.get(key) is not None]
    return format(median(values), form) if values else _UNKNOWN
