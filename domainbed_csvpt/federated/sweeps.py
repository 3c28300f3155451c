"""Sweep files of the kind "federated". Each job is one simulation."""

import hashlib
import json
import os
from collections.abc import Iterator
from functools import partial
from itertools import product
from pathlib import Path
from typing import Any

from ..config import ROUNDS, ROUNDS_BETWEEN_CHECKPOINTS
from ..data.csv_files import domains_of_test_rows
from ..data.names import find_name
from ..data.reading import list_data
from ..display import text_table
from ..errors import InputError
from ..methods.registry import find_method
from ..methods.settings import configure, ignored, without_effect
from ..runs.folder import Record, RunFolder
from ..sweep.agreement import join_sweep
from ..sweep.jobs import Job
from ..sweep.progress import ProgressWriter
from ..sweep.runner import Sweep
from ..sweep.spec import SweepFile
from .simulation import Simulation

_IDENTITY = ("dataset", "algorithm", "test_envs", "trial_seed")


class FederatedSweep(Sweep):
    def plan(self) -> list[Job]:
        return [job for dataset in self.spec.datasets for job in self._jobs(dataset)]

    def describe(self) -> str:
        rows = [
            [
                *(job.args[key] for key in ("output_dir", "dataset", "algorithm")),
                "+".join(job.args["test_domains"]) or "none",
                str(job.args["trial_seed"]),
            ]
            for job in self.jobs
        ]
        table = text_table(["folder", "dataset", "algorithm", "left out", "trial"], rows, left=4)
        return f"{table}\n\n{len(rows)} jobs, {len(self.unfinished)} to run."

    @staticmethod
    def train(job: Job, run: RunFolder, until: int | None) -> bool:
        simulation = _simulation(job)
        job.check_planned_on(simulation.header["args"]["data_digest"])
        join_sweep(run.path, simulation.header)
        return simulation.train(run, ProgressWriter(run.path, job.args["rounds"]), until)

    @staticmethod
    def header(job: Job) -> Record:
        return _simulation(job).header

    def _points(self, algorithm: str) -> Iterator[tuple[str, SweepFile]]:
        method = find_method(algorithm, federated=True)
        for _, point in self.spec.points():
            configure(method, point.settings(algorithm), federated=True)
        self.spec.refuse_ignored(algorithm, partial(without_effect, method, federated=True))
        return self.spec.distinct_points(algorithm, partial(ignored, method, federated=True))

    def _jobs(self, dataset: str) -> Iterator[Job]:
        spec, data = self.spec, self.spec.folder_of(dataset, self.data_dir)
        domains = list_data(data)[0]
        if any(domain.split == "train" for domain in domains):
            raise InputError(f"{data} holds splits, not domains: a sweep needs domains")
        names = [domain.name for domain in domains]
        rows = domains_of_test_rows(names)  # every job scores these, so none is left out for them
        numbers = [i for i, domain in enumerate(domains) if not (i in rows and domain.split)]
        own = [names[i] for i in numbers]
        wanted = {find_name(f"test domain of {dataset}", n, own) for n in spec.test_domains or own}
        left_out = [[numbers[i] for i in tests] for tests in spec.left_out(wanted, len(own))]
        spec.check_size(len(spec.datasets) * len(left_out))
        points = [(name, *point) for name in spec.algorithms for point in self._points(name)]
        for (algorithm, place, point), tests in product(points, left_out):
            if not (tests or rows) and point.settings(algorithm).get("patience"):
                raise InputError(
                    "patience would stop on the held-out images that the protocol seen-domains "
                    "reports: leave it out"
                )
            args: dict[str, Any] = {
                "kind": spec.kind,
                "dataset": dataset,
                "algorithm": algorithm,
                "test_envs": tests,
                "test_domains": [names[i] for i in tests],
                "hparams_seed": 0,
                "hparams": json.dumps(point.settings(algorithm), sort_keys=True),
                "rounds": spec.rounds or ROUNDS,
                "checkpoint_freq": spec.checkpoint_freq or ROUNDS_BETWEEN_CHECKPOINTS,
            }
            trials = [
                _job(args | {"trial_seed": t}, data, self.out / place) for t in range(spec.n_trials)
            ]
            digest = _simulation(trials[0]).header["args"]["data_digest"]
            yield from (job.model_copy(update={"data_digest": digest}) for job in trials)


def _job(args: dict[str, Any], data: Path, point: Path) -> Job:
    identity = json.dumps([args[key] for key in _IDENTITY]).encode()
    folder = point / hashlib.md5(identity, usedforsecurity=False).hexdigest()
    args = args | {"output_dir": str(folder)}
    return Job(args=args, directory=os.getcwd(), dataset_folder=str(data))


def _simulation(job: Job) -> Simulation:
    args, keys = job.args, ("test_domains", "algorithm", "rounds", "checkpoint_freq", "dataset")
    places = Path(str(job.dataset_folder)), Path(args["output_dir"])
    return Simulation(*places, job.given, seed=args["trial_seed"], **{k: args[k] for k in keys})
