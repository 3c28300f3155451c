"""`csvpt sweep`, for the kinds of file that need no DomainBed."""

import shlex
from pathlib import Path
from urllib.parse import quote

from ..config import parse_settings
from ..display import text_table, visible
from ..explain.distances import FILE_ENDING, heat_map, measure
from ..federated.jobs import JOB_FUNCTION, plan_jobs
from ..files import write_whole
from ..plots import require_matplotlib
from ..sweep.runner import find_launcher, run_jobs
from ..sweep.sweep_file import SweepFile
from ..training.run_folder import RunFolder
from .distance import show


def run_federated(
    sweep: SweepFile, data_dir: Path | None, out: Path, *, launcher: str, dry_run: bool
) -> None:
    find_launcher(launcher)
    jobs = plan_jobs(sweep, data_dir, out)
    left = [job for job in jobs if not RunFolder(job.folder).is_done]
    if dry_run:
        rows = [
            [
                *(job.args[key] for key in ("output_dir", "dataset", "algorithm")),
                "+".join(job.args["test_domains"]) or "none",
                str(job.args["trial_seed"]),
            ]
            for job in jobs
        ]
        print(text_table(["folder", "dataset", "algorithm", "left out", "trial"], rows, left=4))
        print(f"\n{len(jobs)} jobs, {len(left)} to run.")
        return
    for job in left:
        job.write()
    run_jobs([job.folder for job in jobs], launcher, JOB_FUNCTION)
    print(f"All {len(jobs)} jobs are done. For the tables: csvpt report {shlex.quote(str(out))}")


def run_distances(sweep: SweepFile, data_dir: Path | None, out: Path, *, dry_run: bool) -> None:
    settings = parse_settings(sweep.hparams)
    require_matplotlib()
    folders = {name: sweep.folder_of(name, data_dir) for name in sweep.datasets}
    for name, folder in folders.items():
        if dry_run:
            print(visible(f"{name}: one pass of {settings.backbone} over {folder}"))
            continue
        out.mkdir(parents=True, exist_ok=True)
        distances = measure(folder, settings, name)
        path = out / (quote(name, safe="") + FILE_ENDING)
        write_whole(path, distances.as_json().encode())
        write_whole(path.with_suffix(".png"), heat_map(distances, "png"))
        show(distances, as_json=False)
