"""Training from a folder of images, without DomainBed."""

import os
import sys
from collections.abc import Mapping, Sequence
from pathlib import Path
from typing import Any

import torch
from torch import nn
from tqdm import tqdm

from ..backbones import load_backbone
from ..config import (
    CHECKPOINT_FREQ,
    CLASSES_KEY,
    DOMAINS_KEY,
    HOLDOUT_FRACTION,
    STEPS,
    Settings,
    parse_settings,
)
from ..data.domains import Domain, digest, sizes_of
from ..data.faults import files_in_two_domains
from ..data.feeds import ImageFeed
from ..data.names import find_name
from ..data.reading import check_outside, list_data, readable
from ..data.splits import check_splits, check_test_domains
from ..display import visible
from ..errors import InputError
from ..hardware import default_device
from ..methods import begin_method, find_method
from ..words import check_words
from .confusion import write_confusion
from .loading import load
from .loop import Loop, check_same_run, validation_accuracy
from .plan import Plan
from .run_folder import RunFolder


def fit(
    data: str | os.PathLike[str],
    out: str | os.PathLike[str],
    *,
    test_domain: str | None = None,
    algorithm: str = "CSVPT",
    steps: int = STEPS,
    checkpoint_freq: int = CHECKPOINT_FREQ,
    seed: int = 0,
    **settings: Any,
) -> nn.Module:
    """Train on `data`, write the run folder `out`, and `load` it.

    `data` is a folder, `<domain>/<class>/<images>`, or a CSV file of path, label and domain.
    `test_domain` is scored but never trained on. Further keywords are settings, such as
    `backbone` and `lr`. Called again with the same arguments, it goes on from its last checkpoint.
    """
    fit_folder(
        Path(data),
        Path(out),
        parse_settings(settings),
        test_domain=test_domain,
        algorithm=algorithm,
        steps=steps,
        checkpoint_freq=checkpoint_freq,
        seed=seed,
    )
    return load(out)


def fit_folder(
    data: Path,
    out: Path,
    settings: Settings,
    *,
    test_domain: str | None,
    algorithm: str,
    steps: int,
    checkpoint_freq: int,
    seed: int,
) -> RunFolder:
    find_method(algorithm)
    settings = settings.for_algorithm(algorithm)
    check_counts({"steps": (steps, 1), "checkpoint_freq": (checkpoint_freq, 1), "seed": (seed, 0)})
    domains, classes = list_data(data)
    names = [domain.name for domain in domains]
    test_envs = [] if test_domain is None else [find_name("test domain", test_domain, names)]
    check_test_domains(test_envs, len(domains))
    check_outside(out, data)

    backbone = load_backbone(settings.backbone, settings.image_size)
    settings = backbone.resolve(settings).lasting(steps)
    assert settings.batch_size is not None
    check_words(backbone, classes, settings)
    if algorithm not in ("LinearProbe", "LogisticProbe", "ZeroShot"):
        backbone.vit  # noqa: B018
    domains, notes = readable(domains, classes, settings.skip_unreadable)
    check_splits(sizes_of(domains), HOLDOUT_FRACTION, test_envs, settings.batch_size)
    shared: dict[str, Any] = {
        "steps": steps,
        "checkpoint_freq": checkpoint_freq,
        "seed": seed,
        "trial_seed": seed,
        "test_envs": test_envs,
        "holdout_fraction": HOLDOUT_FRACTION,
    }
    plan = Plan(
        **shared,
        batch_size=settings.batch_size,
        class_balanced=settings.class_balanced,
        data_augmentation=settings.data_augmentation,
        augment_validation=False,
        score_training_images=True,
    )
    args = shared | {
        "algorithm": algorithm,
        "dataset": data.resolve().name,
        "data_dir": str(data.resolve().parent),
        "data_digest": digest(domains),
        "hparams_seed": 0,
        "output_dir": str(out),
        "task": "domain_generalization",
    }
    hparams = settings.model_dump()
    hparams |= {CLASSES_KEY: classes, DOMAINS_KEY: names} | backbone.identity
    header = {"args": args, "hparams": hparams}

    run = RunFolder(out)
    with run.claimed(), torch.random.fork_rng(devices=[]):
        if run.is_done:
            check_same_run(run.read_records()[0], header, run)
            return run
        run.refuse_foreign()
        for note in (*notes, *leaks(domains)):
            print(visible(f"csvpt: {note}"), file=sys.stderr)
        feed = ImageFeed(domains, backbone.image_size, default_device())
        torch.default_generator.manual_seed(seed)
        loop = Loop(begin_method(algorithm, backbone, classes, settings), feed, plan, run, header)
        with tqdm(desc=algorithm, total=steps, initial=loop.next_step, unit="step") as bar:
            loop.train(
                on_step=lambda _: bar.update(),
                on_checkpoint=lambda record: bar.set_postfix(
                    loss=f"{record['loss']:.3f}", validation=f"{validation_accuracy(record):.1%}"
                ),
            )
        write_confusion(loop, classes)
        run.mark_done()
    return run


def leaks(domains: Sequence[Domain]) -> list[str]:
    if not (groups := files_in_two_domains(domains)):
        return []
    return [
        f"{len(groups)} of the images are in more than one domain, which flatters the scores, "
        f"such as {' and '.join(groups[0])}; csvpt doctor lists them all"
    ]


def check_counts(counts: Mapping[str, tuple[int, int]]) -> None:
    for name, (value, least) in counts.items():
        if type(value) is not int or not least <= value < 2**32:
            raise InputError(f"{name} is {value!r}, but should be a whole number from {least} up")
