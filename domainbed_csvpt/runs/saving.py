"""Writes a model, and the statistics of its training features, into a run folder."""

import hashlib
import json
import os
import shutil
from collections.abc import Iterator
from contextlib import contextmanager, suppress
from dataclasses import dataclass, replace
from pathlib import Path
from tempfile import TemporaryDirectory
from typing import Any

import torch
from safetensors import SafetensorError, safe_open
from safetensors.torch import save
from torch import Tensor

from ..backbones import source_of
from ..data.reading import list_data
from ..data.splits import Indices
from ..data.store import Rows
from ..errors import InputError
from ..features.statistics import Statistics
from ..files import write_json, write_whole
from ..model.classifier import Classifier
from ..model.predicting import listed
from .folder import BACKBONE, DESCRIPTION, RunFolder
from .promises import ADAPT, held_out_score
from .sites import adapt_model, check_images, embed_images

STATISTICS = "statistics.safetensors"
SEEN = "seen.safetensors"
_SCRATCH = ".csvpt-new-"
_HOW_TO_GET = (
    "run its csvpt fit command again, which only adds that file, or train a model on labelled "
    "images with csvpt auto"
)


@dataclass(frozen=True)
class RunOrigin:
    """Connects a model with the algorithm that made it, so that it can be saved again."""

    algorithm: str
    held_backbone: Path | None = None  # in an exported folder

    def save(self, model: Classifier, folder: Path) -> None:
        with new_run(folder) as run:
            if self.held_backbone:
                shutil.copytree(self.held_backbone, run.path / BACKBONE)
            write_model(run, model, self.algorithm, holds_backbone=bool(self.held_backbone))

    def embed(self, model: Classifier, images: Any) -> Tensor:
        return embed_images(model, list(listed(images)))[0].x

    def check(self, model: Classifier, images: Any) -> dict[str, Any]:
        return check_images(model, images, model._settings)

    def adapt(
        self, model: Classifier, unlabelled: Any, labelled: Any, add_classes: bool
    ) -> Classifier:
        data = None if labelled is None else list_data(Path(labelled), {}, trains=False)
        return adapt_model(model, unlabelled, data, add_classes, model._settings)


def check_new_folder(folder: Path) -> None:
    if folder.exists() and not (folder.is_dir() and all(map(_is_litter, folder.iterdir()))):
        raise InputError(f"{folder} exists already: name a new or empty folder")
    nearest = next(place for place in (folder, *folder.absolute().parents) if place.exists())
    if not (nearest.is_dir() and os.access(nearest, os.W_OK)):
        raise InputError(f"nothing can be written in {nearest}: name another folder")


def _is_litter(path: Path) -> bool:
    return path.name in ("lost+found", ".DS_Store", ".gitkeep") or path.name.startswith(_SCRATCH)


@contextmanager
def new_run(folder: Path) -> Iterator[RunFolder]:
    """Yield a scratch folder inside `folder`, which may be a mount point, and move its files up."""
    check_new_folder(folder)
    is_new = not (folder := folder.resolve()).exists()
    folder.mkdir(parents=True, exist_ok=True)
    try:
        with TemporaryDirectory(prefix=_SCRATCH, dir=folder) as scratch:
            yield RunFolder(Path(scratch))
            for path in sorted(Path(scratch).iterdir(), key=lambda path: path.name == DESCRIPTION):
                path.rename(folder / path.name)
        RunFolder(folder).mark_done()
    except BaseException:
        if is_new:
            shutil.rmtree(folder, ignore_errors=True)
        raise


def write_model(
    run: RunFolder,
    model: Classifier,
    algorithm: str,
    statistics: Statistics | None = None,
    *,
    holds_backbone: bool = False,
) -> None:
    """Write or replace the model's files. `statistics` defaults to those that it was loaded with.

    With `holds_backbone`, the caller puts the backbone into the folder.
    """
    settings, backbone = model._settings, model._backbone
    name = f"{source_of(backbone.name)}:{BACKBONE}" if holds_backbone else backbone.name
    hparams = settings.changed(backbone=name, image_size=backbone.image_size).recorded()
    description: dict[str, Any] = {"algorithm": algorithm, "classes": model.classes}
    description |= {"hparams": hparams, **backbone.identity}
    flags = {"holds_backbone": holds_backbone, "new_head": model._has_new_head}
    description |= {key: True for key, is_set in flags.items() if is_set}
    if isinstance(statistics := statistics or model._statistics, Statistics):
        write_statistics(run.path, model, statistics)
    if model._adaptation:
        write_json(run.path / ADAPT, model._adaptation)
    tensors = {key: value.cpu().contiguous() for key, value in model.state_dict().items()}
    run.write_model(tensors, description)


def write_statistics(folder: Path, model: Classifier, statistics: Statistics) -> None:
    if statistics.seen:
        sketches, labels = map(torch.from_numpy, statistics.seen)
        _write_checked(folder / SEEN, {"sketches": sketches, "labels": labels}, model)
    if tensors := statistics.tensors():
        _write_checked(folder / STATISTICS, tensors, model)


def read_statistics(folder: Path, model: Classifier) -> Statistics | str:
    """Return the run's statistics, or else why it has none. Prediction does not need them."""
    if not (folder / STATISTICS).exists():
        return f"{folder} has no {STATISTICS}, the summary of its training images: {_HOW_TO_GET}"
    try:
        tensors = _read_checked(folder / STATISTICS, model)
        statistics = Statistics.from_tensors(tensors)
        if "centres" not in tensors and (score := held_out_score(folder)):  # of an earlier release
            whole = torch.tensor([[-1, score[0] * score[1], score[1]]], dtype=torch.double)
            statistics = replace(statistics, held_out=whole)
        return replace(statistics, seen=read_seen(folder, model))
    except InputError as error:
        return str(error)


def read_seen(folder: Path, model: Classifier) -> tuple[Rows, Indices] | None:
    if not (folder / SEEN).exists():
        return None
    tensors = _read_checked(folder / SEEN, model)
    return tensors["sketches"].numpy(), tensors["labels"].numpy()


def _write_checked(path: Path, tensors: dict[str, Tensor], model: Classifier) -> None:
    write_whole(path, save(tensors, {"csvpt_sha256": _checksum(tensors, model)}))


def _read_checked(path: Path, model: Classifier) -> dict[str, Tensor]:
    with suppress(SafetensorError, OSError), safe_open(path, "pt") as file:
        tensors = {name: file.get_tensor(name).clone() for name in file.keys()}  # noqa: SIM118
        if (file.metadata() or {}).get("csvpt_sha256") == _checksum(tensors, model):
            return tensors
    raise InputError(
        f"{path} is damaged, or belongs to another model: restore it, or delete it and "
        + _HOW_TO_GET
    )


def read_adaptation(folder: Path) -> dict[str, Any] | None:
    with suppress(OSError, ValueError):  # prediction does not need it
        return json.loads((folder / ADAPT).read_bytes())
    return None


def _checksum(tensors: dict[str, Tensor], model: Classifier) -> str:
    """Cover the statistics, the classes and all trained tensors that the features depend on."""
    trained = {k: v for k, v in model.state_dict().items() if not k.startswith("head.")}
    digest = hashlib.sha256(ascii(model.classes).encode())
    for _, tensor in sorted((tensors | trained).items()):
        digest.update(
            (tensor if tensor.dtype == torch.uint8 else tensor.float()).cpu().numpy().tobytes()
        )
    return digest.hexdigest()
