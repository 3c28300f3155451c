"""Writes every run's records as TensorBoard curves."""

import os
from pathlib import Path
from urllib.parse import quote

from ..errors import import_extra
from ..runs.folder import RunFolder
from ..runs.records import validation_accuracy
from .contents import Report
from .runs import Run, SkippedRun

_ENDING = ".csvpt"


def write_curves(report: Report, out: Path) -> int:
    """Write the curves of finished and unfinished runs, and return the number of runs."""
    import_extra("tensorboard", "tensorboard")
    writer_class = import_extra("torch.utils.tensorboard", "tensorboard").SummaryWriter
    runs: list[Run | SkippedRun] = [
        *(run for row in report.rows for run in row.runs),
        *(run for run in report.skipped if not RunFolder(run.folder).is_done),
    ]
    by_folder = {run.folder: run.records for run in runs if run.records}
    for folder, records in by_folder.items():
        args = records[0]["args"]
        tests = "+".join(map(str, args["test_envs"])) or "none"
        place = os.path.relpath(folder, report.sweep).replace(os.sep, "-")
        job = f"test {tests} trial {args['trial_seed']} draw {args['hparams_seed']} in {place}"
        names = args["dataset"], args["algorithm"], job
        target = out.joinpath(*(quote(name, safe=" +=,").replace("..", "%2E%2E") for name in names))
        for earlier in target.glob(f"events.out.tfevents.*{_ENDING}"):
            earlier.unlink()  # otherwise each point would be drawn twice
        with writer_class(str(target), filename_suffix=_ENDING) as writer:
            for record in records:
                writer.add_scalar("validation_acc", validation_accuracy(record), record["step"])
                for key, value in record.items():
                    if type(value) in (int, float) and key != "step":
                        writer.add_scalar(key, value, record["step"])
    return len(by_folder)
