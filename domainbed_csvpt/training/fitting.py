"""Trains from a folder of images, without DomainBed."""

import os
from collections.abc import Mapping, Sequence
from contextlib import suppress
from pathlib import Path
from typing import Any

from torch import nn

from ..backbones import load_backbone
from ..config import CHECKPOINT_FREQ, STEPS
from ..data.feeds import ImageFeed
from ..data.images import THUMBNAIL, Plane, large_plane
from ..display import duration, notify, progress_bar
from ..errors import InputError, naming_memory
from ..hardware import announce_device, default_device, seeded
from ..methods.base import Method
from ..methods.registry import find_method
from ..methods.settings import configure, refuse_ignored
from ..runs.folder import RunFolder
from ..runs.identity import SPLIT_KEY, as_begun, first_record, is_finished
from ..runs.loading import load
from ..runs.records import validation_accuracy
from ..runs.saving import SEEN, STATISTICS
from .confusion import write_confusion
from .loop import Loop
from .plan import Plan
from .prepare import header_of, prepare
from .run_statistics import add_statistics
from .timing import seconds_to_fit

_NOT_AUGMENTED = (
    "nothing is augmented, since that could change a label. Where it can't, "
    "augmentations=crop,flip,colour,grey can gain much at a new site"
)


def fit(
    data: str | os.PathLike[str],
    out: str | os.PathLike[str],
    *,
    test_domain: str | Sequence[str] | None = None,
    algorithm: str = "CSVPT",
    steps: int | None = None,
    checkpoint_freq: int = CHECKPOINT_FREQ,
    seed: int = 0,
    images: str | os.PathLike[str] | None = None,
    columns: Mapping[str, str] | None = None,
    **settings: Any,
) -> nn.Module:
    """Train on `data`, write the run folder `out`, and return its model on the device.

    `data` is a folder, `<domain>/<class>/<images>`, or a CSV file of path, label and domain.
    `images` is the folder that such a file's paths start from, if that is not its own.
    `columns` are its own names, such as {"label": "species", "split": "set", "test": "2"}.
    `test_domain`, a name or a list, is scored but never trained on. Further keywords are settings,
    such as `lr`. `steps` is 5,001, or 1 for a method that takes no gradient steps. Called again
    with the same arguments, it goes on from its last checkpoint.
    """
    counts: dict[str, Any] = {"steps": steps, "checkpoint_freq": checkpoint_freq, "seed": seed}
    what = Path(data), Path(out), settings, test_domain, algorithm
    fit_folder(*what, False, images, columns, **counts)
    return load(out).to(default_device())


@naming_memory()
def fit_folder(
    source: Path,
    out: Path,
    given: Mapping[str, Any],
    test_domain: str | Sequence[str] | None,
    algorithm: str,
    says_time: bool,
    images: str | os.PathLike[str] | None = None,
    columns: Mapping[str, str] | None = None,
    **counts: Any,
) -> RunFolder:
    """Train, and return the run folder. `counts` are steps, checkpoint_freq and seed."""
    kind, run, device = find_method(algorithm), RunFolder(out), default_device()
    if counts["steps"] is None:
        counts["steps"] = _default_steps(kind, run)
    configure(kind, given := dict(given))
    if not run.has_begun:
        refuse_ignored(kind, given)
    tests = [test_domain] if isinstance(test_domain, str) else test_domain or ()
    data = prepare(source, out, tests, columns or None, images=images, **counts)
    # A benchmark keeps DomainBed's protocol, and so does a run that began with it.
    first = first_record(run)
    is_own = SPLIT_KEY in first["args"] if first else not data.domains[0].as_domainbed
    settings = configure(kind, as_begun(algorithm, given, run, own_images=is_own))
    backbone = load_backbone(settings.backbone, settings.image_size)
    settings = backbone.resolve(settings).with_steps(counts["steps"])
    kind.check(backbone, data.classes, settings)
    size, seed = backbone.image_size, counts["seed"] if is_own else None
    planes = [THUMBNAIL, Plane(size), large_plane(size)][: 2 + settings.data_augmentation]
    data = data.checked(settings, settings.batch_size, planes=planes, seed=seed)
    settings = data.with_range(settings)
    args = data.args(out) | counts | {"algorithm": algorithm}
    header = header_of(settings, backbone, data.classes, data.names, **args)
    plan = Plan.of(header["args"], header["hparams"], as_domainbed=False)

    with run.claimed(), seeded(plan.seed, device):
        if is_finished(run, header):
            if not all((out / name).exists() for name in (STATISTICS, SEEN)):
                add_statistics(out, data, settings)
            return run
        for note in data.notes:
            notify(note)
        if is_new := not run.has_checkpoint:
            announce_device(device, settings.precision)
        is_usual = configure(kind, given).data_augmentation and "augmentations" not in given
        if is_new and is_usual and not settings.data_augmentation:
            notify(_NOT_AUGMENTED)
        if is_new and says_time and device.type == "cpu":
            _say_how_long(seconds_to_fit(kind, backbone, settings, data, plan))
        kinds, augments = settings.augmentations, settings.data_augmentation
        feed = ImageFeed(data.domains, size, device, kinds, augments=augments)
        n_sources = len(data.domains) - len(data.tests)
        method = kind.for_new_run(backbone, data.classes, settings, n_sources)
        loop = Loop(method, feed, plan, run, header, data.splits)
        if not is_new:  # only now is it known that the checkpoint can be used
            announce_device(device, settings.precision)
        shown: dict[str, Any] = {"desc": algorithm, "unit": "step", "delay": 0, "leave": True}
        with progress_bar(total=plan.steps, initial=loop.next_step, **shown) as bar:
            loop.train(
                on_step=lambda _: bar.update(),
                on_checkpoint=lambda record: bar.set_postfix(
                    loss=f"{record['loss']:.3f}",
                    validation=f"{validation_accuracy(record):.1%}".replace("nan%", "none"),
                    refresh=False,
                ),
            )
        write_confusion(loop, data.classes)
        add_statistics(out, data, settings)
        run.mark_done()
    return run


def _default_steps(kind: type[Method], run: RunFolder) -> int:
    with suppress(InputError, LookupError):  # earlier releases gave every method the full number
        if run.read_records()[0]["args"]["steps"] == STEPS:
            return STEPS
    return kind.default_steps or STEPS


def _say_how_long(seconds: float | None) -> None:
    if seconds is not None:
        notify(
            f"this will take about {duration(seconds)} on this CPU. "
            "csvpt auto trains the best model that it can in the minutes you give it"
        )
