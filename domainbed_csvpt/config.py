"""Validated, frozen settings: the one place for defaults and search ranges."""

import json
from collections.abc import Iterable, Mapping
from difflib import get_close_matches
from typing import Annotated, Any, Literal, Self, TypeVar

from numpy.random import RandomState
from pydantic import BaseModel, ConfigDict, Field, ValidationError, field_validator

from .errors import InputError

PromptInit = Literal["stable", "paper"]

STEPS = 5001
STEPS_BY_DATASET = {"DomainNet": 15001}
CHECKPOINT_FREQ = 300
HOLDOUT_FRACTION = 0.2
EVAL_BATCH_SIZE = 64
ROUNDS = 100
ROUNDS_BETWEEN_CHECKPOINTS = 10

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

# The paper searches the learning rate and nothing else. These are powers of ten.
_LR_RANGE = (-4.0, -2.0)
_LR_RANGE_BY_ALGORITHM = {"MIRO": (-5.0, -3.5)}  # DomainBed's for the other fine-tuned baselines
_DEFAULTS_BY_ALGORITHM: dict[str, dict[str, Any]] = {
    "MIRO": {"lr": 5e-5},
    # Unaugmented images have their features computed once.
    "ZeroShot": {"head": "cosine", "head_start": "text", "data_augmentation": False},
    "LogisticProbe": {"data_augmentation": False},
    "CSVPTPlus": {"head": "cosine", "gate": True, "averaging": True, "lora_rank": 4},
    "DiPrompT": {"lr": 5e-4, "batch_size": 16},
    "PromptFL": {"batch_size": 32},
    "FedCLIP": {"lr": 5e-5, "batch_size": 32, "weight_decay": 0.2},
}
_WITHOUT_PROMPTS = (
    "LinearProbe",
    "LogisticProbe",
    "MIRO",
    "ZeroShot",
    "DiPrompT",
    "PromptFL",
    "FedCLIP",
)
_PARTS = ("head", "head_start", "gate", "averaging", "lora_rank")
# These hold a list or a table, which a command line spells as JSON.
STRUCTURED = ("templates", "class_words", "domain_words")
_TEMPLATES = ["a photo of a {}.", "a photo of the {}.", "a picture of a {}.", "an image of a {}."]

Words = Annotated[str, Field(pattern=r"\S")]


class Settings(BaseModel):
    """What `--hparams` and `--set` take. None stands for "not known yet"."""

    model_config = ConfigDict(frozen=True, extra="forbid", allow_inf_nan=False)

    backbone: str = "clip-b16"
    image_size: int | None = Field(default=None, gt=0)
    n_prompts: int = Field(default=10, gt=0)
    prompt_init: PromptInit = "stable"
    lr: float = Field(default=1e-3, gt=0)
    generator_lr_scale: float = Field(default=0.1, ge=0)
    weight_decay: float = Field(default=0.0, ge=0)
    batch_size: int | None = Field(default=None, gt=0)
    data_augmentation: bool = True
    class_balanced: bool = False
    precision: Literal["auto", "fp32", "bf16", "fp16"] = "auto"
    compile: bool | Literal["auto"] = "auto"
    reference: bool = False
    total_steps: int | None = Field(default=None, gt=0)
    skip_unreadable: bool = False
    miro_lambda: float = Field(default=1.0, ge=0)
    templates: list[str] = Field(default=_TEMPLATES, min_length=1)
    class_words: dict[str, Words] = {}
    head: Literal["linear", "cosine"] = "linear"
    head_start: Literal["auto", "text", "means"] = "auto"
    head_lr_scale: float | None = Field(default=None, ge=0)
    gate: bool = False
    averaging: bool = False
    averaging_delay: int = Field(default=100, ge=0)
    lora_rank: int = Field(default=0, ge=0)
    lora_lr_scale: float = Field(default=0.2, ge=0)

    @field_validator("templates")
    @classmethod
    def _each_has_a_place(cls, templates: list[str]) -> list[str]:
        if not all("{}" in template for template in templates):
            raise ValueError("sentences that each have {} where the class goes")
        return templates

    def for_algorithm(self, name: str) -> Self:
        """These settings, with the algorithm's own defaults for those that were not given."""
        own = _DEFAULTS_BY_ALGORITHM.get(name, {})
        changes = {key: own[key] for key in own.keys() - self.model_fields_set}
        if name in _WITHOUT_PROMPTS:  # it has no use for them, and its records must not claim any
            changes |= {key: own.get(key, Settings.model_fields[key].default) for key in _PARTS}
        if name == "LogisticProbe":
            changes["data_augmentation"] = False
        return self.model_copy(update=changes)

    def lasting(self, steps: int) -> "Settings":
        """These settings for a run of `steps` steps."""
        if self.total_steps not in (None, steps):
            raise InputError(
                f"setting total_steps is {self.total_steps}, but the run has {steps} steps: "
                "leave it out, and give the number as steps"
            )
        return self.model_copy(update={"total_steps": steps})


class FederatedSettings(Settings):
    """What `csvpt federate` and the Flower app take."""

    n_clients: int = Field(default=20, gt=0)
    clients_per_round: int = Field(default=5, gt=0)
    client_split: Literal["one-domain", "mixed", "equal-classes"] = "one-domain"
    local_epochs: int = Field(default=1, gt=0)
    n_context: int = Field(default=16, gt=0)
    n_domain_prompts: int | None = Field(default=None, gt=0)
    domain_words: list[Words] = []
    diprompt_lambda: float = Field(default=1.0, ge=0)
    diprompt_beta: float = Field(default=0.2, gt=0)


AnySettings = TypeVar("AnySettings", bound=Settings)


def draw_lr(algorithm: str, random: RandomState) -> float:
    return float(10 ** random.uniform(*_LR_RANGE_BY_ALGORITHM.get(algorithm, _LR_RANGE)))


def parse_settings(values: Mapping[str, Any], *, from_text: bool = False) -> Settings:
    return parse_as(Settings, values, from_text=from_text)


def parse_as(
    kind: type[AnySettings], values: Mapping[str, Any], *, from_text: bool = False
) -> AnySettings:
    """Validate `values`. Only command-line text may spell a number or a flag as a string."""
    if from_text:
        values = {key: from_command_line(key, text) for key, text in values.items()}
    try:
        settings = kind.model_validate(dict(values), strict=not from_text)
    except ValidationError as error:
        expected: dict[str, list[str]] = {}
        for problem in error.errors():
            wanted = problem["msg"].removeprefix("Input should be ").removeprefix("Value error, ")
            expected.setdefault(str(problem["loc"][0]), []).append(wanted)
        raise InputError(
            "; ".join(
                f"setting {key} is {values[key]!r}, but should be {' or '.join(wanted)}"
                if key in kind.model_fields
                else unknown("setting", key, kind.model_fields)
                for key, wanted in expected.items()
            )
        ) from None
    if settings.reference and settings.compile is True:
        raise InputError("the reference model is never compiled: set reference or compile to false")
    return settings


def from_command_line(key: str, text: str) -> Any:
    if key not in STRUCTURED:
        return text
    if key != "class_words" and not text.startswith("["):
        return [text] if key == "templates" else [words.strip() for words in text.split(",")]
    try:
        return json.loads(text)
    except ValueError as error:
        raise InputError(
            f"setting {key} is no valid JSON ({error}): "
            "put its texts in straight double quotes, and the whole in single ones"
        ) from error


def unknown(kind: str, name: str, known: Iterable[str]) -> str:
    """The message for a name that is not among `known`, with the nearest one that is."""
    by_folded = {choice.casefold(): choice for choice in known}
    if close := get_close_matches(name.casefold(), by_folded, n=1):
        return f"unknown {kind} {name!r}: did you mean {by_folded[close[0]]!r}?"
    return f"unknown {kind} {name!r}: choose from {', '.join(by_folded.values())}"
