"""A sweep file of the kind "federated" -> jobs, each of them one simulation."""

import hashlib
import json
import os
from collections.abc import Iterator, Sequence
from itertools import product
from pathlib import Path
from typing import Any

from ..config import ROUNDS, ROUNDS_BETWEEN_CHECKPOINTS, FederatedSettings, parse_as
from ..data.names import find_name
from ..data.reading import list_data
from ..errors import InputError
from ..sweep.attempt import attempt
from ..sweep.engine import Outcome
from ..sweep.jobs import JOB_FILE, Job
from ..sweep.progress import ProgressWriter
from ..sweep.runner import is_federated, is_job
from ..sweep.sweep_file import SweepFile
from ..training.run_folder import RunFolder
from .simulation import Simulation, prepare

JOB_FUNCTION = "domainbed_csvpt.federated.jobs:run_job"
_IDENTITY = ("dataset", "algorithm", "test_envs", "trial_seed")


def plan_jobs(sweep: SweepFile, data_dir: Path | None, out: Path) -> list[Job]:
    """Raises the error that any of them would begin with, and writes nothing."""
    jobs = []
    for dataset in sweep.datasets:
        data = sweep.folder_of(dataset, data_dir)
        names = [domain.name for domain in list_data(data)[0]]
        for (place, point), algorithm, tests in product(
            sweep.points(), sweep.algorithms, _left_out(sweep, dataset, names)
        ):
            args: dict[str, Any] = {
                "kind": sweep.kind,
                "dataset": dataset,
                "algorithm": algorithm,
                "test_envs": tests,
                "test_domains": [names[i] for i in tests],
                "hparams_seed": 0,
                "hparams": json.dumps(point.settings(algorithm), sort_keys=True),
                "rounds": sweep.rounds or ROUNDS,
                "checkpoint_freq": sweep.checkpoint_freq or ROUNDS_BETWEEN_CHECKPOINTS,
            }
            trials = [
                _job(args | {"trial_seed": t}, data, out / place) for t in range(sweep.n_trials)
            ]
            digest = _simulation(trials[0]).header["args"]["data_digest"]
            jobs += [job.model_copy(update={"data_digest": digest}) for job in trials]
    _refuse_unlike(jobs)
    return jobs


def run_job(folder: str, wait: bool) -> Outcome:
    return attempt(folder, wait, _train)


def _train(job: Job, run: RunFolder) -> None:
    _simulation(job).train(run, ProgressWriter(run.path, job.args["rounds"]))


def _left_out(sweep: SweepFile, dataset: str, names: Sequence[str]) -> Iterator[list[int]]:
    everything = range(len(names))
    wanted = {find_name(f"test domain of {dataset}", n, names) for n in sweep.test_domains or names}
    by_protocol: dict[str, list[list[int]]] = {
        "leave-one-out": [[i] for i in sorted(wanted)],
        "one-source": [[i for i in everything if i != s] for s in everything if wanted - {s}],
        "seen-domains": [[]],
    }
    found = (tuple(tests) for protocol in sweep.protocols for tests in by_protocol[protocol])
    return map(list, dict.fromkeys(found))  # with two domains, the first two protocols are one


def _job(args: dict[str, Any], data: Path, point: Path) -> Job:
    identity = json.dumps([args[key] for key in _IDENTITY]).encode()
    folder = point / hashlib.md5(identity, usedforsecurity=False).hexdigest()
    args = args | {"output_dir": str(folder)}
    return Job(args=args, directory=os.getcwd(), dataset_folder=str(data))


def _simulation(job: Job) -> Simulation:
    args = job.args
    return prepare(
        Path(str(job.dataset_folder)),
        Path(args["output_dir"]),
        parse_as(FederatedSettings, json.loads(args["hparams"])),
        seed=args["trial_seed"],
        **{
            k: args[k]
            for k in ("test_domains", "algorithm", "rounds", "checkpoint_freq", "dataset")
        },
    )


def _refuse_unlike(jobs: Sequence[Job]) -> None:
    planned = {(j.folder.parent, j.args["dataset"], j.args["algorithm"]): j for j in jobs}
    for point in {job.folder.parent for job in jobs}:
        for folder in filter(is_job, point.glob("*")):
            if any(folder.glob("[!.]*")) and not is_federated(folder):
                raise InputError(f"{point} holds another kind of run: choose a new --out")
            if not (folder / JOB_FILE).exists():
                continue
            earlier = Job.read(folder)
            job = planned.get((point, earlier.args["dataset"], earlier.args["algorithm"]), earlier)
            before, now = _conditions(earlier), _conditions(job)
            if keys := [key for key in now if before[key] != now[key]]:
                raise InputError(
                    f"{point} holds jobs with other settings ({keys[0]} is {before[keys[0]]!r} "
                    f"there and {now[keys[0]]!r} here): choose a new --out"
                )


def _conditions(job: Job) -> dict[str, Any]:
    settings = parse_as(FederatedSettings, json.loads(job.args["hparams"]))
    own = {key: job.args[key] for key in ("rounds", "checkpoint_freq")}
    return (
        settings.for_algorithm(job.args["algorithm"]).model_dump() | own | {"data": job.data_digest}
    )
