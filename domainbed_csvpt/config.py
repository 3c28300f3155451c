"""The settings that every method shares, and how any settings are read and checked."""

import json
from collections.abc import Iterable, Mapping
from contextlib import suppress
from difflib import get_close_matches
from typing import Annotated, Any, ClassVar, Literal, Self, TypeVar, get_args, get_origin

from pydantic import (
    BaseModel,
    ConfigDict,
    Field,
    PrivateAttr,
    TypeAdapter,
    ValidationError,
    field_validator,
)

from .errors import InputError

STEPS = 5001
STEPS_BY_DATASET = {"DomainNet": 15001}
CHECKPOINT_FREQ = 300
HOLDOUT_FRACTION = 0.2
EVAL_BATCH_SIZE = 64
MINUTES = 15.0
ROUNDS = 100
ROUNDS_BETWEEN_CHECKPOINTS = 10

MOST_STEPS = 10**7  # and rounds
MOST_PROMPTS = 1000  # and context vectors, views, ranks and local epochs
MOST_JOBS = 100_000

BATCH_SIZE = 16
LARGE_BATCH_SIZE = 8  # the paper halves the batch for ViT-L/14,
LARGE_WIDTH = 1024  # which is this wide

# Keys that stand beside the settings in a run's hparams. DomainBed's registry adds the first,
# because its datasets are not told the algorithm.
ALGORITHM_KEY = "csvpt_algorithm"
CLASSES_KEY = "class_names"
DOMAINS_KEY = "domain_names"
FINGERPRINT_KEY = "backbone_fingerprint"
REVISION_KEY = "backbone_revision"
OUTPUT_KEY = "backbone_output"  # the backbone's output for a fixed image
SEARCH_KEY = "csvpt_search"  # what a sweep file, or a user's method, has drawn at random
STOCK_TRAIN_KEY = "by_stock_train"  # a report adds it to what it asks a method about
RECORD_KEYS = {SEARCH_KEY, ALGORITHM_KEY, CLASSES_KEY, DOMAINS_KEY, FINGERPRINT_KEY, REVISION_KEY}
RECORD_KEYS |= {OUTPUT_KEY}

IMAGENET_MEAN = (0.485, 0.456, 0.406)
IMAGENET_STD = (0.229, 0.224, 0.225)

Augmentation = Literal["crop", "flip", "colour", "grey"]
AUGMENTATIONS: tuple[Augmentation, ...] = get_args(Augmentation)

READING = ("skip_unreadable", "bit_depth", "value_range")  # the settings for reading images

Words = Annotated[str, Field(pattern=r"\S")]


class Settings(BaseModel):
    """The settings of every method. A method adds its own in a subclass. None means "unset"."""

    model_config = ConfigDict(frozen=True, extra="forbid", allow_inf_nan=False)
    # These name parts of a model, so another method's record shows them at their defaults.
    parts: ClassVar[tuple[str, ...]] = ()
    _unused: dict[str, Any] = PrivateAttr(default_factory=dict)

    backbone: str = "clip-b16"
    image_size: int | None = Field(default=None, gt=0, le=2048)
    lr: float = Field(default=1e-3, gt=0)
    weight_decay: float = Field(default=0.0, ge=0)
    batch_size: int | None = Field(default=None, gt=0)
    data_augmentation: bool = True
    augmentations: list[Augmentation] = list(AUGMENTATIONS)
    class_balanced: bool = False
    precision: Literal["auto", "fp32", "bf16", "fp16"] = "auto"
    compile: bool | Literal["auto"] = "auto"
    reference: bool = False
    total_steps: int | None = Field(default=None, gt=0, le=MOST_STEPS)
    n_source_domains: int | None = Field(default=None, gt=0)  # a run fills it in
    skip_unreadable: bool = False
    bit_depth: int | None = Field(default=None, ge=8, le=16)
    value_range: list[float] | None = Field(default=None, min_length=2, max_length=2)
    patience: int | None = Field(default=None, gt=0)
    score_step_0: bool = True

    @field_validator("augmentations")
    @classmethod
    def _in_one_order(cls, names: list[Augmentation]) -> list[Augmentation]:
        return [name for name in AUGMENTATIONS if name in names]

    @field_validator("value_range")
    @classmethod
    def _rising(cls, ends: list[float] | None) -> list[float] | None:
        if ends and ends[0] >= ends[1]:
            raise ValueError("a low value and a higher one, such as 0,4095")
        return ends

    @property
    def black_to_white(self) -> list[float] | None:
        """The range of deep images. `bit_depth` overrules `value_range`."""
        return [0, 2**self.bit_depth - 1] if self.bit_depth else self.value_range

    def changed(self, **values: Any) -> Self:
        return self.model_copy(update=values)

    def recorded(self) -> dict[str, Any]:
        """Return the values to record. They include other methods' settings, for equal keys."""
        return self._unused | self.model_dump(mode="json")

    def with_steps(self, steps: int) -> Self:
        if self.total_steps not in (None, steps):
            raise InputError(
                f"setting total_steps is {self.total_steps}, but the run has {steps} steps: "
                "leave it out, and give the number as steps"
            )
        return self.changed(total_steps=steps)


AnySettings = TypeVar("AnySettings", bound=Settings)


def parse_as(kind: type[AnySettings], values: Mapping[str, Any]) -> AnySettings:
    """Validate `values` strictly: the text "1e-3" is not a number, nor "false" a flag."""
    try:
        settings = kind.model_validate(dict(values), strict=True)
    except ValidationError as error:
        expected: dict[str, list[str]] = {}
        for problem in error.errors():
            wanted = problem["msg"].removeprefix("Input should be ").removeprefix("Value error, ")
            if not problem["loc"]:  # a user's own check of several settings
                raise InputError(wanted) from None
            expected.setdefault(str(problem["loc"][0]), []).append(wanted)
        raise InputError(
            "; ".join(
                f"setting {key} is {values.get(key)!r}, but should be {' or '.join(wanted)}"
                if key in kind.model_fields
                else unknown("setting", key, kind.model_fields)
                for key, wanted in expected.items()
            )
        ) from None
    if settings.reference and settings.compile is True:
        raise InputError("the reference model is never compiled: set reference or compile to false")
    return settings


def from_text(kind: type[Settings], key: str, text: str) -> Any:
    """Parse a setting from a command line. A dict is JSON; a list is JSON or has commas."""
    annotation: Any = kind.model_fields[key].annotation
    shape = list if key == "value_range" else get_origin(annotation)
    if shape not in (list, dict):
        with suppress(ValidationError):
            return TypeAdapter(annotation).validate_python(text)
        return text
    if shape is list and not text.startswith("["):
        items = [text] if "{}" in text else [*map(str.strip, text.split(",") if text else ())]
        with suppress(ValidationError):
            return TypeAdapter(annotation).validate_python(items)
        return items
    try:
        return json.loads(text, object_pairs_hook=_without_repeats)
    except (ValueError, RecursionError) as error:
        raise InputError(
            f"setting {key} is not valid JSON ({error}): "
            "put its texts in straight double quotes, and the whole in single ones"
        ) from error


def _without_repeats(pairs: list[tuple[str, Any]]) -> dict[str, Any]:
    table = dict(pairs)
    for key, value in pairs:
        if table[key] != value:
            raise ValueError(f"it has {key!r} twice")
    return table


def unknown(kind: str, name: str, known: Iterable[str]) -> str:
    """Return the message for an unknown name, with the closest known one."""
    by_folded = {choice.casefold(): choice for choice in known}
    if close := get_close_matches(name.casefold(), by_folded, n=1):
        return f"unknown {kind} {name!r}: did you mean {by_folded[close[0]]!r}?"
    return f"unknown {kind} {name!r}: choose from {', '.join(by_folded.values())}"
