"""Prints a report in one format, and can also write it in every format."""

import shlex
import sys
from collections.abc import Callable, Sequence
from functools import partial
from pathlib import Path

from pydantic import TypeAdapter, ValidationError

from ..config import unknown
from ..display import notify, visible
from ..errors import InputError
from ..explain.distances import FILE_ENDING, Distances
from ..files import write_whole
from .contents import Report, build_report
from .curves import write_curves
from .documents import as_latex, as_markdown, as_text
from .figures import draw_figures
from .lines import as_csv, as_json
from .metrics import find_metric
from .page import as_html
from .runs import holds_runs

_FILES = {"markdown": "md", "latex": "tex", "csv": "csv", "json": "jsonl", "html": "html"}


def print_report(
    sweeps: Sequence[Path],
    form: str,
    out: Path | None,
    *,
    rules: Sequence[str],
    compare: Sequence[tuple[str, str]],
    metric: str,
    tensorboard: Path | None,
    details: bool,
) -> None:
    if form not in ("text", *_FILES):
        raise InputError(unknown("format", form, ["text", *_FILES]))
    if out and (out.is_file() or out.suffix.lstrip(".") in ("png", "pdf", *_FILES.values())):
        raise InputError(f"--out takes a folder for all the files. For one: --format NAME > {out}")
    stored = {sweep: _distance_files(sweep) for sweep in sweeps}
    distances = [file for files in stored.values() for file in files]
    without_runs = [sweep for sweep in sweeps if stored[sweep] and not holds_runs(sweep)]
    if distances and (out or form not in ("text", "json")):
        if without_runs:
            raise InputError(
                f"distances are shown as text or json; {without_runs[0]} has the heat map"
            )
        notify(f"the distances in {distances[0].parent} are shown only as text or json")
        distances = []
    if not (sweeps := [sweep for sweep in sweeps if sweep not in without_runs]):
        _print_distances(distances, form)
        return
    report = build_report(*sweeps, metric=find_metric(metric), rules=rules, compare=compare)
    if tensorboard is not None:
        count = write_curves(report, tensorboard)
        notify(
            f"for the curves of {count} runs: tensorboard --logdir {shlex.quote(str(tensorboard))}"
        )
    if form in ("json", "csv", "latex") or not report.scores:
        for run in report.skipped:
            print(visible(f"Left out: {run.folder}: {run.reason}"), file=sys.stderr)
    if not report.scores:
        if tensorboard is not None and not report.rows:
            return  # the runs are still training
        cause = f"finished runs that {' or '.join(rules) or 'any'} selection can score"
        if any(run.stopped_by for row in report.rows for run in row.runs):
            cause += ": runs that were stopped early lack their last step"
        if report.rows and report.metric.from_predictions:
            cause = f"finished runs with the predictions that {metric} needs: they lack them"
        raise InputError(f"{' and '.join(map(str, sweeps))}: no {cause}")
    figures = draw_figures(report) if out or form == "html" else {}
    writers: dict[str, Callable[[Report], str]] = {
        "text": partial(as_text, details=details),
        "markdown": as_markdown,
        "latex": as_latex,
        "csv": as_csv,
        "json": as_json,
        "html": partial(as_html, figures=figures),
    }
    _print_distances(distances, form)
    print("\n" * bool(distances and form == "text") + writers[form](report), end="")
    if out is not None:
        files = {
            # The byte-order mark tells a spreadsheet that the file is UTF-8.
            f"report.{suffix}": writers[name](report).encode(
                "utf-8-sig" if name == "csv" else "utf-8", "replace"
            )
            for name, suffix in _FILES.items()
        }
        out.mkdir(parents=True, exist_ok=True)
        for name, content in (files | figures).items():
            write_whole(out / name, content)
        print(f"Wrote {', '.join(files | figures)} in {out}", file=sys.stderr)


def _distance_files(folder: Path) -> list[Path]:
    return sorted([*folder.glob(f"*{FILE_ENDING}"), *folder.glob(f"*/*{FILE_ENDING}")])


def _print_distances(files: Sequence[Path], form: str) -> None:
    for file in files:
        try:
            distances = TypeAdapter(Distances).validate_json(file.read_bytes())
        except ValidationError as error:
            raise InputError(f"{file} is damaged: {error.errors()[0]['msg']}") from error
        distances.show(as_json=form == "json")
