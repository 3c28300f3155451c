"""Prepares DomainBed's datasets that are no image folders for a pretrained backbone."""

from importlib import import_module
from typing import Any

from torch.utils.data import TensorDataset

from ..data.images import as_rgb, normalise

_CLASSES = {
    "RotatedMNIST": [
        f"digit {name}"
        for name in ("zero", "one", "two", "three", "four", "five", "six", "seven", "eight", "nine")
    ],
    "ColoredMNIST": ["digit from five to nine", "digit from zero to four"],
    "WILDSCamelyon": ["normal lymph node tissue", "lymph node tissue with a tumor"],
}


def known_classes(dataset: Any) -> list[str] | None:
    """Return the names of the classes in the order of their labels, if we know them."""
    if (name := type(dataset).__name__) == "WILDSFMoW":
        return list(import_module("wilds.datasets.fmow_dataset").categories)
    return _CLASSES.get(name) or getattr(dataset, "class_list", None)  # Spawrious has that list


def to_normalised_rgb(dataset: Any) -> None:
    """Convert images of one or two channels with values from 0 to 1, as the MNIST datasets have."""
    shape, domains = list(getattr(dataset, "input_shape", ())), list(dataset)
    if len(shape) != 3 or shape[0] > 2 or not all(type(d) is TensorDataset for d in domains):
        return
    if all(d.tensors[0].min() >= 0 and d.tensors[0].max() <= 1 for d in domains):
        for domain in domains:
            domain.tensors = normalise(as_rgb(domain.tensors[0])), *domain.tensors[1:]
        dataset.input_shape = (3, *shape[1:])
