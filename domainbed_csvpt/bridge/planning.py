"""Checks a sweep file, and builds its jobs with DomainBed's own code."""

import json
import re
from collections.abc import Iterator
from functools import cache, partial
from itertools import product
from pathlib import Path
from typing import Any

from domainbed import algorithms, datasets, hparams_registry
from domainbed.scripts import sweep as stock_sweep

from ..config import SEARCH_KEY, unknown
from ..data.benchmarks import BENCHMARKS
from ..data.names import find_name
from ..data.splits import seed_hash
from ..errors import InputError
from ..methods.base import Method
from ..methods.registry import all_methods, find_method
from ..methods.settings import configure, setting_owners, without_effect
from ..runs.identity import NOT_SETTINGS
from ..sweep.jobs import Job
from ..sweep.spec import DOMAINBEDS_SPACE, EVERY_KEY, SweepFile
from .baselines import check_can_fine_tune
from .named_datasets import folder_of, register_dataset
from .names import is_ours
from .settings import (
    FINE_TUNING_KEYS,
    check_foreign_backbone,
    loop_settings,
    registry_defaults,
    resolve,
    unused_hparams,
    uses_our_backbone,
)

_LEARNING_RATE = re.compile(r"lr(_\w)?|\w+_lr")


def plan_jobs(sweep: SweepFile, data_dir: Path | None, out: Path) -> list[Job]:
    for name, folder in sweep.folders.items():
        register_dataset(name, folder)
    _check_names(sweep, data_dir)
    sweep.check_size(sum(len(_test_sets(sweep, dataset)[0]) for dataset in sweep.datasets))
    _check_settings(sweep)
    return [
        job
        for algorithm in sweep.algorithms
        for name, point in _points(sweep, algorithm)
        for dataset in sweep.datasets
        for job in _jobs(point, dataset, algorithm, str(data_dir or "."), out / name)
    ]


def _points(sweep: SweepFile, algorithm: str) -> Iterator[tuple[str, SweepFile]]:
    trains = not (is_ours(algorithm) and find_method(algorithm).default_steps)
    return sweep.distinct_points(algorithm, partial(unused_hparams, algorithm), steps=trains)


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
        if invalid := [name for name in names if not isinstance(vars(module).get(name), type)]:
            raise InputError(unknown(kind, invalid[0], listed))
    if data_dir is None and (stock := [name for name in sweep.datasets if not folder_of(name)]):
        raise InputError(f"give --data-dir, the folder that holds {stock[0]}")


def _check_settings(sweep: SweepFile) -> None:
    known = {key for name in sweep.algorithms for key in registry_defaults(name)}
    known = (known | setting_owners().keys()) - NOT_SETTINGS
    for (_, point), algorithm in product(sweep.points(), sweep.algorithms):
        given, spaces = point.settings(algorithm), point.spaces(algorithm)
        if invalid := [key for key in (*given, *spaces.keys() - {EVERY_KEY}) if key not in known]:
            raise InputError(unknown("setting", invalid[0], [*known, *SweepFile.model_fields]))
        for trial in point.extremes(algorithm):
            if is_ours(algorithm):
                method, values = find_method(algorithm), trial
            else:
                check_foreign_backbone(vars(algorithms)[algorithm], trial)
                method, values = Method, loop_settings(algorithm, trial)
            configure(method, {k: v for k, v in values.items() if k in setting_owners()})
    for name in sweep.algorithms:
        sweep.refuse_ignored(name, partial(_without_effect, name))
        own = sweep.search.get(name, {})
        drawable = {
            *_spaces(sweep, sweep.datasets[0], name),
            *([] if is_ours(name) else [EVERY_KEY]),
        }
        if invalid := sorted(own.keys() - drawable):
            raise InputError(f"[search.{name}] has {invalid[0]}, but {name} can't draw that")


def _without_effect(algorithm: str, values: dict[str, Any]) -> set[str]:
    if is_ours(algorithm):
        return without_effect(find_method(algorithm), values) | (
            values.keys() - setting_owners().keys()
        )
    return unused_hparams(algorithm, values)


def _test_sets(sweep: SweepFile, dataset: str) -> tuple[list[list[int]], set[int]]:
    """Return each job's test domains, and the test domains that were asked for."""
    pairs = "leave-one-out" in sweep.selection  # the one rule that holds out a second domain
    names = domain_names(dataset)
    if pairs and len(names) < 3:
        raise InputError(f"leave-one-out selection takes three domains, and {dataset} has fewer")
    tested = {_domain_number(name, dataset) for name in sweep.test_domains or []}
    tested = tested or set(range(len(names)))
    left_out = sweep.left_out(tested, len(names))
    if pairs:  # in DomainBed's order
        found = stock_sweep.all_test_env_combinations(len(names))
        held = [tests for tests in found if not tested.isdisjoint(tests)]
        left_out = held + [tests for tests in left_out if tests not in held]
    return left_out, tested


def _jobs(sweep: SweepFile, dataset: str, algorithm: str, data: str, out: Path) -> Iterator[Job]:
    left_out, tested = _test_sets(sweep, dataset)
    hparams, pinned = _hparams(sweep, dataset, algorithm)
    draws_matter = _draws_matter(algorithm, hparams)
    # These are the arguments that stock `sweep` gives a job. They also name its folder.
    shared: dict[str, Any] = {
        "dataset": dataset,
        "algorithm": algorithm,
        "data_dir": data,
        "task": "domain_generalization",
        "holdout_fraction": sweep.holdout_fraction,
        "hparams": json.dumps(hparams, sort_keys=True),
    }
    shared |= {key: n for key in ("steps", "checkpoint_freq") if (n := getattr(sweep, key))}
    for trial, tests, draw in product(range(sweep.n_trials), left_out, range(sweep.n_hparams)):
        args = shared | {"test_envs": tests, "hparams_seed": draw, "trial_seed": trial}
        args["seed"] = seed_hash(dataset, algorithm, tests, draw, trial)
        job = Job.from_command(stock_sweep.Job(args, str(out)).command_str, folder_of)
        job.args["skip_model_save"] = sweep.skip_model_save
        if sweep.halving:
            job.args["halving"] = True
        if pinned:
            job.args["pinned"] = pinned
        if "one-source" in sweep.protocols and not tested.issuperset(tests):
            job.args["asked_envs"] = sorted(tested.intersection(tests))
        if draw == 0 or draws_matter or job.folder.exists():  # an older release planned every draw
            yield job


def _draws_matter(algorithm: str, hparams: dict[str, Any]) -> bool:
    """Return False for a method that is fitted in one step and uses no setting that is drawn."""
    if not is_ours(algorithm) or (method := find_method(algorithm)).default_steps != 1:
        return True
    values = registry_defaults(algorithm) | hparams
    drawn = method.search.keys() - hparams.keys() - unused_hparams(algorithm, values)
    return bool(drawn or hparams.get(SEARCH_KEY))


def _domain_number(name: str, dataset: str) -> int:
    letters = datasets.get_dataset_class(dataset).ENVIRONMENTS
    if name in letters:
        return letters.index(name)
    return find_name(f"test domain of {dataset}", name, domain_names(dataset))


def _spaces(sweep: SweepFile, dataset: str, algorithm: str) -> dict[str, Any]:
    """Return the file's search spaces for the settings that the algorithm uses."""
    given, spaces = sweep.settings(algorithm), sweep.spaces(algorithm)
    stock = [] if is_ours(algorithm) else _drawn_by_domainbed(algorithm, dataset)
    if spaces.pop(EVERY_KEY, None):
        spaces = {key: DOMAINBEDS_SPACE for key in stock if key not in given} | spaces
    # A setting is used if any draw of the other settings makes it so.
    own = {key for key, space in spaces.items() if space != DOMAINBEDS_SPACE}
    trials = (registry_defaults(algorithm, dataset) | trial for trial in sweep.extremes(algorithm))
    unused = set.intersection(*(unused_hparams(algorithm, trial) for trial in trials))
    return {k: s for k, s in spaces.items() if k not in unused and (k in own or k in stock)}


@cache
def _drawn_by_domainbed(algorithm: str, dataset: str) -> list[str]:
    draws = [hparams_registry.random_hparams(algorithm, dataset, seed) for seed in range(20)]
    return sorted(key for key in draws[0] if any(draw[key] != draws[0][key] for draw in draws))


def _hparams(sweep: SweepFile, dataset: str, algorithm: str) -> tuple[dict[str, Any], list[str]]:
    """Return the algorithm's settings, and the names of fixed ones that DomainBed would draw.

    As in the paper, only learning rates are drawn unless the file asks for more.
    """
    defaults = registry_defaults(algorithm, dataset)
    given = {
        k: v for k, v in sweep.settings(algorithm).items() if k in defaults or k in FINE_TUNING_KEYS
    }
    if spaces := _spaces(sweep, dataset, algorithm):
        given[SEARCH_KEY] = spaces
    if is_ours(algorithm):
        return given, []
    free = {*NOT_SETTINGS, *defaults.get(SEARCH_KEY, ())}  # of a user's own algorithm
    fixed = {
        key: value
        for key, value in defaults.items()
        if not (_LEARNING_RATE.fullmatch(key) or key in free)
    }
    if uses_our_backbone(given):
        # The jobs may run on machines with CUDA, so each job checks for that itself.
        check_can_fine_tune(algorithms.get_algorithm_class(algorithm), has_cuda=True)
        fixed["batch_size"] = resolve(dict(given))[1].batch_size  # the paper's, as for ours
    elif unused := sorted(loop_settings(algorithm, given).keys() & {"image_size", "precision"}):
        raise InputError(f"{algorithm} takes {unused[0]} only with a backbone: set one")
    hparams = fixed | given
    unsearched = hparams.keys() - spaces.keys() - unused_hparams(algorithm, hparams)
    return hparams, [key for key in _drawn_by_domainbed(algorithm, dataset) if key in unsearched]
