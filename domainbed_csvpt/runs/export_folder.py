"""Exports a model as a run folder that holds its backbone, and so loads with no network."""

import json
import re
from collections.abc import Callable
from pathlib import Path
from typing import Any

import torch
from jinja2 import TemplateError

from ..backbones import save_backbone
from ..errors import InputError, RunError
from ..features.statistics import Statistics
from ..files import write_json, write_whole
from ..model.classifier import Classifier
from .folder import AUTO, BACKBONE, CARD, RECORDS, RunFolder
from .loading import load_named
from .promises import promise_of
from .saving import STATISTICS, check_new_folder, new_run, write_model

_PATH_KEYS = ("data_dir", "output_dir", "_name_or_path", "name_or_path")
_ABSOLUTE_PATH = re.compile(r"""(^|[\s:='"(])(~?/[^\s/]|[A-Za-z]:[\\/]|\\\\\w)""")


def load_finished(run: Path) -> tuple[str, Classifier]:
    """Return the algorithm and the model of a run that is complete and sound."""
    algorithm, model = load_named(run)
    folder = RunFolder(run.parent if run.is_file() else run)
    if (folder.path / AUTO).exists() and not folder.is_done:
        raise InputError(f"{folder.path} is unfinished: run its csvpt auto command again first")
    if (folder.path / STATISTICS).exists():
        model._require_statistics()
    return algorithm, model


def export_folder(
    run: Path, out: Path, with_features: bool, draw_card: Callable[[Any], bytes]
) -> None:
    """Write `out`, with no path of this machine and, by default, nothing of a single image.

    It appears only if its model gives the run's logits. `draw_card` takes `auto.json`'s content.
    """
    check_new_folder(out)
    if not out.resolve().parent.is_dir():
        raise InputError(f"there is no folder {out.parent} to write {out.name} in")
    algorithm, model = load_finished(run)
    promise_of(run)  # this raises if its file is damaged
    if with_features and model._require_statistics().sources is None:
        raise InputError(f"{run} was itself exported without --with-features: export its run")
    if isinstance(own := model._statistics, Statistics) and not with_features:
        model._statistics = Statistics(own.familiar, own.held_out)
    images = torch.randn(2, 3, *[model.image_size] * 2, generator=torch.Generator())
    with new_run(out) as copy, torch.no_grad():
        save_backbone(model._backbone, copy.path / BACKBONE)
        write_model(copy, model, algorithm, holds_backbone=True)
        for path in (copy.path / BACKBONE).glob("*config.json"):
            write_json(path, _without_paths(json.loads(path.read_bytes()), model))
        if (run / RECORDS).is_file():
            copy.write_records(_without_paths(RunFolder(run).read_records(), model))
        if (run / AUTO).is_file():
            findings = _without_paths(json.loads((run / AUTO).read_bytes()), model)
            findings["notes"] = []  # they name training files
            write_json(copy.path / AUTO, findings)
            try:
                write_whole(copy.path / CARD, draw_card(findings))
            except (LookupError, TypeError, TemplateError) as error:
                raise InputError(f"{run / AUTO} is damaged: restore it, or delete it") from error
        if not torch.allclose(load_named(copy.path)[1](images), model(images), atol=1e-3):
            raise RunError("the copy's logits differ from the run's: nothing is written")


def _without_paths(value: Any, model: Classifier) -> Any:
    """Return a JSON value with a local backbone renamed, and each text with a path emptied."""
    if isinstance(value, dict):
        return {k: "" if k in _PATH_KEYS else _without_paths(v, model) for k, v in value.items()}
    if isinstance(value, list):
        return [_without_paths(item, model) for item in value]
    if not isinstance(value, str) or value in model.classes:
        return value
    if _ABSOLUTE_PATH.search(name := model._backbone.name):
        value = value.replace(name, f"{name.partition(':')[0]}:{BACKBONE}")
    return "" if _ABSOLUTE_PATH.search(value) else value
