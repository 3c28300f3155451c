"""Reads the accuracy that a run told its user to expect."""

from pathlib import Path
from typing import NamedTuple

from pydantic import BaseModel, ValidationError

from ..errors import InputError
from .folder import AUTO, DESCRIPTION, RunFolder
from .identity import SIZES_KEY
from .records import select, validation_accuracy

ADAPT = "adapt.json"
_HELD_OUT = "held-out images of its training domains"


class Promise(NamedTuple):
    expected_accuracy: float | None = None
    expected_range: tuple[float, float] | None = None
    expected_on: str | None = None  # the images that it is an estimate for


class _Scores(BaseModel):
    accuracy: float
    images: int


class _Estimate(BaseModel):
    expected_accuracy: float | None = None
    expected_range: tuple[float, float] | None = None
    left_out: _Scores | None = None


def promise_of(run: Path) -> Promise:
    """Return the estimate of `auto`, or else the held-out accuracy. An adapted run has neither."""
    if (estimate := _estimate_of(run)).expected_accuracy is not None:
        return Promise(estimate.expected_accuracy, estimate.expected_range, "a new domain")
    held_out = held_out_score(run)
    return Promise(held_out[0], None, _HELD_OUT) if held_out else Promise()


def held_out_score(run: Path) -> tuple[float, int] | None:
    """Return the held-out accuracy that the run recorded, and its number of images."""
    if scores := _estimate_of(run).left_out:
        return scores.accuracy, scores.images
    records, problem = RunFolder(run).scan_records()
    # A `model.pkl` is the model of the last step, and not of the selected one.
    is_selected = records and not problem and (run / DESCRIPTION).exists()
    if not is_selected or (args := records[-1]["args"]).get("holdout_fraction") == 0:
        return None
    sizes = enumerate(args.get(SIZES_KEY, ()))
    count = sum(size for i, size in sizes if i not in args["test_envs"]) or 1
    return validation_accuracy(select(records)), count


def _estimate_of(run: Path) -> _Estimate:
    try:
        return _Estimate.model_validate_json((run / AUTO).read_bytes())
    except (FileNotFoundError, NotADirectoryError):
        return _Estimate()
    except ValidationError as error:
        raise InputError(f"{run / AUTO} is damaged: restore it, or delete it") from error
