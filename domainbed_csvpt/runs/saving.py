"""Writes a model, and the statistics of its training features, into a run folder."""

import hashlib
import json
import shutil
from contextlib import suppress
from dataclasses import dataclass, replace
from pathlib import Path
from tempfile import TemporaryDirectory
from typing import Any

from safetensors import SafetensorError, safe_open
from safetensors.torch import save
from torch import Tensor

from ..data.reading import list_data
from ..errors import InputError
from ..features.embedding import Embedder, blank_features
from ..features.statistics import Statistics
from ..files import write_json, write_whole
from ..model.classifier import Classifier
from ..model.predicting import listed
from .folder import BACKBONE, RunFolder
from .promises import ADAPT
from .sites import adapt_model, check_images, embed_images

STATISTICS = "statistics.safetensors"
_blanks: dict[str, Tensor] = {}  # by feature function, because `auto` writes many heads for one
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
        check_new_folder(folder)
        (folder := folder.resolve()).parent.mkdir(parents=True, exist_ok=True)
        with TemporaryDirectory(prefix=".csvpt-save-", dir=folder.parent) as scratch:
            (run := RunFolder(Path(scratch, "run"))).path.mkdir()
            if self.held_backbone:
                shutil.copytree(self.held_backbone, run.path / BACKBONE)
            write_model(run, model, self.algorithm, holds_backbone=bool(self.held_backbone))
            run.mark_done()
            if folder.exists():
                folder.rmdir()
            run.path.rename(folder)

    def embed(self, model: Classifier, images: Any) -> Tensor:
        return embed_images(model, list(listed(images))).x

    def check(self, model: Classifier, images: Any) -> dict[str, Any]:
        return check_images(model, images, model._settings)

    def adapt(
        self, model: Classifier, unlabelled: Any, labelled: Any, add_classes: bool
    ) -> Classifier:
        data = None if labelled is None else list_data(Path(labelled), {}, trains=False)
        return adapt_model(model, unlabelled, data, add_classes, model._settings)


def check_new_folder(folder: Path) -> None:
    if folder.exists() and not (folder.is_dir() and not any(folder.iterdir())):
        raise InputError(f"{folder} exists already: name a new or empty folder")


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
    source = backbone.pinned_name.partition(":")[0]
    name = f"{source}:{BACKBONE}" if holds_backbone else backbone.name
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
    if statistics.blanks is None:
        if (function := Embedder(model).function) not in _blanks:
            _blanks[function] = blank_features(model)
        statistics = replace(statistics, blanks=_blanks[function])
    tensors = statistics.tensors()
    write_whole(folder / STATISTICS, save(tensors, {"csvpt_sha256": _checksum(tensors, model)}))


def read_statistics(folder: Path, model: Classifier) -> Statistics | str:
    """Return the run's statistics, or else why it has none. Prediction does not need them."""
    if not (path := folder / STATISTICS).exists():
        return f"{folder} has no {STATISTICS}, the summary of its training images: {_HOW_TO_GET}"
    try:
        with safe_open(path, "pt") as file:
            tensors = {name: file.get_tensor(name).clone() for name in file.keys()}  # noqa: SIM118
            if (file.metadata() or {}).get("csvpt_sha256") == _checksum(tensors, model):
                return Statistics.from_tensors(tensors)
    except (SafetensorError, OSError, KeyError):
        pass
    return f"{path} is damaged, or belongs to another model: restore it, or {_HOW_TO_GET}"


def read_adaptation(folder: Path) -> dict[str, Any] | None:
    with suppress(OSError, ValueError):  # prediction does not need it
        return json.loads((folder / ADAPT).read_bytes())
    return None


def _checksum(tensors: dict[str, Tensor], model: Classifier) -> str:
    """Cover the statistics, the classes and all trained tensors that the features depend on."""
    trained = {k: v for k, v in model.state_dict().items() if not k.startswith("head.")}
    digest = hashlib.sha256(ascii(model.classes).encode())
    for _, tensor in sorted((tensors | trained).items()):
        digest.update(tensor.cpu().float().numpy().tobytes())
    return digest.hexdigest()
