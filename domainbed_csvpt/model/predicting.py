"""Labels a stream of images with a stored model."""

import os
from collections.abc import Iterable, Iterator
from concurrent.futures import ThreadPoolExecutor
from itertools import chain, islice
from pathlib import Path
from threading import Lock
from typing import Any

import numpy as np
import torch

from ..config import EVAL_BATCH_SIZE
from ..data.decoding import (
    PEAK,
    from_memory,
    looks_shallow,
    open_image,
    refusing_truncated_files,
    shallow_error,
)
from ..data.images import normalise, plain_pixels, to_floats
from ..data.listing import EXTENSIONS, find_images
from ..errors import InputError, RunError
from ..hardware import usable_cores

Answer = dict[str, Any]  # a line of `predict --json`
Decoded = list[tuple[Any, np.ndarray | InputError]]  # each image, with its pixels or its error

_LOADING = Lock()  # two threads may get the same Pillow image, which reads its file lazily


def classify(
    model: Any, images: Any, min_confidence: float, reject_unfamiliar: bool = False
) -> list[Answer]:
    """Return a `Classifier`'s answer for each image. Raise at the first unreadable one."""
    if not 0 <= min_confidence <= 1:
        raise InputError(f"min_confidence is {min_confidence}, but should be from 0 to 1")
    labeller, answers = Labeller(model, min_confidence, reject_unfamiliar), []
    for batch in decoded_batches(listed(images), model.image_size, model._settings.bit_depth):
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
        if not (readable := readable_images(batch, strict=strict)):
            return []
        images, pixels = zip(*readable, strict=True)
        x = torch.from_numpy(np.stack(pixels)).to(next(self._model.parameters()).device)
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


def readable_images(batch: Decoded, *, strict: bool) -> list[tuple[Any, np.ndarray]]:
    """Return the images that have pixels. With `strict`, raise the error of any other."""
    for _, result in batch:
        if strict and isinstance(result, InputError):
            raise result
    return [(image, result) for image, result in batch if isinstance(result, np.ndarray)]


def decoded_batches(
    images: Iterator[Any], size: int, bit_depth: int | None, as_domainbed: bool = False
) -> Iterator[Decoded]:
    """Decode and resize paths, or images in memory, a batch at a time."""
    peaks = list[Any]()

    def read(source: Any) -> np.ndarray | InputError:
        try:
            if isinstance(source, str):
                image = open_image(source, as_domainbed, bit_depth)
            else:
                with _LOADING:
                    image = from_memory(source, bit_depth)
            peaks.append(image.info.get(PEAK))
            return plain_pixels(image, size)
        except InputError as error:
            return error

    with ThreadPoolExecutor(usable_cores()) as pool:
        while batch := list(islice(images, EVAL_BATCH_SIZE)):
            with refusing_truncated_files():
                results = list(pool.map(read, batch))
            # 16-bit files that use fewer bits look dark. It takes a whole dark batch to tell.
            if bit_depth is None and len(peaks) > 1 and all(map(looks_shallow, peaks)):
                place = os.path.dirname(batch[0]) if isinstance(batch[0], str) else "memory"
                raise shallow_error(place, max(peaks), "give --bit-depth ")
            if any(peak is not None and not looks_shallow(peak) for peak in peaks):
                bit_depth = bit_depth or 16
            peaks.clear()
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
