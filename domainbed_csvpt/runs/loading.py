"""Loads the model of a run folder, or of stock `train`'s `model.pkl`."""

import os
from pathlib import Path
from typing import Any

import torch
from pydantic import BaseModel, ValidationError
from torch import Tensor

from ..backbones import stored_backbone
from ..config import (
    ALGORITHM_KEY,
    CLASSES_KEY,
    FINGERPRINT_KEY,
    REVISION_KEY,
)
from ..errors import InputError
from ..files import read_text
from ..methods.plugins import HOW_TO_ADD
from ..methods.registry import all_methods, methods
from ..methods.rounds import for_prediction
from ..methods.settings import configure
from ..model.classifier import Classifier
from ..model.heads import Head
from .folder import (
    BACKBONE,
    DESCRIPTION,
    STOCK_MODEL,
    TENSORS,
    RunFolder,
    check_format,
    read_torch_file,
)
from .saving import RunOrigin, read_adaptation, read_statistics


class _Versioned(BaseModel):
    format: int


class _Description(BaseModel):
    algorithm: str
    classes: list[str]
    hparams: dict[str, Any]
    backbone_fingerprint: str
    backbone_revision: str | None = None
    backbone_output: str | None = None
    holds_backbone: bool = False
    new_head: bool = False


def load(run: str | os.PathLike[str]) -> Classifier:
    """Return the model of a run folder or of a `model.pkl`, on the CPU, in eval mode.

    It takes RGB images normalised with ImageNet's mean and deviation, as DomainBed's are, and
    gives a logit for each name in `.classes`. `.image_size` is the side that it was trained at.
    """
    return load_named(Path(run))[1]


def load_named(run: Path, **changes: Any) -> tuple[str, Classifier]:
    """Return the algorithm's name and the model, with `changes` to its settings."""
    description, tensors, source = _read(run)
    if (method := all_methods().get(description.algorithm)) is None:
        raise InputError(f"{source} needs the method {description.algorithm}: {HOW_TO_ADD}")
    known = {k: v for k, v in description.hparams.items() if k in method.Settings.model_fields}
    # It is not compiled, because it may be used for too few images to repay that.
    # It runs in fp32, because 16 bits would give other labels than the exported ONNX file does.
    settings = configure(method, known | {"compile": False, "precision": "fp32"} | changes)
    if description.holds_backbone:
        held = (source.parent / BACKBONE).absolute()
        settings = settings.changed(backbone=f"{settings.backbone.partition(':')[0]}:{held}")
    weights = (
        description.backbone_fingerprint,
        description.backbone_revision,
        description.backbone_output,
    )
    backbone = stored_backbone(settings.backbone, settings.image_size, *weights)
    with torch.random.fork_rng(devices=[]):
        model = method(backbone, description.classes, settings).model
    if description.new_head:
        model = model.with_head(Head(backbone.n_features, len(model.classes)), model.classes)
    tensors = for_prediction(tensors)
    expected, found = _shapes(model.state_dict()), _shapes(tensors)
    if wrong := [
        name for name in sorted({*found, *expected}) if found.get(name) != expected.get(name)
    ]:
        there, needed = ({n: shapes.get(n) for n in wrong[:4]} for shapes in (found, expected))
        raise InputError(f"{source} holds {there}, but this {description.algorithm} has {needed}")
    if broken := [name for name, tensor in tensors.items() if not tensor.isfinite().all()]:
        raise InputError(f"{source} has values that are not finite in {', '.join(broken)}")
    model.load_state_dict(tensors)
    held_backbone = source.parent / BACKBONE if description.holds_backbone else None
    model._origin = RunOrigin(description.algorithm, held_backbone and held_backbone.absolute())
    model._statistics = read_statistics(source.parent, model)
    model._adaptation = read_adaptation(source.parent)
    return description.algorithm, model.eval()


def _read(path: Path) -> tuple[_Description, dict[str, Tensor], Path]:
    if path.is_file() and path.name in (DESCRIPTION, TENSORS):
        path = path.parent
    if (path / DESCRIPTION).exists():
        return *_read_run(path), path / TENSORS
    if (path / STOCK_MODEL).exists():
        path /= STOCK_MODEL
    if path.is_file() and path.suffix.lower() == ".onnx":
        raise InputError(
            f"{path} is an ONNX file, which onnxruntime runs: pass the run folder that it was "
            "exported from, or one from csvpt export RUN --out FOLDER"
        )
    if path.is_file():
        return *_read_stock(path), path
    if path.is_dir():
        raise InputError(f"{path} has no {DESCRIPTION} or {STOCK_MODEL}: it is not a finished run")
    raise InputError(f"there is no run folder {path}")


def _read_run(folder: Path) -> tuple[_Description, dict[str, Tensor]]:
    path = folder / DESCRIPTION
    try:
        text = read_text(path)
        check_format(_Versioned.model_validate_json(text).format, path)
        return _Description.model_validate_json(text), RunFolder(folder).read_tensors()
    except ValidationError as error:
        raise InputError(f"{_damaged(path, error)}: {RunFolder(folder).remedy()}") from error


def _read_stock(path: Path) -> tuple[_Description, dict[str, Tensor]]:
    content = read_torch_file(path)
    hparams = content.get("model_hparams", {})
    if ALGORITHM_KEY not in hparams:
        raise InputError(f"{path} is not a model of {', '.join(methods())}")
    try:
        description = _Description(
            algorithm=hparams[ALGORITHM_KEY],
            classes=hparams.get(CLASSES_KEY),
            hparams=hparams | {"n_source_domains": content.get("model_num_domains")},
            backbone_fingerprint=hparams.get(FINGERPRINT_KEY),
            backbone_revision=hparams.get(REVISION_KEY),
            backbone_output=hparams.get("backbone_output"),
        )
    except ValidationError as error:
        raise _damaged(path, error) from error
    prefix, stored = "method.model.", content.get("model_dict", {})
    tensors = {k.removeprefix(prefix): v for k, v in stored.items() if k.startswith(prefix)}
    return description, tensors


def _damaged(path: Path, error: ValidationError) -> InputError:
    problem = error.errors()[0]
    return InputError(": ".join([f"{path} is damaged", *map(str, problem["loc"]), problem["msg"]]))


def _shapes(tensors: dict[str, Tensor]) -> dict[str, list[int]]:
    return {name: list(tensors[name].shape) for name in sorted(tensors)}
