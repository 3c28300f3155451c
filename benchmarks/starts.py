"""Compares the six variants with the head alone, over 100 steps of CLIP ViT-B/32.

python benchmarks/starts.py DATA OUT [SEED]

DATA holds Blood, RSSCN7 and Hands. One domain of each is left out, and is never read. Every run
gets the same batches, and writes a JSON file into OUT. Started again, it goes on from those files.
Several processes can share the work.
"""

import json
import sys
from contextlib import suppress
from functools import lru_cache, partial
from pathlib import Path
from statistics import mean
from typing import Any

import torch
from filelock import FileLock, Timeout
from support import hardware

from domainbed_csvpt.backbones import load_backbone
from domainbed_csvpt.data.feeds import Batch, ImageFeed
from domainbed_csvpt.data.folders import read_domains
from domainbed_csvpt.display import text_table
from domainbed_csvpt.hardware import default_device
from domainbed_csvpt.methods.registry import find_method
from domainbed_csvpt.methods.settings import configure
from domainbed_csvpt.model.patching import VARIANTS
from domainbed_csvpt.training.evaluate import predictions
from domainbed_csvpt.training.plan import Plan, Schedule

LEFT_OUT = {"Blood": "JTSC", "RSSCN7": "scale4", "Hands": "Rooms"}
STEPS, LAST_STEPS, BATCH_SIZE = 100, 20, 8
# Each is one piece of work: an algorithm, and the changes to its defaults in each of its runs.
WORK: list[tuple[str, list[dict[str, Any]]]] = [
    ("LinearProbe", [{"lr": lr} for lr in (1e-3, 3e-3, 1e-2, 3e-2, 1e-1)]),
]
WORK += [(name, [{}]) for name in VARIANTS]
WORK += [(name, [{"head_lr_scale": 1.0}]) for name in ("CSVPT", "VPT")]
backbone = lru_cache(partial(load_backbone, "clip-b32"))


@lru_cache(1)
def batches_of(folder: Path, seed: int) -> tuple[Any, list[Batch], list[Batch]]:
    """Return the classes, the augmented training batches, and the plain validation batches."""
    domains, classes = read_domains(folder)
    sources = [domain for domain in domains if domain.name != LEFT_OUT[folder.name]]
    feed = ImageFeed(sources, backbone().image_size, default_device())
    plan = Plan(STEPS, STEPS, seed, seed, [], 0.2, BATCH_SIZE, False, True, False, False)
    schedule = Schedule(plan, feed)
    validation = [batch for domain in schedule.validation() for batch in domain]
    return classes, list(feed.batches(schedule.labeled(0))), validation


def run(folder: Path, seed: int, algorithm: str, changes: list[dict[str, Any]]) -> list[Any]:
    (classes, training, validation), kind = batches_of(folder, seed), find_method(algorithm)
    records = []
    for given in changes:
        torch.manual_seed(seed)
        settings = configure(kind, {"backbone": "clip-b32", "batch_size": BATCH_SIZE} | given)
        method = kind.for_new_run(backbone(), classes, settings).to(default_device())
        if kind.takes_features():
            with torch.no_grad():
                training = [(method.features(x), y) for x, y in training]
                validation = [(method.features(x), y) for x, y in validation]
        losses = [round(float(method.update([batch])["loss"]), 4) for batch in training]
        found = predictions(method.eval().predict, validation)
        records.append(
            {"row": " ".join([algorithm, *(f"{key}={value:g}" for key, value in given.items())])}
            | {"dataset": folder.name, "seed": seed, "hardware": hardware(), "losses": losses}
            | {"accuracy": found.accuracy(), "balanced_accuracy": found.balanced_accuracy()}
            | {"validation_images": len(found.labels), "hparams": settings.recorded()}
        )
    return records


def main(data: Path, out: Path, seed: str = "1") -> None:
    out.mkdir(parents=True, exist_ok=True)
    rows: dict[str, dict[str, Any]] = {}
    for dataset in LEFT_OUT:
        for number, work in enumerate(WORK):
            path = out / f"{dataset}-{seed}-{number}.json"
            with suppress(Timeout), FileLock(path.with_suffix(".lock"), timeout=0):
                if not path.exists():
                    path.write_text(json.dumps(run(data / dataset, int(seed), *work)))
                for record in json.loads(path.read_text()):
                    rows.setdefault(record["row"], {})[dataset] = record
    table = [
        [
            name,
            *(f"{mean(r['losses'][-LAST_STEPS:]):.2f}, {r['balanced_accuracy']:.1%}" for r in row),
            f"{mean(r['balanced_accuracy'] for r in row):.1%}",
        ]
        for name, found in rows.items()
        if len(row := found.values()) == len(LEFT_OUT)
    ]
    print(f"The loss over the last {LAST_STEPS} steps, and the balanced source validation:")
    print(text_table(["", *LEFT_OUT, "mean"], table))


if __name__ == "__main__":
    main(Path(sys.argv[1]), Path(sys.argv[2]), *sys.argv[3:])
