"""Training from a folder of images, without DomainBed."""

import os
from collections.abc import Mapping, Sequence
from pathlib import Path
from typing import Any

import torch
from torch import nn
from tqdm import tqdm

from ..backbones import load_backbone
from ..config import CHECKPOINT_FREQ, STEPS
from ..data.feeds import ImageFeed
from ..display import duration, notify
from ..errors import naming_memory
from ..hardware import default_device
from ..methods.registry import find_method
from ..methods.settings import configure
from ..runs.folder import RunFolder
from ..runs.loading import load
from ..runs.records import as_begun, is_finished, validation_accuracy
from .confusion import write_confusion
from .loop import Loop
from .plan import Plan
from .prepare import header_of, prepare
from .timing import seconds_to_fit


def fit(
    data: str | os.PathLike[str],
    out: str | os.PathLike[str],
    *,
    test_domain: str | Sequence[str] | None = None,
    algorithm: str = "CSVPT",
    steps: int = STEPS,
    checkpoint_freq: int = CHECKPOINT_FREQ,
    seed: int = 0,
    **settings: Any,
) -> nn.Module:
    """Train on `data`, write the run folder `out`, and `load` it.

    `data` is a folder, `<domain>/<class>/<images>`, or a CSV file of path, label and domain.
    `test_domain`, a name or a list, is scored but never trained on. Further keywords are settings,
    such as `lr`. Called again with the same arguments, it goes on from its last checkpoint.
    """
    length = {"steps": steps, "checkpoint_freq": checkpoint_freq}
    fit_folder(Path(data), Path(out), settings, test_domain, algorithm, False, seed=seed, **length)
    return load(out)


@naming_memory()
def fit_folder(
    source: Path,
    out: Path,
    given: Mapping[str, Any],
    test_domain: str | Sequence[str] | None,
    algorithm: str,
    says_time: bool,
    **counts: int,
) -> RunFolder:
    """`counts` are steps, checkpoint_freq and seed."""
    kind = find_method(algorithm)
    settings = configure(kind, as_begun(algorithm, given, RunFolder(out)))
    tests = [test_domain] if isinstance(test_domain, str) else test_domain or ()
    data = prepare(source, out, tests, None, **counts)
    backbone = load_backbone(settings.backbone, settings.image_size)
    settings = backbone.resolve(settings).with_steps(counts["steps"])
    kind.check(backbone, data.classes, settings)
    data = data.checked(settings, settings.batch_size)
    args = data.args(out) | counts | {"algorithm": algorithm}
    header = header_of(settings, backbone, data.classes, data.names, **args)
    plan = Plan.of(header["args"], header["hparams"], as_domainbed=False)

    run = RunFolder(out)
    with run.claimed(), torch.random.fork_rng(devices=[]):
        if is_finished(run, header):
            return run
        for note in data.notes:
            notify(note)
        if says_time and default_device().type == "cpu" and not run.has_checkpoint:
            _say_how_long(seconds_to_fit(kind, backbone, settings, data, plan))
        feed = ImageFeed(
            data.domains, backbone.image_size, default_device(), settings.augmentations
        )
        torch.default_generator.manual_seed(plan.seed)
        loop = Loop(kind.for_new_run(backbone, data.classes, settings), feed, plan, run, header)
        with tqdm(desc=algorithm, total=plan.steps, initial=loop.next_step, unit="step") as bar:
            loop.train(
                on_step=lambda _: bar.update(),
                on_checkpoint=lambda record: bar.set_postfix(
                    loss=f"{record['loss']:.3f}", validation=f"{validation_accuracy(record):.1%}"
                ),
            )
        write_confusion(loop, data.classes)
        run.mark_done()
    return run


def _say_how_long(seconds: float | None) -> None:
    if seconds is not None:
        notify(
            f"this will take about {duration(seconds)} on this CPU. "
            "csvpt auto trains the best model that it can in the minutes you give it"
        )
