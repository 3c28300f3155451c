"""Our methods as subclasses of DomainBed's `Algorithm`."""

from collections.abc import Sequence
from typing import Any

from domainbed import algorithms
from torch import Tensor

from ..config import ALGORITHM_KEY, CLASSES_KEY
from ..errors import InputError
from ..methods.base import Minibatches
from ..methods.registry import find_method, methods
from ..training.evaluate import check_finite
from .baselines import adapt_stock_algorithms
from .names import warn_taken
from .settings import check_rgb, resolve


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
        check_rgb(input_shape, self.csvpt_name)
        hparams[ALGORITHM_KEY] = self.csvpt_name
        backbone, settings = resolve(hparams)
        classes = hparams.setdefault(CLASSES_KEY, [str(label) for label in range(num_classes)])
        if len(classes) != num_classes:
            raise InputError(f"{CLASSES_KEY} has {len(classes)} names for {num_classes} classes")
        self.method = find_method(self.csvpt_name).for_new_run(backbone, classes, settings)

    def update(self, minibatches: Minibatches, unlabeled: object = None) -> dict[str, float]:
        values = self.method.update(minibatches, unlabeled)
        check_finite(values["loss"], "the loss")
        return {name: value.item() for name, value in values.items()}

    def predict(self, x: Tensor) -> Tensor:
        logits = self.method.predict(x)
        check_finite(logits, "a prediction")  # the last step can diverge with a finite loss
        return logits


def _register() -> None:
    adapt_stock_algorithms(algorithms)
    for name in methods():
        if hasattr(algorithms, name):
            warn_taken(f"the algorithm {name}")
            continue
        members = {"csvpt_name": name, "__module__": algorithms.__name__}
        setattr(algorithms, name, type(name, (MethodAlgorithm,), members))
        algorithms.ALGORITHMS.append(name)


_register()
