"""Chooses the strongest backbone that can see enough images in the time."""

import math
import time
from collections.abc import Mapping
from contextlib import suppress
from typing import Any, NamedTuple

import numpy as np

from ..backbones import Backbone, load_backbone
from ..data.decoding import open_image
from ..data.domains import Domain
from ..data.images import THUMBNAIL, Plane
from ..display import notify
from ..errors import InputError, describe, is_out_of_memory
from ..hardware import default_device, describe_device, usable_cores
from ..methods.base import Method
from ..training.activations import Activations
from ..training.prepare import RunData
from ..training.timing import seconds_to_encode, seconds_without_weights
from .options import AutoOptions
from .sample import class_counts, draw

SMALL_BACKBONE = "hf:facebook/dinov2-small"
_ENOUGH_A_CLASS = 8
_SHARE = 0.7  # of the time that is left, in which a backbone must see that many
_OVERHEAD = 0.004  # seconds an image, to look for its copies and to fit the heads


class Candidate(NamedTuple):
    name: str
    patch: int
    width: int = 768


# `results/auto` compares the first four in equal time. The last reads no text, and is for when
# no other loads.
BACKBONES = [
    *(Candidate(name, 16) for name in ("siglip2-b16", "siglip-b16")),
    *(Candidate("clip-b32", 32), Candidate("clip-b16", 16)),
    Candidate(SMALL_BACKBONE, 14, 384),
]


class Choice(NamedTuple):
    backbone: Backbone
    seconds: float  # for one image
    why: str
    reading: float  # the part of those seconds that is not the backbone's


def choose_backbone(options: AutoOptions, data: RunData, earlier: Mapping[str, Any]) -> Choice:
    """Load the first backbone that works. `earlier` is an unfinished run's `auto.json`."""
    settings, device = options.settings(Method), default_device()
    reading = _OVERHEAD + _seconds_to_decode(draw(data, False, 16, options.seed).files)
    counts = class_counts(data)[[i not in data.tests for i in range(len(data.domains))]].sum(0)
    names, reason = [settings.backbone], "as it was set"
    if "backbone" not in options.given:
        reason = "the strongest that loads and can see enough images"
        enough = int(counts.clip(max=_ENOUGH_A_CLASS).sum())
        names = [earlier["backbone"]] if earlier else _ranked(options, enough, reading)
    for name in names:
        try:
            backbone = load_backbone(name, settings.image_size)
            seconds = reading + seconds_to_encode(Activations([], backbone, settings, device))
            break
        except (InputError, MemoryError, RuntimeError) as error:
            if name == names[-1] or not (isinstance(error, InputError) or is_out_of_memory(error)):
                raise
            notify(f"{name} is passed over: {describe(error).partition('. Check the name')[0]}")
    if (needed := seconds * (counts > 0).sum() / _SHARE / 60) > options.minutes:
        raise InputError(
            f"--minutes {options.minutes:g} is too short for one image of each class here "
            f"({describe_device()}): {backbone.name} needs --minutes {math.ceil(needed) + 1}"
        )
    why = f"{backbone.name} at {backbone.image_size} px, {reason}. Here ({describe_device()})"
    why += f", it takes about {seconds:.2g} seconds an image"
    return Choice(backbone, seconds, why, reading)


def _seconds_to_decode(files: Domain) -> float:
    """Time some images, for half a second at most. Every core will decode."""
    began, times = time.perf_counter(), [0.0]
    for path in files.paths:
        with suppress(InputError):
            image = open_image(path, files.as_domainbed)
            THUMBNAIL.of(image), Plane(224).of(image)
        times.append(time.perf_counter() - began)
        if times[-1] > 0.5:
            break
    return float(np.median(np.diff(times))) / usable_cores() if files.paths else 0.0


def _ranked(options: AutoOptions, images: int, reading: float) -> list[str]:
    """Return the backbones that are fast enough, strongest first, and then the fastest others."""
    settings = options.settings(Method)
    size = settings.image_size or 224
    if not (usable := [candidate for candidate in BACKBONES if size % candidate.patch == 0]):
        raise InputError(f"image_size {size} should be a multiple of 14 or 16, the patch sizes")
    shapes = {c.name: ((size // c.patch) ** 2, c.width) for c in usable}
    seconds = {shape: seconds_without_weights(*shape, settings) for shape in {*shapes.values()}}
    costs = {name: images * (reading + seconds[shape]) for name, shape in shapes.items()}
    limit = _SHARE * options.seconds_left
    return sorted(costs, key=lambda name: (name == SMALL_BACKBONE, max(costs[name], limit)))
