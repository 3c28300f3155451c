"""The time of `csvpt report` on made-up sweeps of two sizes, against `collect_results`.

    python benchmarks/report.py

Each job has the records of a run of 5,001 steps, with random accuracies. It needs DomainBed.
"""

import json
import subprocess
import sys
import tempfile
import time
from itertools import product
from pathlib import Path

import numpy as np

from domainbed_csvpt.checkout import find_checkout
from domainbed_csvpt.methods.registry import find_method
from domainbed_csvpt.methods.settings import configure

STEPS = [*range(0, 5000, 300), 5000]
# The trials, draws and grid points of two algorithms on four domains.
SWEEPS = {
    "draws": [(1, 250, 1), (1, 2500, 1)],
    "trials": [(96, 1, 1), (960, 1, 1)],
    "grid points": [(1, 1, 96), (1, 1, 960)],
}


def write_sweep(folder: Path, trials: int, draws: int, points: int) -> int:
    random = np.random.default_rng(0)
    jobs = [*product(("VPT", "CSVPT"), range(4), range(trials), range(draws), range(points))]
    usual = {name: configure(find_method(name), {}).recorded() for name in ("VPT", "CSVPT")}
    for number, (name, test, trial, draw, point) in enumerate(jobs):
        given = {"n_prompts": point + 1}
        args = {"dataset": "PACS", "algorithm": name, "test_envs": [test], "trial_seed": trial}
        args |= {"hparams_seed": draw, "hparams": json.dumps(given), "holdout_fraction": 0.2}
        hparams = usual[name] | given | {"csvpt_algorithm": name, "lr": 1e-3 / (1 + draw)}
        hparams |= {"batch_size": 16, "image_size": 224, "total_steps": 5001}
        keys = [f"env{test}_in_acc", *(f"env{i}_out_acc" for i in range(4))]
        (job := folder / f"{number:032x}").mkdir()
        with (job / "results.jsonl").open("w") as file:
            for step in STEPS:
                scores = dict(zip(keys, random.random(5), strict=True))
                record = {"step": step, "epoch": step * 16 / 1336, "args": args, "hparams": hparams}
                print(json.dumps(record | scores), file=file)
        (job / "done").touch()
    return len(jobs)


def seconds(*arguments: object) -> float:
    began = time.perf_counter()
    command = [sys.executable, "-m", *map(str, arguments)]
    subprocess.run(command, check=True, capture_output=True, cwd=find_checkout())
    return time.perf_counter() - began


def main() -> None:
    print("jobs differ in, jobs, text (s), json (s), collect_results (s)")
    for kind, sizes in SWEEPS.items():
        for size in sizes:
            with tempfile.TemporaryDirectory() as folder:
                count = write_sweep(Path(folder), *size)
                ours = "domainbed_csvpt.cli", "report", folder
                stock = "domainbed.scripts.collect_results", "--input_dir", folder
                times = [seconds(*command) for command in (ours, (*ours, "--json"), stock)]
                print(kind, count, *(f"{value:.1f}" for value in times), sep=", ", flush=True)


if __name__ == "__main__":
    main()
