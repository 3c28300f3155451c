"""The algorithms, by the names that users type."""

from collections.abc import Callable, Sequence
from functools import partial

from ..backbones import Backbone
from ..config import Settings, unknown
from ..errors import InputError
from ..patching import VARIANTS
from .base import Method
from .linear_probe import LinearProbe
from .miro import MIRO
from .prompt_tuning import PromptTuning

Builder = Callable[[Backbone, Sequence[str], Settings], Method]

METHODS: dict[str, Builder] = {
    **{name: partial(PromptTuning, variant) for name, variant in VARIANTS.items()},
    "LinearProbe": LinearProbe,
    "MIRO": MIRO,
}


def find_method(name: str) -> Builder:
    if name not in METHODS:
        raise InputError(unknown("algorithm", name, METHODS))
    return METHODS[name]
