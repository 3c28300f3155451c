"""A sweep file -> its jobs, built by DomainBed's own code, and checked before any of them runs."""

import json
import re
from collections.abc import Iterator
from itertools import product
from pathlib import Path
from typing import Any

from domainbed import algorithms, datasets
from domainbed.scripts import sweep as stock_sweep

from ..config import ALGORITHM_KEY, unknown
from ..data.benchmarks import BENCHMARKS
from ..data.names import find_name
from ..errors import InputError
from ..methods.base import Method
from ..methods.registry import all_methods, configure, find_method, setting_owners
from ..sweep.jobs import Job
from ..sweep.spec import SweepFile
from .baselines import check_can_fine_tune
from .named_datasets import folder_of, register_dataset
from .names import is_ours
from .settings import FINE_TUNING_KEYS, registry_defaults, resolve, uses_our_backbone

_LEARNING_RATE = re.compile(r"lr(_\w)?|\w+_lr")


def plan_jobs(sweep: SweepFile, data_dir: Path | None, out: Path) -> list[Job]:
    for name, folder in sweep.folders.items():
        register_dataset(name, folder)
    _check_names(sweep, data_dir)
    return [
        job
        for name, point in sweep.points()
        for dataset in sweep.datasets
        for algorithm in sweep.algorithms
        for job in _jobs(point, dataset, algorithm, str(data_dir or "."), out / name)
    ]


def domain_names(dataset: str) -> list[str]:
    known = BENCHMARKS.get(dataset)
    return list(known.sizes if known else datasets.get_dataset_class(dataset).ENVIRONMENTS)


def _check_names(sweep: SweepFile, data_dir: Path | None) -> None:
    for name in all_methods().keys() & {*sweep.algorithms}:
        find_method(name)
    for kind, names, module, listed in (
        ("algorithm", sweep.algorithms, algorithms, algorithms.ALGORITHMS),
        ("dataset", sweep.datasets, datasets, datasets.DATASETS),
    ):
        if strays := [name for name in names if not isinstance(vars(module).get(name), type)]:
            raise InputError(unknown(kind, strays[0], listed))
    if data_dir is None and (stock := [name for name in sweep.datasets if not folder_of(name)]):
        raise InputError(f"give --data-dir, the folder that holds {stock[0]}")
    known = {key for name in sweep.algorithms for key in registry_defaults(name)}
    known = (known | setting_owners().keys()) - {ALGORITHM_KEY}
    for (_, point), algorithm in product(sweep.points(), sweep.algorithms):
        given = point.settings(algorithm)
        if strays := [key for key in given if key not in known]:
            raise InputError(unknown("setting", strays[0], [*known, *SweepFile.model_fields]))
        own = {key: value for key, value in given.items() if key in setting_owners()}
        configure(find_method(algorithm) if is_ours(algorithm) else Method, own)


def _jobs(sweep: SweepFile, dataset: str, algorithm: str, data: str, out: Path) -> Iterator[Job]:
    pairs = "leave-one-out" in sweep.selection  # the one rule that holds out a second domain
    names = domain_names(dataset)
    if pairs and len(names) < 3:
        raise InputError(f"leave-one-out selection takes three domains, and {dataset} has fewer")
    tested = {_domain_number(name, dataset) for name in sweep.test_domains or []}
    for args in stock_sweep.make_args_list(
        n_trials=sweep.n_trials,
        dataset_names=[dataset],
        algorithms=[algorithm],
        n_hparams_from=0,
        n_hparams=sweep.n_hparams,
        steps=sweep.steps,
        data_dir=data,
        task="domain_generalization",
        holdout_fraction=sweep.holdout_fraction,
        single_test_envs=not pairs,
        hparams=json.dumps(_hparams(sweep, dataset, algorithm), sort_keys=True),
    ):
        if tested and tested.isdisjoint(args["test_envs"]):
            continue
        if sweep.checkpoint_freq:
            args["checkpoint_freq"] = sweep.checkpoint_freq
        job = Job.from_command(stock_sweep.Job(args, str(out)).command_str, folder_of)
        job.args["skip_model_save"] = sweep.skip_model_save
        yield job


def _domain_number(name: str, dataset: str) -> int:
    letters = datasets.get_dataset_class(dataset).ENVIRONMENTS
    if name in letters:
        return letters.index(name)
    return find_name(f"test domain of {dataset}", name, domain_names(dataset))


def _hparams(sweep: SweepFile, dataset: str, algorithm: str) -> dict[str, Any]:
    """The settings that the algorithm heeds. What DomainBed would draw is fixed, but for rates."""
    defaults = registry_defaults(algorithm, dataset)
    given = {
        k: v for k, v in sweep.settings(algorithm).items() if k in defaults or k in FINE_TUNING_KEYS
    }
    if is_ours(algorithm):
        return given
    fixed = {key: value for key, value in defaults.items() if not _LEARNING_RATE.fullmatch(key)}
    if uses_our_backbone(given):
        # The jobs may run on other machines, and each asks again.
        check_can_fine_tune(algorithms.get_algorithm_class(algorithm), has_cuda=True)
        fixed["batch_size"] = resolve(dict(given))[1].batch_size  # the paper's, as for ours
    elif unheeded := sorted(given.keys() & {"image_size", "precision"}):
        raise InputError(f"{algorithm} takes {unheeded[0]} only with a backbone: set one")
    return fixed | given
