"""Class and domain names -> the words and sentences that a text tower reads."""

import re
from collections.abc import Sequence
from functools import lru_cache
from unicodedata import normalize

import torch
from torch import Tensor
from torch.nn import functional as F

from .backbones import has_text_tower, load_text_tower
from .backbones.text_tower import TextTower
from .config import Settings, unknown
from .errors import InputError


def as_words(name: str) -> str:
    """`Alarm_Clock` and `AlarmClock` both read "alarm clock"."""
    spaced = re.sub(r"_|(?<=[a-z]{2})(?=[A-Z][a-z])", " ", normalize("NFC", name))
    return " ".join(spaced.lower().split())


def class_words(classes: Sequence[str], settings: Settings) -> list[str]:
    """The user's words for each class, and else its name's."""
    names = [normalize("NFC", name) for name in classes]
    given = {normalize("NFC", name): words for name, words in settings.class_words.items()}
    if strays := [name for name in given if name not in names]:
        raise InputError(f"setting class_words: {unknown('class', strays[0], names)}")
    return [given.get(name) or as_words(name) for name in names]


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


def text_head(classes: Sequence[str], settings: Settings) -> tuple[Tensor, float]:
    """The classes' embeddings and the model's temperature. The tower itself is not kept."""
    words = class_words(classes, settings)
    return _text_head(settings.backbone, tuple(words), tuple(settings.templates))


@lru_cache(maxsize=8)  # for the later jobs of a process
def _text_head(
    backbone: str, words: tuple[str, ...], templates: tuple[str, ...]
) -> tuple[Tensor, float]:
    with torch.inference_mode(False):
        tower = load_text_tower(backbone)
        check_distinct(tower, words)
        return sentence_embeddings(tower, words, templates), tower.scale


def starts_from_text(classes: Sequence[str], settings: Settings) -> bool:
    """Whether a cosine head does. Left to itself, it does not take mere numbers for names."""
    if settings.head_start != "auto":
        return settings.head_start == "text"
    named = any(c.isalpha() for words in class_words(classes, settings) for c in words)
    return bool(settings.class_words) or (named and has_text_tower(settings.backbone))


def check_words(classes: Sequence[str], settings: Settings) -> None:
    """Raise now what starting the head would, before any image is read."""
    class_words(classes, settings)
    if settings.head == "cosine" and starts_from_text(classes, settings):
        text_head(classes, settings)
