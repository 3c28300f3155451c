"""Images -> a stored model's probabilities."""

import os
from collections.abc import Iterable, Iterator
from concurrent.futures import ThreadPoolExecutor
from itertools import chain, islice
from pathlib import Path
from threading import Lock
from typing import TYPE_CHECKING, Any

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

if TYPE_CHECKING:
    from .classifier import Classifier

_LOADING = Lock()  # two threads may be handed one Pillow image, which reads its file lazily


def classify(model: "Classifier", images: Any, min_confidence: float) -> list[dict[str, Any]]:
    if not 0 <= min_confidence <= 1:
        raise InputError(f"min_confidence is {min_confidence}, but should be from 0 to 1")
    is_several = images.ndim == 4 if hasattr(images, "ndim") else isinstance(images, Iterable)
    listed = chain.from_iterable(
        images_at(Path(image)) if isinstance(image, str | os.PathLike) else [image]
        for image in (images if is_several and not isinstance(images, str) else [images])
    )
    answers = []
    with refusing_truncated_files():
        for image, result in probabilities(model, listed, False, None):
            if isinstance(result, InputError):
                raise result
            answers.append(answer(image, model.classes, result, min_confidence))
    return answers


def answer(
    image: object, classes: list[str], chances: list[float], min_confidence: float
) -> dict[str, Any]:
    """A line of `predict --json`."""
    by_class = dict(zip(classes, chances, strict=True))
    label = max(by_class, key=by_class.__getitem__) if max(chances) >= min_confidence else None
    path = image if isinstance(image, str) else None
    return {"path": path, "label": label, "probabilities": by_class}


@torch.no_grad()
def probabilities(
    model: "Classifier", paths: Iterator[Any], as_domainbed: bool, bit_depth: int | None
) -> Iterator[tuple[Any, list[float] | InputError]]:
    """In place of a path may stand an image in memory."""
    bit_depth, peaks = bit_depth or model._settings.bit_depth, list[Any]()

    def read(path: Any) -> np.ndarray | InputError:
        try:
            if isinstance(path, str):
                image = open_image(path, as_domainbed, bit_depth)
            else:
                with _LOADING:
                    image = from_memory(path, bit_depth)
            peaks.append(image.info.get(PEAK))
            return plain_pixels(image, model.image_size)
        except InputError as error:
            return error

    with ThreadPoolExecutor(usable_cores()) as pool:
        while chunk := list(islice(paths, EVAL_BATCH_SIZE)):
            results = list(pool.map(read, chunk))
            # As in training, but a batch at a time: a few dark images are no sign.
            shallow = len(peaks) > 1 and all(map(looks_shallow, peaks))
            if shallow and bit_depth is None:
                place = os.path.dirname(chunk[0]) if isinstance(chunk[0], str) else "memory"
                raise shallow_error(place, max(peaks), "give --bit-depth ")
            if any(peak is not None and not looks_shallow(peak) for peak in peaks):
                bit_depth = bit_depth or 16
            peaks.clear()
            rows: Iterator[list[float]] = iter(())
            if good := [result for result in results if isinstance(result, np.ndarray)]:
                pixels = torch.from_numpy(np.stack(good)).to(next(model.parameters()).device)
                logits = model(normalise(to_floats(pixels)))
                if not logits.isfinite().all():
                    raise RunError("a prediction is not finite")
                rows = iter(logits.softmax(1).tolist())
            for path, result in zip(chunk, results, strict=True):
                yield path, result if isinstance(result, InputError) else next(rows)


def images_at(place: Path) -> Iterable[str]:
    if not place.exists():
        raise InputError(f"there is no image or folder {place}")
    found = find_images(place) if place.is_dir() else iter([str(place)])
    if (first := next(found, None)) is None:
        raise InputError(f"{place} holds no images ({' '.join(EXTENSIONS)})")
    return chain([first], found)
