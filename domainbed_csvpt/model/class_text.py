"""Class and domain names -> the words and sentences that a text tower reads."""

import json
import re
from collections.abc import Sequence
from functools import lru_cache
from typing import Literal
from unicodedata import normalize

import torch
from pydantic import Field, field_validator
from torch import Tensor
from torch.nn import functional as F

from ..backbones import Backbone, load_text_tower
from ..backbones.text_tower import TextTower
from ..config import Settings, Words, unknown
from ..errors import InputError

_NUMBERED = re.compile(r"([^\W\d]+)\W*\d+")
_CODE = re.compile(
    r"""\W* \d [\W\d]*                              # 0003, 12-4
    | [a-z]{1,3} \W* (0\d+ | \d{5,})                 # n01443537, c07
    | (cls|class|label|lbl|category|id|group|type) (\W* \d+ | \W+ [a-z])
    | (?=.*\d) [0-9a-f]{8} [0-9a-f-]*                # a hash
    """,
    re.VERBOSE,
)


class WordSettings(Settings):
    class_words: dict[str, Words] = {}


class TextSettings(WordSettings):
    templates: list[str] = Field(
        default=[
            "a photo of a {}.",
            "a photo of the {}.",
            "a picture of a {}.",
            "an image of a {}.",
        ],
        min_length=1,
    )

    @field_validator("templates")
    @classmethod
    def _each_has_a_place(cls, templates: list[str]) -> list[str]:
        if not all("{}" in template for template in templates):
            raise ValueError("sentences that each have {} where the class goes")
        return templates


class HeadSettings(TextSettings):
    head: Literal["linear", "cosine"] = "linear"
    head_start: Literal["auto", "text", "means"] = "auto"


def as_words(name: str) -> str:
    """`Alarm_Clock` and `AlarmClock` both read "alarm clock"."""
    spaced = re.sub(r"_|(?<=[a-z]{2})(?=[A-Z][a-z])", " ", normalize("NFC", name))
    return " ".join(spaced.lower().split())


def class_words(classes: Sequence[str], settings: WordSettings) -> list[str]:
    """The user's words for each class, and else its name's."""
    names = [normalize("NFC", name) for name in classes]
    given = {normalize("NFC", name): words for name, words in settings.class_words.items()}
    if strays := [name for name in given if name not in names]:
        raise InputError(f"setting class_words: {unknown('class', strays[0], names)}")
    return [given.get(name) or as_words(name) for name in names]


def coded_classes(classes: Sequence[str], settings: WordSettings) -> list[str]:
    """Those whose names are codes, such as `n01443537`, `cls_07` or `0003`, and have no words."""
    given = {normalize("NFC", name) for name in settings.class_words}
    names = {name: as_words(name) for name in classes if normalize("NFC", name) not in given}
    # One word and a number: only the number tells `defect_1` from `defect_2`.
    stems = [match and match[1] for match in map(_NUMBERED.fullmatch, names.values())]
    if len(names) == len(classes) and all(stems) and len(set(stems)) == 1:
        return list(names)
    return [name for name, words in names.items() if _CODE.fullmatch(words)]


def check_words(backbone: Backbone, classes: Sequence[str], settings: WordSettings) -> None:
    """Refuse to read class names that would give a text head of noise."""
    if not backbone.has_text_tower:
        raise InputError(
            f"backbone {backbone.name} has no text tower to read the class names: "
            "use clip-b16, siglip-b16 or another CLIP or SigLIP"
        )
    class_words(classes, settings)
    if codes := coded_classes(classes, settings):
        more = f" and {len(codes) - 3} more" if len(codes) > 3 else ""
        example = json.dumps({codes[0]: "what it shows"}, ensure_ascii=False)
        raise InputError(
            f"the class names {', '.join(codes[:3])}{more} are codes, which tell a text tower "
            f"nothing: give each its words with the setting class_words, as in {example}, "
            "or train without text, as LogisticProbe and head_start=means do"
        )
    if isinstance(settings, TextSettings):
        text_head(backbone, classes, settings)


def check_distinct(tower: TextTower, words: Sequence[str], mend: str = "class_words") -> None:
    """Words outside a vocabulary all become one token, and so one embedding."""
    seen: dict[tuple[int, ...], str] = {}
    for text, row in zip(words, tower.tokenize(words).tolist(), strict=True):
        if tuple(row) in seen:
            raise InputError(
                f"the text tower can't tell {seen[tuple(row)]!r} from {text!r}: "
                f"give other words with the setting {mend}"
            )
        seen[tuple(row)] = text


def sentence_embeddings(tower: TextTower, words: Sequence[str], templates: Sequence[str]) -> Tensor:
    """A unit vector for each of `words`: the mean over the templates."""
    sentences = [template.replace("{}", text) for text in words for template in templates]
    return F.normalize(tower.encode(sentences).unflatten(0, (len(words), -1)).mean(1), dim=-1)


def text_head(
    backbone: Backbone, classes: Sequence[str], settings: TextSettings
) -> tuple[Tensor, float]:
    """The classes' embeddings and the model's temperature. The tower itself is not kept."""
    words = class_words(classes, settings)
    return _text_head(backbone.pinned_name, tuple(words), tuple(settings.templates))


@lru_cache(maxsize=8)  # for the later jobs of a process
def _text_head(
    backbone: str, words: tuple[str, ...], templates: tuple[str, ...]
) -> tuple[Tensor, float]:
    with torch.inference_mode(False):
        tower = load_text_tower(backbone)
        check_distinct(tower, words)
        return sentence_embeddings(tower, words, templates), tower.scale


def starts_from_text(backbone: Backbone, classes: Sequence[str], settings: HeadSettings) -> bool:
    """Whether a cosine head does. Left to itself, it does not take codes for names."""
    if settings.head_start != "auto":
        return settings.head_start == "text"
    return bool(settings.class_words) or (
        backbone.has_text_tower and not coded_classes(classes, settings)
    )
