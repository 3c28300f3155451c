"""Defines the metrics that a report can show."""

from collections.abc import Callable, Sequence
from dataclasses import dataclass
from statistics import fmean

from ..config import unknown
from ..errors import InputError
from ..runs.predictions import Predictions, read_predictions
from .selection import Choice


@dataclass(frozen=True)
class Metric:
    key: str  # in JSON and CSV
    title: str
    from_predictions: Callable[[Predictions], float] | None = None  # None: the accuracy
    over_domains: Callable[[Sequence[float]], float] = fmean
    summary: str = "average"  # the name of the result of `over_domains`
    best: Callable[..., float] = max

    def of(self, choice: Choice) -> float | None:
        if self.from_predictions is None:
            return choice.accuracy
        found = read_predictions(choice.run.folder, *choice.run.scored_splits(choice.domain))
        return None if found is None else self.from_predictions(found)


ACCURACY = Metric("accuracy", "Accuracy")
_METRICS = {
    "accuracy": ACCURACY,
    "balanced-accuracy": Metric(
        "balanced_accuracy", "Balanced accuracy", Predictions.balanced_accuracy
    ),
    "macro-f1": Metric("macro_f1", "Macro-F1", Predictions.macro_f1),
    "worst-domain": Metric("accuracy", "Accuracy", over_domains=min, summary="worst"),
    "ece": Metric("ece", "Calibration error (15 bins)", Predictions.ece, best=min),
}
_OTHER_NAMES = {"worst-domain-accuracy": "worst-domain", "calibration-error": "ece"}


def find_metric(name: str) -> Metric:
    key = name.lower().replace("_", "-")
    if (key := _OTHER_NAMES.get(key, key)) not in _METRICS:
        raise InputError(unknown("metric", name, _METRICS))
    return _METRICS[key]
