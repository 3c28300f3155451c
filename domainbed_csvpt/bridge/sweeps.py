"""Plans and runs sweep files of the kind "domainbed"."""

import sys
from pathlib import Path

from ..data.benchmarks import BENCHMARKS
from ..data.cache import ImageCache
from ..display import text_table
from ..hardware import describe_device
from ..sweep import layout
from ..sweep.jobs import Job, pinned_notes
from ..sweep.runner import Sweep
from .dry_run import DryRun
from .job import job_header, train_job
from .planning import domain_names, plan_jobs


class DomainBedSweep(Sweep):
    train = staticmethod(train_job)
    header = staticmethod(job_header)

    def plan(self) -> list[Job]:
        # Conflicting settings are refused before the slow check of the images.
        jobs = layout.place(plan_jobs(self.spec, self.data_dir, self.out))
        self._dry_run = DryRun(jobs)
        for name in sorted(self._dry_run.datasets.keys() & BENCHMARKS.keys()):
            envs = list(self._dry_run.datasets[name])
            sizes = {Path(env.root).name: len(env) for env in envs}
            if faults := BENCHMARKS[name].differences(sizes, envs[0].classes):
                print(f"This is not the published {name}: {'; '.join(faults)}.", file=sys.stderr)
        return self._dry_run.completed(jobs)

    def describe(self) -> str:
        hours = {job.folder: self._dry_run.seconds(job) / 3600 for job in self.unfinished}
        rows = [
            [
                *(job.args[key] for key in ("output_dir", "dataset", "algorithm")),
                "+".join(domain_names(job.args["dataset"])[i] for i in job.args["test_envs"]),
                *(str(job.args[key]) for key in ("hparams_seed", "trial_seed")),
                f"{hours[job.folder]:.2f}" if job.folder in hours else "done",
            ]
            for job in self.jobs
        ]
        header = ["folder", "dataset", "algorithm", "left out", "draw", "trial", "hours"]
        total = sum(hours.values())
        notes = "".join(f"{note}\n" for note in pinned_notes(job.args for job in self.jobs))
        if disk := self._dry_run.disk(self.jobs):
            limit = ImageCache.from_environment().limit
            notes += (
                f"Stored activations take {disk / 1e9:.3g} GB, of the cache's {limit / 1e9:.3g}.\n"
            )
        if self.spec.halving or any(job.given.get("patience") for job in self.jobs):
            notes += "The hours are those of jobs that are not stopped early.\n"
        return (
            f"{text_table(header, rows, left=4)}\n\n{notes}"
            f"{len(rows)} jobs, {len(hours)} to run: about "
            f"{total:,.{2 if total < 10 else 0}f} hours on one device like this "
            f"({describe_device()}), from a timed, uncompiled step."
        )
