"""Turns class and domain names into the words and sentences that a text tower reads."""

import json
import re
from collections.abc import Sequence
from functools import lru_cache
from typing import Literal
from unicodedata import name as character_name
from unicodedata import normalize

import torch
from pydantic import Field, field_validator
from torch import Tensor
from torch.nn import functional as F

from ..backbones import Backbone, load_text_tower
from ..backbones.text_tower import TextTower
from ..config import Settings, Words, unknown
from ..display import notify
from ..errors import InputError

# The numbers before the names in `001.Dog` and `n02085620-Chihuahua`, and in `01_cat`.
_INDEX = re.compile(r"\A\s*(\d+[.)]|n\d{8}[-_ ])[ _]*(?=[^\W\d_])")
_MAYBE_INDEX = re.compile(r"\d+[- ]+([^\W\d].*)")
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
    """Return a name as words: `Alarm_Clock` and `001.AlarmClock` both give "alarm clock"."""
    spaced = re.sub(r"_|(?<=[a-z]{2})(?=[A-Z][a-z])", " ", _INDEX.sub("", normalize("NFC", name)))
    return " ".join(spaced.lower().split())


def class_words(classes: Sequence[str], settings: WordSettings) -> list[str]:
    """Return the words for each class: those in the settings, or else those of its name."""
    names = [normalize("NFC", name) for name in classes]
    given = {normalize("NFC", name): words for name, words in settings.class_words.items()}
    if wrong := [name for name in given if name not in names]:
        raise InputError(f"setting class_words: {unknown('class', wrong[0], names)}")
    words = [as_words(name) for name in names]
    # In `30_km` the number has a meaning. It is an index where all have one, from 0 or 01 on.
    rests = [match[1] for match in map(_MAYBE_INDEX.fullmatch, words) if match]
    if len(set(rests)) == len(words) and any(text.startswith("0") for text in words):
        words = rests
    return [given.get(name) or text for name, text in zip(names, words, strict=True)]


def coded_classes(classes: Sequence[str], settings: WordSettings) -> list[str]:
    """Return the classes that have only a code for a name, such as `n01443537` or `cls_07`."""
    given = {normalize("NFC", name) for name in settings.class_words}
    names = {name: as_words(name) for name in classes if normalize("NFC", name) not in given}
    # One word and a number: only the number tells `defect_1` from `defect_2`.
    stems = [match and match[1] for match in map(_NUMBERED.fullmatch, names.values())]
    if len(names) == len(classes) and all(stems) and len(set(stems)) == 1:
        return list(names)
    return [name for name, words in names.items() if _CODE.fullmatch(words)]


def foreign_classes(classes: Sequence[str], settings: WordSettings) -> list[str]:
    """Return the classes whose words are mostly not in the Latin alphabet."""

    def is_foreign(text: str) -> bool:
        latin = ["LATIN" in character_name(c, "") for c in text if c.isalpha()]
        return 2 * sum(latin) < len(latin)

    words = class_words(classes, settings)
    return [name for name, text in zip(classes, words, strict=True) if is_foreign(text)]


def unreadable_classes(
    backbone: Backbone, classes: Sequence[str], settings: WordSettings
) -> list[str]:
    """Return the classes whose names tell this backbone's text tower nothing."""
    foreign = foreign_classes(classes, settings) if backbone.english_only else []
    return coded_classes(classes, settings) or foreign


def check_words(backbone: Backbone, classes: Sequence[str], settings: WordSettings) -> None:
    """Raise if the backbone can't read these class names, since its text head would be noise."""
    if not backbone.has_text_tower:
        raise InputError(
            f"backbone {backbone.name} has no text tower to read the class names: "
            "use clip-b16, siglip-b16 or another CLIP or SigLIP"
        )
    class_words(classes, settings)
    if codes := unreadable_classes(backbone, classes, settings):
        fault = "are codes, which tell a text tower nothing: give each its words"
        if not coded_classes(classes, settings):
            fault = (
                f"are not English, and {backbone.name} reads only English: "
                "set backbone=siglip2-b16, give each its English words"
            )
        more = f" and {len(codes) - 3} more" if len(codes) > 3 else ""
        example = json.dumps({codes[0]: "what it shows"}, ensure_ascii=False)
        raise InputError(
            f"the class names {', '.join(codes[:3])}{more} {fault} with the setting class_words, "
            f"as in {example}, or train without text, as LogisticProbe and head_start=means do"
        )
    if isinstance(settings, TextSettings):
        text_head(backbone, classes, settings)


def check_distinct(tower: TextTower, words: Sequence[str], setting: str = "class_words") -> None:
    """Raise if two of the texts have the same tokens, as words outside the vocabulary may."""
    seen: dict[tuple[int, ...], str] = {}
    for text, row in zip(words, tower.tokenize(words).tolist(), strict=True):
        if tuple(row) in seen:
            raise InputError(
                f"the text tower can't tell {seen[tuple(row)]!r} from {text!r}: "
                f"give other words with the setting {setting}"
            )
        seen[tuple(row)] = text
    # CLIP has a token for each common English word, and spells other words out in pieces.
    single = dict.fromkeys(
        re.findall(r"[^\W\d_]{3,}", " ".join(words)) if tower.english_only else ()
    )
    rare = [word for word in single if len(tower.vectors(word)) > 1]
    if 2 * len(rare) > len(single):
        notify(
            f"most of the names, such as {', '.join(rare[:3])}, are not common English words, and "
            f"CLIP reads such names poorly: give English words with the setting {setting}, or "
            "for another language set backbone=siglip2-b16"
        )


def sentence_embeddings(tower: TextTower, words: Sequence[str], templates: Sequence[str]) -> Tensor:
    """Return a unit vector for each of `words`: its mean embedding over the templates."""
    sentences = [template.replace("{}", text) for text in words for template in templates]
    return F.normalize(tower.encode(sentences).unflatten(0, (len(words), -1)).mean(1), dim=-1)


def text_head(
    backbone: Backbone, classes: Sequence[str], settings: TextSettings
) -> tuple[Tensor, float]:
    """Return the classes' embeddings and the model's temperature. The tower itself is not kept."""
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
    """Return whether a cosine head starts from the class names. By default, if it can read them."""
    if settings.head_start != "auto":
        return settings.head_start == "text"
    return bool(settings.class_words) or (
        backbone.has_text_tower and not unreadable_classes(backbone, classes, settings)
    )
