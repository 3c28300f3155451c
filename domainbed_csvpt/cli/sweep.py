"""`csvpt sweep`."""

import shlex
import sys
from collections.abc import Sequence
from pathlib import Path

from ..bridge import JOB_FUNCTION
from ..bridge.planning import domain_names, plan_jobs
from ..bridge.rehearsal import Rehearsal
from ..data.benchmarks import BENCHMARKS
from ..display import text_table
from ..hardware import describe_device
from ..sweep import placing
from ..sweep.jobs import Job
from ..sweep.runner import find_launcher, run_jobs
from ..sweep.sweep_file import SweepFile
from ..training.run_folder import RunFolder


def run_sweep(
    sweep: SweepFile, data_dir: Path | None, out: Path, *, launcher: str, dry_run: bool
) -> None:
    find_launcher(launcher)
    jobs = placing.place(plan_jobs(sweep, data_dir, out))
    rehearsal = Rehearsal(jobs)
    jobs = placing.place(rehearsal.with_digests(jobs))  # now the images can be compared too
    _note_incomplete_benchmarks(rehearsal)
    if dry_run:
        _print_plan(jobs, rehearsal)
        return
    del rehearsal
    run_jobs(placing.write(jobs), launcher, JOB_FUNCTION)
    print(f"All {len(jobs)} jobs are done. For the tables: csvpt report {shlex.quote(str(out))}")


def _note_incomplete_benchmarks(rehearsal: Rehearsal) -> None:
    for name in sorted(rehearsal.datasets.keys() & BENCHMARKS.keys()):
        envs = list(rehearsal.datasets[name])
        sizes = {Path(env.root).name: len(env) for env in envs}
        if differences := BENCHMARKS[name].differences(sizes, envs[0].classes):
            print(f"This is not the published {name}: {'; '.join(differences)}.", file=sys.stderr)


def _print_plan(jobs: Sequence[Job], rehearsal: Rehearsal) -> None:
    left = [job for job in jobs if not RunFolder(job.folder).is_done]
    hours = {job.folder: rehearsal.seconds(job) / 3600 for job in left}
    rows = [
        [
            job.args["output_dir"],
            job.args["dataset"],
            job.args["algorithm"],
            "+".join(domain_names(job.args["dataset"])[i] for i in job.args["test_envs"]),
            str(job.args["hparams_seed"]),
            str(job.args["trial_seed"]),
            f"{hours[job.folder]:.2f}" if job.folder in hours else "done",
        ]
        for job in jobs
    ]
    header = ["folder", "dataset", "algorithm", "left out", "draw", "trial", "hours"]
    print(text_table(header, rows, left=4))
    total = sum(hours.values())
    print(
        f"\n{len(jobs)} jobs, {len(left)} to run: about {total:,.{2 if total < 10 else 0}f} hours "
        f"on one device like this ({describe_device()}), from a timed, uncompiled step."
    )
