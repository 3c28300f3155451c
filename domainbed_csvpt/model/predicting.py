"""Labels a stream of images with a stored model."""

import os
from collections.abc import Iterable, Iterator, Sequence
from itertools import chain, islice
from pathlib import Path
from typing import Any

import numpy as np
import torch

from ..config import EVAL_BATCH_SIZE, Settings
from ..data.decoding import open_image, refusing_truncated_files
from ..data.deep import LEVELS, outside, refuse_faint
from ..data.images import Plane, normalise, to_floats
from ..data.listing import EXTENSIONS, find_images
from ..data.store import Rows
from ..errors import InputError, RunError
from ..hardware import prefetched

Answer = dict[str, Any]  # a line of `predict --json`
Decoded = list[tuple[Any, list[Any] | InputError]]  # each image, with its planes or its error


def classify(
    model: Any, images: Any, min_confidence: float, reject_unfamiliar: bool = False
) -> list[Answer]:
    """Return a `Classifier`'s answer for each image. Raise at the first unreadable one."""
    if not 0 <= min_confidence <= 1:
        raise InputError(f"min_confidence is {min_confidence}, but should be from 0 to 1")
    labeller, answers = Labeller(model, min_confidence, reject_unfamiliar), []
    for batch in decoded_batches(listed(images), [Plane(model.image_size)], model._settings):
        answers += labeller.answers(batch, strict=True)
    return answers


class Labeller:
    """Gives a `Classifier`'s answers. An answer that is rejected has the label None."""

    def __init__(self, model: Any, min_confidence: float, reject_unfamiliar: bool) -> None:
        self._model, self._min_confidence, self._rejects = model, min_confidence, reject_unfamiliar
        try:
            self._unfamiliarity = model._unfamiliarity()
        except InputError:  # the run has no statistics
            if reject_unfamiliar:
                raise
            self._unfamiliarity = None

    @torch.no_grad()
    def answers(self, batch: Decoded, *, strict: bool) -> list[Answer]:
        """Return the answers for the readable images. With `strict`, any other is an error."""
        images, planes = readable_images(batch, strict=strict)
        if not images:
            return []
        x = torch.from_numpy(planes[0]).to(next(self._model.parameters()).device)
        features, logits = self._model._score(normalise(to_floats(x)))
        if not logits.isfinite().all():
            raise RunError("a prediction is not finite")
        scores = self._unfamiliarity(features).tolist() if self._unfamiliarity else [None] * len(x)
        return list(map(self._answer, images, logits.softmax(1).tolist(), scores))

    def _answer(self, image: object, probabilities: list[float], score: float | None) -> Answer:
        unfamiliar = None if score is None else score > self._unfamiliarity.threshold
        classes, top = self._model.classes, max(probabilities)
        rejected = top < self._min_confidence or (self._rejects and unfamiliar)
        return {
            "path": image if isinstance(image, str) else None,
            "label": None if rejected else classes[probabilities.index(top)],
            "probabilities": dict(zip(classes, probabilities, strict=True)),
            "unfamiliar": unfamiliar,
            "unfamiliarity": score,
        }


def readable_images(batch: Decoded, *, strict: bool) -> tuple[list[Any], list[Rows]]:
    """Return the readable images, and their pixels in each plane. `strict` refuses others."""
    for _, result in batch:
        if strict and isinstance(result, InputError):
            raise result
    good = [(image, result) for image, result in batch if isinstance(result, list)]
    planes = zip(*(rows for _, rows in good), strict=True)
    return [image for image, _ in good], [np.stack([r["pixels"] for r in rows]) for rows in planes]


def decoded_batches(
    images: Iterator[Any], planes: Sequence[Plane], settings: Settings, as_domainbed: bool = False
) -> Iterator[Decoded]:
    """Decode and resize paths, or images in memory, a batch at a time. Nothing is cached."""
    ends, may_be_faint = settings.black_to_white, not settings.bit_depth

    def read(source: Any) -> list[Any] | InputError:
        try:
            image = open_image(source, as_domainbed, ends)
        except InputError as error:
            return error
        if (levels := image.info.get(LEVELS)) and (cause := outside(levels, ends)):
            name = source if isinstance(source, str) else "in memory"
            return InputError(f"can't read the image {name} ({cause})")
        return [plane.of(image) for plane in planes]

    while batch := list(islice(images, EVAL_BATCH_SIZE)):
        with refusing_truncated_files():
            results = list(prefetched(read, batch))
        levels = np.array([rows[0]["levels"] for rows in results if isinstance(rows, list)])
        if may_be_faint and levels.any():  # the first sound batch ends the doubt
            place = os.path.dirname(batch[0]) if isinstance(batch[0], str) else "memory"
            refuse_faint(levels, ends, place, ("--bit-depth ", "--value-range="))
            may_be_faint = False
        yield list(zip(batch, results, strict=True))


def listed(images: Any) -> Iterator[Any]:
    """Yield the single images in one, or a list, of: files, folders, Pillow images and arrays."""
    is_several = images.ndim == 4 if hasattr(images, "ndim") else isinstance(images, Iterable)
    for image in images if is_several and not isinstance(images, str) else [images]:
        yield from images_at(Path(image)) if isinstance(image, str | os.PathLike) else [image]


def images_at(place: Path) -> Iterable[str]:
    """Return the paths of the images in a folder, or of one file. Raise now if there are none."""
    if not place.exists():
        raise InputError(f"there is no image or folder {place}")
    found = find_images(place) if place.is_dir() else iter([str(place)])
    if (first := next(found, None)) is None:
        raise InputError(f"{place} holds no images ({' '.join(EXTENSIONS)})")
    return chain([first], found)
