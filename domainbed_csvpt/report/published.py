"""Holds published accuracies, and decides which runs can be compared with them."""

from dataclasses import dataclass
from typing import Any

from ..backbones import short_name
from ..config import SEARCH_KEY
from ..data.benchmarks import BENCHMARKS
from .conditions import IGNORED
from .images import is_partial_benchmark
from .rows import Row
from .runs import Run
from .selection import POOLED

_PAPER = "Li et al., ACCV 2022"
# Each row has per cent for the datasets in the order of BENCHMARKS, and then their average.
_TABLES = {
    (f"{_PAPER}, Table 1", "clip-b16", "training-domain"): {
        "ERM": (92.9, 81.4, 78.9, 53.6, 56.1, 72.6),
        "DANN": (92.2, 80.1, 78.0, 47.9, 57.5, 71.1),
        "CORAL": (92.6, 79.6, 78.5, 51.7, 56.4, 71.8),
        "MIRO": (95.2, 81.1, 82.5, 52.9, 56.6, 73.7),
        "VPTShallow": (97.0, 81.7, 83.6, 53.1, 58.7, 74.8),
        "CSVPTShallow": (96.6, 82.7, 84.2, 56.3, 59.2, 75.8),
        "VPT": (96.6, 82.9, 85.0, 57.0, 59.6, 76.2),
        "CSVPT": (96.6, 82.7, 85.5, 57.7, 59.8, 76.5),
    },
    (f"{_PAPER}, Table 1", "clip-b16", "test-domain"): {
        "ERM": (90.8, 79.1, 74.9, 54.2, 56.2, 71.0),
        "DANN": (90.6, 81.4, 76.2, 50.7, 57.7, 71.3),
        "CORAL": (90.6, 80.2, 76.8, 52.0, 56.0, 71.1),
        "MIRO": (95.8, 83.6, 82.3, 58.8, 57.2, 75.5),
        "VPTShallow": (96.8, 83.2, 83.6, 56.7, 59.0, 75.9),
        "CSVPTShallow": (96.6, 83.5, 84.5, 60.1, 59.5, 76.8),
        "VPT": (97.2, 84.9, 85.2, 59.9, 59.8, 77.4),
        "CSVPT": (97.3, 84.9, 85.0, 60.1, 60.0, 77.5),
    },
    (f"{_PAPER}, Table 2", "clip-l14", "training-domain"): {
        "VPTShallow": (98.5, 81.6, 88.5, 60.0, 63.6, 78.4),
        "CSVPTShallow": (98.6, 81.8, 89.0, 61.5, 63.7, 78.9),
        "VPT": (98.4, 82.3, 90.8, 65.4, 65.0, 80.4),
        "CSVPT": (98.5, 83.0, 90.9, 65.3, 65.3, 80.6),
    },
    (f"{_PAPER}, Table 2", "clip-l14", "test-domain"): {
        "VPTShallow": (98.5, 81.7, 88.3, 62.9, 64.3, 79.1),
        "CSVPTShallow": (98.5, 82.1, 88.9, 66.1, 64.1, 79.9),
        "VPT": (98.5, 84.3, 90.3, 67.3, 65.5, 81.2),
        "CSVPT": (98.7, 85.3, 90.7, 67.1, 65.7, 81.5),
    },
    (f"{_PAPER}, Table 3", "clip-b16", "training-domain"): {
        "SVPTShallow": (95.8, 81.5, 82.8, 50.7, 58.0, 73.8),
    },
    ("MoE² (AAAI 2026), Table 1, by its own selection", "clip-b16", "training-domain"): {
        "CoOp": (96.4, 80.8, 83.0, 46.8, 59.5, 73.6),
    },
}
# A row that departs from the defaults only in these is still the published method.
_LEFT_OPEN = {
    *("backbone", "steps", "checkpoint_freq", "score_step_0", "batch_size", "lr", SEARCH_KEY),
    *("precision", "compile", "reference", "prompt_init", "head_input"),
    *("head_lr_scale", "common_lr_scale", "generator_lr_scale"),
}
# The values in the authors' code, where our defaults are others.
_COOP = {"weight_decay": 5e-4, "data_augmentation": True, "augmentations": ["crop", "flip"]}
_AUTHORS: dict[str, dict[str, Any]] = {"CoOp": _COOP, "PromptFL": _COOP | {"local_epochs": 5}}
_ALWAYS_UNLIKE = {
    "PromptFL": ["the server weighs each client by its images, in place of a plain mean"],
    "DiPrompT": ["its equations 2 to 7 and its defaults are our reconstruction"],
}


@dataclass(frozen=True)
class Published:
    accuracy: float  # a fraction
    source: str


def published(
    backbone: str, selection: str, algorithm: str, dataset: str | None
) -> Published | None:
    """Return the figure for one of the five benchmarks or, with None, for their average."""
    selection = "training-domain" if selection == POOLED else selection
    for (source, *about), rows in _TABLES.items():
        if about == [short_name(backbone), selection] and algorithm in rows:
            per_cent = rows[algorithm][[*BENCHMARKS, None].index(dataset)]
            return Published(round(per_cent / 100, 3), source)
    return None


def has_the_papers_settings(row: Row) -> bool:
    """Return whether the row is the published method, though perhaps trained for another time."""
    authors = _AUTHORS.get(row.algorithm, {})
    changed = {k for k in row.departures if k not in authors or row.conditions[k] != authors[k]}
    return changed <= _LEFT_OPEN and row.conditions["trained_on"] is None


def has_the_papers_data(run: Run) -> bool:
    return run.args["dataset"] in BENCHMARKS and not (run.test_rows or is_partial_benchmark(run))


def unlike_the_authors(row: Row) -> list[str]:
    """Return how the row departs from the training of the method's authors."""
    values = row.runs[0].hparams | {k: v for k, v in row.conditions.items() if v is not IGNORED}
    authors = _AUTHORS.get(row.algorithm, {})
    if not values.get("data_augmentation"):
        values["augmentations"] = []
    found = [
        f"{key}={_in_words(values[key])} in place of {_in_words(value)}"
        for key, value in authors.items()
        if key != "data_augmentation" and key in values and values[key] != value
    ]
    return found + _ALWAYS_UNLIKE.get(row.algorithm, [])


def _in_words(value: object) -> str:
    return (" and ".join(value) or "none") if isinstance(value, list) else str(value)
