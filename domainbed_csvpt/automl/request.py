"""What a user asked of `auto`, checked, and the settings that follow from it."""

from collections.abc import Mapping, Sequence
from dataclasses import dataclass
from pathlib import Path
from typing import Any

from ..errors import InputError
from ..methods.base import Method
from ..methods.settings import configure

_MOST_MINUTES = 7 * 24 * 60
# A flip, a shift of hue or grey can each turn an image into one of another class.
_DEFAULTS = {"class_balanced": True, "augmentations": ["crop"], "compile": False}
_REFUSED = {
    "total_steps": "it sets the steps by the minutes",
    "patience": "it holds no images out while it trains",
    "views": "CSVPTPlus, which it tries, stores no activations",
}


@dataclass(frozen=True)
class AutoOptions:
    data: Path
    out: Path
    minutes: float
    test_domains: Sequence[str]
    seed: int
    columns: Mapping[str, str]
    given: Mapping[str, Any]

    def __post_init__(self) -> None:
        if type(self.minutes) not in (int, float) or not 0 < self.minutes <= _MOST_MINUTES:
            raise InputError(
                f"minutes is {self.minutes!r}, but should be above 0 and at most {_MOST_MINUTES:,}"
            )
        for key in self.given.keys() & _REFUSED:
            raise InputError(f"auto takes no setting {key}, since {_REFUSED[key]}: use csvpt fit")
        self.settings(Method)

    def settings(self, kind: type[Method], **chosen: Any) -> Any:
        return configure(kind, _DEFAULTS | chosen | dict(self.given))
