"""Picks the strongest backbone and image size whose pass over the images fits the time."""

import math
import time
from collections.abc import Sequence
from dataclasses import dataclass
from typing import NamedTuple

import torch
from timm.models.vision_transformer import Block

from ..backbones import Backbone, load_backbone
from ..config import Settings
from ..data.domains import Domain
from ..data.images import decode
from ..display import duration, notify
from ..errors import InputError
from ..hardware import default_device, describe_device, resolve_precision, run_in, usable_cores
from ..methods.base import Method
from ..training.activations import Activations
from ..training.timing import images_to_time, seconds_of, seconds_to_store
from .request import AutoOptions

SMALL_BACKBONE = "hf:facebook/dinov2-small"
_SHARE = 0.6  # of the time that is left. The rest is for comparing methods.
_BLOCKS = 12
_FILES_TIMED = 8
_DECODINGS = 1.5  # one for the features, and a glance for near copies


class Rung(NamedTuple):
    backbone: str
    size: int
    patch: int
    width: int


# A stronger backbone gains more than any training does, so it has the first claim on the time.
LADDER = [
    *(Rung(name, size, 16, 768) for size in (224, 160) for name in ("siglip-b16", "clip-b16")),
    *(Rung(SMALL_BACKBONE, size, 14, 384) for size in (224, 168, 140, 112, 84, 70, 56)),
]


@dataclass(frozen=True)
class Clock:
    began: float
    seconds: float

    @property
    def used(self) -> float:
        return time.monotonic() - self.began

    @property
    def left(self) -> float:
        return self.seconds - self.used


def choose_backbone(
    request: AutoOptions, domains: Sequence[Domain], clock: Clock
) -> tuple[Backbone, str]:
    """The backbone, and a sentence that says why."""
    settings, device = request.settings(Method), default_device()
    count, reading = sum(len(domain.paths) for domain in domains), seconds_to_decode(domains)
    reading *= _DECODINGS

    def timed(backbone: Backbone) -> float:
        stored = Activations(domains, backbone, settings, device)
        return reading + seconds_to_store(stored, backbone.image_size, device)

    def chosen(backbone: Backbone, seconds: float, why: str) -> tuple[Backbone, str]:
        return backbone, (
            f"{backbone.name} at {backbone.image_size} px, {why}. Here ({describe_device()}), its "
            f"pass over {count:,} images takes about {duration(seconds)} of the "
            f"{duration(clock.seconds)}"
        )

    if "backbone" in request.given:
        backbone = load_backbone(settings.backbone, settings.image_size)
        if (seconds := timed(backbone)) > 0.8 * clock.left:
            raise _too_short(request, backbone.name, backbone.image_size, seconds, clock)
        return chosen(backbone, seconds, "as it was set")
    failures: dict[str, InputError] = {}
    quickest = None
    for rung in _ladder(settings.image_size):
        if rung.backbone in failures:
            continue
        if (seconds := reading + count * _predicted(rung, settings)) <= _SHARE * clock.left:
            try:
                backbone = load_backbone(rung.backbone, rung.size)
            except InputError as error:
                failures[rung.backbone] = error
                notify(f"{rung.backbone} can't be loaded, so the next backbone is tried")
                continue
            if (seconds := timed(backbone)) <= 1.2 * _SHARE * clock.left:
                return chosen(backbone, seconds, "the strongest that loads and fits the time")
        quickest = rung.backbone, rung.size, seconds
    if quickest is None:
        cause = str([*failures.values()][-1]).partition(". csvpt auto")[0]
        raise InputError(f"none of {', '.join(failures)} can be loaded: {cause}")
    raise _too_short(request, *quickest, clock)


def seconds_to_decode(domains: Sequence[Domain]) -> float:
    """All the images, on all cores."""
    files = [(domain, path) for domain in domains for path in domain.paths]
    sample = files[:: math.ceil(len(files) / _FILES_TIMED)]
    seconds = seconds_of(
        lambda: [decode(path, 112, domain, ["plain"]) for domain, path in sample],
        torch.device("cpu"),
    )
    return seconds / len(sample) * len(files) / usable_cores()


def _ladder(size: int | None) -> list[Rung]:
    if size is None:
        return LADDER
    if rungs := [rung._replace(size=size) for rung in LADDER if size % rung.patch == 0]:
        return list(dict.fromkeys(rungs))
    raise InputError(f"image_size {size} should be a multiple of 14 or 16, the backbones' patches")


@torch.no_grad()
def _predicted(rung: Rung, settings: Settings) -> float:
    """Seconds an image, from one block of that shape, so that nothing is downloaded in vain."""
    device = default_device()
    with torch.random.fork_rng(devices=[]):
        block = Block(rung.width, rung.width // 64).to(device)
        tokens = torch.randn(images_to_time(device), (rung.size // rung.patch) ** 2, rung.width)
    tokens, precision = tokens.to(device), resolve_precision(settings.precision, device)
    return _BLOCKS * seconds_of(lambda: run_in(precision, block, tokens), device) / len(tokens)


def _too_short(
    request: AutoOptions, name: str, size: int, seconds: float, clock: Clock
) -> InputError:
    needed = math.ceil((clock.used + seconds / _SHARE) * 1.1 / 60)
    return InputError(
        f"--minutes {request.minutes:g} is too short for these images here ({describe_device()}): "
        f"{name} at {size} px needs --minutes {needed}"
    )
