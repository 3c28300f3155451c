"""A model's predicted class for each image, from which every score is computed."""

from collections.abc import Mapping
from pathlib import Path
from typing import NamedTuple

import torch
from safetensors import SafetensorError
from safetensors.torch import load_file
from torch import Tensor

from ..errors import InputError

PREDICTIONS = "predictions.safetensors"
_STORED_NAMES = ("labels", "guesses", "confidences")  # the fields' names in that file
_BINS = 15


class Predictions(NamedTuple):
    labels: Tensor
    predicted: Tensor
    confidences: Tensor  # the probability of the predicted class

    def accuracy(self) -> float:
        return int((self.predicted == self.labels).sum()) / len(self.labels)

    def balanced_accuracy(self) -> float:
        """Return the mean recall of the classes that have images."""
        hits, true, _ = self._by_class()
        return float((hits / true)[true > 0].mean())

    def macro_f1(self) -> float:
        """Return the mean F1 of the classes that occur or are predicted, as in scikit-learn."""
        hits, true, chosen = self._by_class()
        return float((2 * hits / (true + chosen))[true + chosen > 0].mean())

    def ece(self) -> float:
        """Return the expected calibration error, in equal bins that are closed at the top."""
        confidences = self.confidences.double()
        bins = (confidences * _BINS).ceil().clamp(1, _BINS).long()
        gaps = torch.bincount(bins, confidences - (self.predicted == self.labels).double())
        return float(gaps.abs().sum()) / len(bins)

    def _by_class(self) -> list[Tensor]:
        count = int(max(self.labels.max(), self.predicted.max())) + 1
        parts = self.labels[self.predicted == self.labels], self.labels, self.predicted
        return [torch.bincount(part, minlength=count).double() for part in parts]


def flattened(by_key: Mapping[str, Predictions]) -> dict[str, Tensor]:
    """Return the tensors to store. The record key env0_in_acc gives env0_in.labels and so on."""
    return {
        f"{key.removesuffix('_acc')}.{name}": tensor
        for key, found in by_key.items()
        for name, tensor in zip(_STORED_NAMES, found, strict=True)
    }


def read_predictions(folder: Path, *splits: str) -> Predictions | None:
    """Return the stored predictions of splits such as env0_in, or None if there are none."""
    try:
        tensors = load_file(folder / PREDICTIONS)
        columns = ([tensors[f"{split}.{name}"] for split in splits] for name in _STORED_NAMES)
        return Predictions(*map(torch.cat, columns))
    except (FileNotFoundError, KeyError):
        return None
    except SafetensorError as error:
        raise InputError(f"{folder / PREDICTIONS} is damaged: {error}") from error
