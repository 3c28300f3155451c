"""Builds the table of trained parameters, time and memory."""

from collections.abc import Iterator, Sequence
from itertools import product
from statistics import median
from typing import Any

from ..runs.costs import read_costs
from .cells import Table
from .contents import Report
from .runs import Run

_UNKNOWN = "-"
_MEDIANS = {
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
