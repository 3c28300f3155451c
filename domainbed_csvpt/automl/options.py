"""The checked arguments of `auto`, and its clock."""

import time
from collections.abc import Mapping, Sequence
from dataclasses import dataclass, field
from pathlib import Path
from typing import Any

from ..errors import InputError
from ..methods.base import Method
from ..methods.settings import configure

_MOST_MINUTES = 7 * 24 * 60
# A flip or a change of colour can turn an image into one of another class.
_DEFAULTS = {"class_balanced": True, "augmentations": ["crop"], "compile": False}
_REFUSED = {
    "total_steps": "it sets the steps by the minutes",
    "patience": "it holds no images out while it trains",
    "score_step_0": "it has no checkpoints",
    "views": "it stores no activations",
}


@dataclass(frozen=True)
class AutoOptions:
    data: Path | None
    out: Path
    minutes: float
    test_domains: Sequence[str]
    seed: int
    columns: Mapping[str, str]
    given: Mapping[str, Any]  # the user's settings
    classes: Sequence[str] = ()
    images: Path | None = None
    began: float = field(default_factory=time.monotonic)

    def __post_init__(self) -> None:
        if type(self.minutes) not in (int, float) or not 0 < self.minutes <= _MOST_MINUTES:
            raise InputError(
                f"minutes is {self.minutes!r}, but should be above 0 and at most {_MOST_MINUTES:,}"
            )
        for key in self.given.keys() & _REFUSED:
            raise InputError(f"auto takes no setting {key}, since {_REFUSED[key]}: use csvpt fit")
        if not all(isinstance(name, str) and name.strip() for name in self.classes):
            raise InputError(f"classes is {list(self.classes)}, but each should be a name")
        if self.data is None and (self.test_domains or self.columns or not self.classes):
            raise InputError("give DATA, a folder or a CSV file, or only names: --classes cat,dog")
        self.settings(Method)

    def settings(self, kind: type[Method], **chosen: Any) -> Any:
        return configure(kind, _DEFAULTS | chosen | dict(self.given))

    @property
    def seconds_left(self) -> float:
        return self.began + 60 * self.minutes - time.monotonic()
