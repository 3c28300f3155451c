"""Registers our methods as subclasses of DomainBed's `Algorithm`."""

from collections.abc import Sequence
from typing import Any

import torch
from domainbed import algorithms
from torch import Tensor

from ..config import ALGORITHM_KEY, CHECKPOINT_FREQ, CLASSES_KEY
from ..errors import InputError, naming_memory
from ..hardware import within_memory
from ..methods.base import Method, Minibatches
from ..methods.registry import find_method, on_registered, origins, registered
from ..methods.stored_model import STEPS_TO_CHECK, check_stored_model
from ..training.evaluate import check_finite
from .baselines import adapt_stock_algorithms
from .names import exiting_on_mistakes, warn_taken
from .settings import check_images, resolve


class MethodAlgorithm(algorithms.Algorithm):
    csvpt_name: str

    def __init__(
        self,
        input_shape: Sequence[int],
        num_classes: int,
        num_domains: int,
        hparams: dict[str, Any],
    ) -> None:
        super().__init__(input_shape, num_classes, num_domains, hparams)
        check_images(input_shape, self.csvpt_name)
        hparams[ALGORITHM_KEY] = self.csvpt_name
        backbone, settings = resolve(hparams)
        numbers = [str(label) for label in range(num_classes)]
        classes = hparams.setdefault(CLASSES_KEY, numbers)
        if len(classes) != num_classes:
            raise InputError(f"{CLASSES_KEY} has {len(classes)} names for {num_classes} classes")
        kind = find_method(self.csvpt_name)
        if list(classes) != numbers:
            kind.check(backbone, classes, settings)
        self.method = kind.for_new_run(backbone, classes, settings, num_domains)
        self.steps_taken = 0

    @naming_memory()
    def update(self, minibatches: Minibatches, unlabeled: object = None) -> dict[str, float]:
        values = self.method.update(minibatches, unlabeled)
        check_finite(torch.as_tensor(values["loss"]), "the loss")
        if self.steps_taken in STEPS_TO_CHECK or self.steps_taken % CHECKPOINT_FREQ == 0:
            check_stored_model(self.method, minibatches[0][0])
        self.steps_taken += 1
        return {name: float(value) for name, value in values.items()}

    @naming_memory()
    def predict(self, x: Tensor) -> Tensor:
        logits = within_memory(self.method.predict, x)
        check_finite(logits, "a prediction")  # the last step can diverge with a finite loss
        return logits


def _add_algorithms() -> None:
    for name, kind in registered().items():
        is_method, held = issubclass(kind, Method), getattr(algorithms, name, None)
        if is_method and not kind.centralised:  # type: ignore[attr-defined]
            continue
        if held is not None and held not in origins and "csvpt_name" not in vars(held):
            if kind in origins:
                raise InputError(f"{origins[kind]}: DomainBed has {name} itself: rename the class")
            warn_taken(f"the algorithm {name}")
            continue
        if is_method and getattr(held, "csvpt_name", None) == name:
            continue
        members = {"csvpt_name": name, "__module__": algorithms.__name__}
        setattr(algorithms, name, type(name, (MethodAlgorithm,), members) if is_method else kind)
        if name not in algorithms.ALGORITHMS:
            algorithms.ALGORITHMS.append(name)


def _register() -> None:
    adapt_stock_algorithms(algorithms)
    with exiting_on_mistakes():
        _add_algorithms()
    on_registered.append(_add_algorithms)


_register()
