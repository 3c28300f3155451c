"""The algorithms, by the names that users type."""

from collections.abc import Callable, Sequence
from functools import partial

from ..backbones import Backbone
from ..config import Settings, unknown
from ..errors import InputError
from ..heads import TEXT_METHODS
from ..patching import VARIANTS
from .base import Method
from .linear_probe import LinearProbe
from .logistic_probe import LogisticProbe
from .miro import MIRO
from .prompt_tuning import PromptTuning
from .zero_shot import ZeroShot

Builder = Callable[[Backbone, Sequence[str], Settings], Method]

METHODS: dict[str, Builder] = {
    **{name: partial(PromptTuning, variant) for name, variant in VARIANTS.items()},
    "LinearProbe": LinearProbe,
    "LogisticProbe": LogisticProbe,
    "MIRO": MIRO,
    "ZeroShot": ZeroShot,
    "CSVPTPlus": partial(PromptTuning, VARIANTS["CSVPT"]),
}


def find_method(name: str) -> Builder:
    if name in TEXT_METHODS:
        raise InputError(f"{name} is a federated algorithm: run it with csvpt federate")
    if name not in METHODS:
        raise InputError(unknown("algorithm", name, METHODS))
    return METHODS[name]


def begin_method(
    name: str, backbone: Backbone, classes: Sequence[str], settings: Settings
) -> Method:
    """For a new run. `settings` hold the algorithm's own defaults already."""
    method = find_method(name)(backbone, classes, settings)
    method.begin()
    return method
