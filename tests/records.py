"""Sweep folders with made-up accuracies, laid out as stock DomainBed leaves them."""

import json

import numpy as np

SMALLEST_DOMAIN = {"PACS": 1670, "VLCS": 1415, "OfficeHome": 2427, "TerraIncognita": 3970}
SMALLEST_DOMAIN |= {"DomainNet": 48129}


def write_run(sweep, algorithm, tests, accuracy, *, given=None, smallest=None, names=None, **args):
    """`accuracy(step, domain, split)` fills the records of steps 0, 5 and 9."""
    defaults = {"dataset": "PACS", "trial_seed": 0, "hparams_seed": 0, "holdout_fraction": 0.2}
    args = defaults | {"algorithm": algorithm, "test_envs": tests, "steps": 10} | args
    args["hparams"] = json.dumps(given) if given else None
    hparams = {"lr": 10.0 ** -(3 + args["hparams_seed"]), "batch_size": 16} | (given or {})
    hparams |= {"domain_names": names} if names else {}
    size = smallest or SMALLEST_DOMAIN.get(args["dataset"], 100)
    steps_per_epoch = (size - int(size * args["holdout_fraction"])) / hparams["batch_size"]
    folder = sweep / f"{len(list(sweep.glob('*'))):032x}"
    folder.mkdir(parents=True)
    with (folder / "results.jsonl").open("w") as file:
        for step in (0, 5, 9):
            record = {"step": step, "epoch": step / steps_per_epoch, "loss": 1.0}
            for domain in range(6 if args["dataset"] == "DomainNet" else 4):
                for split in ("in", "out"):
                    record[f"env{domain}_{split}_acc"] = accuracy(step, domain, split)
            print(json.dumps(record | {"args": args, "hparams": hparams}), file=file)
    (folder / "done").write_text("done")
    return folder


def write_row(sweep, algorithm, accuracy, **more):
    count = 6 if more.get("dataset") == "DomainNet" else 4
    return [write_run(sweep, algorithm, [i], lambda *_: accuracy, **more) for i in range(count)]


def write_random_sweep(sweep, seed, levels):
    """All that a stock sweep runs. Few `levels` of accuracy make ties common."""
    random = np.random.default_rng(seed)
    for dataset in ("PACS", "VLCS"):
        for trial, draw in np.ndindex(2, 3):
            for tests in [sorted({i, j}) for i in range(4) for j in range(i, 4)]:
                write_run(
                    *(sweep, "ERM", tests, lambda *_: int(random.integers(levels)) / levels),
                    **{"dataset": dataset, "trial_seed": trial, "hparams_seed": draw},
                )
