"""Runs one job: it does what stock `train` does with the same arguments, on our loop."""

import gc
import json
import random
from contextlib import redirect_stdout
from pathlib import Path
from typing import Any

import numpy as np
import torch
from domainbed import algorithms, datasets, hparams_registry

from ..config import (
    ALGORITHM_KEY,
    AUGMENTATIONS,
    DOMAINS_KEY,
    SEARCH_KEY,
    Settings,
    parse_as,
    unknown,
)
from ..data.benchmarks import BENCHMARKS
from ..data.splits import seed_hash
from ..errors import InputError
from ..hardware import describe_device
from ..methods.plugins import HOW_TO_ADD
from ..methods.registry import find_method, registered
from ..runs.folder import PLAN_KEY, STOCK_MODEL, Record, RunFolder
from ..sweep.agreement import join_sweep
from ..sweep.jobs import Job
from ..sweep.progress import ProgressWriter
from ..sweep.spec import DOMAINBEDS_SPACE
from ..training.loop import Loop
from ..training.plan import Plan
from .baselines import device_for
from .feeds import dataset_digest, describe_dataset, feed_for
from .hparams import draw_values
from .named_datasets import folder_of, register_dataset
from .names import refuse_federated
from .settings import loop_settings, plain_values


def train_job(job: Job, run: RunFolder, until: int | None) -> bool:
    # Free the previous job's compiled code and device memory.
    torch.compiler.reset()
    gc.collect()
    with (
        (run.path / "out.txt").open("a", encoding="utf-8", buffering=1) as log,
        redirect_stdout(log),
    ):
        return _train(job, run, until)


def _train(job: Job, run: RunFolder, until: int | None) -> bool:
    args = job.args
    algorithm_class = _algorithm_class(args["algorithm"])
    hparams = job_hparams(job)
    ours = ALGORITHM_KEY in hparams
    random.seed(args["seed"])
    np.random.seed(args["seed"])
    torch.manual_seed(args["seed"])
    torch.backends.cudnn.deterministic, torch.backends.cudnn.benchmark = True, False

    dataset = open_dataset(job, hparams)
    plan = job_plan(args, hparams, dataset)
    job.check_planned_on(dataset_digest(dataset))
    length = {PLAN_KEY: {"steps": plan.steps, "checkpoint_freq": plan.checkpoint_freq}}
    facts = describe_dataset(dataset, args["test_envs"]) | length
    join_sweep(run.path, header := {"args": args | facts, "hparams": hparams})
    if ours:
        settings = parse_as(Settings, {"total_steps": hparams["total_steps"]})
        hparams["total_steps"] = settings.with_steps(plan.steps).total_steps
    n_sources = len(dataset) - len(args["test_envs"])
    algorithm = algorithm_class(dataset.input_shape, dataset.num_classes, n_sources, hparams)
    kinds = loop_settings(args["algorithm"], hparams).get("augmentations", AUGMENTATIONS)
    device = device_for(algorithm_class)
    feed = feed_for(dataset, args["test_envs"], plan.data_augmentation, device, kinds)
    print(json.dumps(header, sort_keys=True))
    print(f"running on {describe_device(device)}")
    # Our wrapper waits for the device at every step, as stock `train` needs; its method doesn't.
    loop = Loop(algorithm.method if ours else algorithm, feed, plan, run, header)

    def save_as_stock(name: str) -> None:
        if not args["skip_model_save"]:
            model = {
                "args": args,
                "model_input_shape": dataset.input_shape,
                "model_num_classes": dataset.num_classes,
                "model_num_domains": n_sources,
                "model_hparams": hparams,
                "model_dict": algorithm.state_dict(),
            }
            run.write_torch_file(name, model)

    def on_checkpoint(record: Record) -> None:
        print(json.dumps({key: value for key, value in record.items() if key not in header}))
        if args["save_model_every_checkpoint"]:
            save_as_stock(f"model_step{record['step']}.pkl")

    if ended := loop.train(ProgressWriter(run.path, plan.steps), on_checkpoint, until):
        save_as_stock(STOCK_MODEL)
    return ended


def job_header(job: Job) -> Record:
    """Return the `args` and `hparams` that the job would record, without building its model."""
    _algorithm_class(job.args["algorithm"])
    dataset = open_dataset(job, hparams := job_hparams(job))
    return {"args": describe_dataset(dataset, ()), "hparams": hparams}


def _algorithm_class(name: str) -> Any:
    refuse_federated(name)
    if name not in {*registered(), *vars(algorithms)}:
        raise InputError(f"it needs the algorithm {name}: {HOW_TO_ADD}")
    return vars(algorithms)[name]


def open_dataset(job: Job, hparams: dict[str, Any]) -> Any:
    name = job.args["dataset"]
    # If the folder has moved, CSVPT_DATASETS may name its new place.
    if job.dataset_folder and (Path(job.dataset_folder).is_dir() or not folder_of(name)):
        register_dataset(name, job.dataset_folder)
    if name not in vars(datasets):
        raise InputError(unknown("dataset", name, datasets.DATASETS))
    dataset = vars(datasets)[name](job.args["data_dir"], job.args["test_envs"], hparams)
    if name in BENCHMARKS and DOMAINS_KEY not in hparams:  # DomainBed has listed it itself
        BENCHMARKS[name].check_domains([Path(env.root).name for env in dataset])
    return dataset


def job_hparams(job: Job) -> dict[str, Any]:
    args = job.args
    names = args["algorithm"], args["dataset"]
    defaults = plain_values(hparams_registry.default_hparams(*names))
    drawn = defaults.get(SEARCH_KEY, {}) if args["hparams_seed"] else {}
    kept = {key: value for key, value in job.kept.items() if key not in drawn}
    given = job.model_copy(update={"kept": kept}).given
    spaces = given.get(SEARCH_KEY, {})
    if spaces:
        given[SEARCH_KEY] = defaults.get(SEARCH_KEY, {}) | spaces
    if args["hparams_seed"] == 0:
        return defaults | given
    seed = seed_hash(args["hparams_seed"], args["trial_seed"])
    draws = plain_values(hparams_registry.random_hparams(*names, seed))
    stock = {key: draws[key] for key, space in spaces.items() if space == DOMAINBEDS_SPACE}
    own = {key: space for key, space in spaces.items() if key not in stock}
    return draws | given | stock | draw_values(*names, own, seed)


def job_plan(args: dict[str, Any], hparams: dict[str, Any], dataset: Any) -> Plan:
    own_steps = ALGORITHM_KEY in hparams and find_method(args["algorithm"]).default_steps
    length = {
        "steps": args["steps"] or own_steps or dataset.N_STEPS,
        "checkpoint_freq": args["checkpoint_freq"] or dataset.CHECKPOINT_FREQ,
    }
    return Plan.of(args | length, loop_settings(args["algorithm"], hparams), as_domainbed=True)
