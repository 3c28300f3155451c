"""Reads the accuracy that a run told its user to expect."""

from pathlib import Path
from typing import NamedTuple

from pydantic import BaseModel, ValidationError

from ..errors import InputError
from .folder import AUTO, DESCRIPTION, RunFolder
from .records import select, validation_accuracy

ADAPT = "adapt.json"
_HELD_OUT = "held-out images of its training domains"


class Promise(NamedTuple):
    expected_accuracy: float | None = None
    expected_range: tuple[float, float] | None = None
    expected_on: str | None = None  # the images that it is an estimate for


class _Scores(BaseModel):
    accuracy: float | None = None


class _Estimate(BaseModel):
    expected_accuracy: float | None = None
    expected_range: tuple[float, float] | None = None
    left_out: _Scores | None = None


def promise_of(run: Path) -> Promise:
    """Return the estimate of `adapt` or `auto`, or else the validation accuracy of training."""
    for name, images in ((ADAPT, "the site that it was adapted to"), (AUTO, "a new domain")):
        if (path := run / name).is_file():
            try:
                estimate = _Estimate.model_validate_json(path.read_bytes())
            except ValidationError as error:
                raise InputError(f"{path} is damaged: restore it, or delete it") from error
            if estimate.expected_accuracy is not None:
                return Promise(estimate.expected_accuracy, estimate.expected_range, images)
            accuracy = (estimate.left_out or _Scores()).accuracy
            return Promise() if accuracy is None else Promise(accuracy, None, _HELD_OUT)
    records, problem = RunFolder(run).scan_records()
    # A `model.pkl` is the model of the last step, and not of the selected one.
    is_selected = records and not problem and (run / DESCRIPTION).exists()
    if not is_selected or records[0]["args"].get("holdout_fraction") == 0:
        return Promise()
    return Promise(validation_accuracy(select(records)), None, _HELD_OUT)
