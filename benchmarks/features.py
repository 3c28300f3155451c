"""A job on stored features, against the pass that computed them, as in a launcher's worker.

    CSVPT_CACHE=EMPTY_FOLDER python benchmarks/features.py sweeps/whole-datasets.toml DATA

Further arguments change the file as `--set` does, such as datasets=RSSCN7. It needs DomainBed.
"""

import statistics
import sys
import time
from collections import defaultdict
from pathlib import Path
from tempfile import TemporaryDirectory

from domainbed_csvpt.checkout import make_importable
from domainbed_csvpt.hardware import describe_device
from domainbed_csvpt.sweep.spec import read_sweep_file


def main(file: str, data: str, *assignments: str) -> None:
    make_importable()
    from domainbed_csvpt.bridge.dry_run import DryRun
    from domainbed_csvpt.bridge.planning import plan_jobs
    from domainbed_csvpt.sweep.execution import run_job

    sweep = read_sweep_file(Path(file), dict(text.split("=", 1) for text in assignments))
    print(describe_device())
    with TemporaryDirectory() as out:
        jobs = plan_jobs(sweep, Path(data), Path(out))
        DryRun(jobs)  # as `csvpt sweep` does: it reads the weights, and checks the images
        for dataset in sweep.datasets:
            seconds: dict[str, list[float]] = defaultdict(list)
            for job in (job for job in jobs if job.args["dataset"] == dataset):
                began = time.perf_counter()
                outcome = run_job(str(job.write()), False)
                if outcome.state != "done":
                    sys.exit(outcome.cause)
                kind = job.args["algorithm"] if seconds else "first"
                seconds[kind].append(time.perf_counter() - began)
            [first] = seconds.pop("first")
            print(f"{dataset}: the first job, which computes the features, takes {first:.0f} s")
            for algorithm, times in seconds.items():
                middle, most = statistics.median(times), max(times)
                print(
                    f"  {algorithm}: median {middle:.2f} s ({middle / first:.2%}), "
                    f"longest {most:.2f} s ({most / first:.2%}), of {len(times)} jobs",
                    flush=True,
                )


if __name__ == "__main__":
    main(*sys.argv[1:])
