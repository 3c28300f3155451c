"""Image files -> a stored model's probabilities."""

import os
from collections.abc import Iterable, Iterator
from concurrent.futures import ThreadPoolExecutor
from itertools import chain, islice
from pathlib import Path
from typing import Any

import numpy as np
import torch

from ..config import EVAL_BATCH_SIZE
from ..data.decoding import PEAK, looks_shallow, open_image, shallow_error
from ..data.images import normalise, plain_pixels, to_floats
from ..data.listing import EXTENSIONS, find_images
from ..errors import InputError, RunError
from ..hardware import usable_cores
from ..model.classifier import Classifier


@torch.no_grad()
def probabilities(
    model: Classifier, paths: Iterator[str], as_domainbed: bool, bit_depth: int | None
) -> Iterator[tuple[str, list[float] | InputError]]:
    bit_depth, peaks = bit_depth or model._settings.bit_depth, dict[str, Any]()

    def read(path: str) -> np.ndarray | InputError:
        try:
            image = open_image(path, as_domainbed, bit_depth)
            peaks[path] = image.info.get(PEAK)
            return plain_pixels(image, model.image_size)
        except InputError as error:
            return error

    with ThreadPoolExecutor(usable_cores()) as pool:
        while chunk := list(islice(paths, EVAL_BATCH_SIZE)):
            results = list(pool.map(read, chunk))
            # As in training, but a batch at a time: a few dark images are no sign.
            shallow = len(peaks) > 1 and all(map(looks_shallow, peaks.values()))
            if shallow and bit_depth is None:
                raise shallow_error(
                    os.path.dirname(chunk[0]), max(peaks.values()), "give --bit-depth "
                )
            if any(peak is not None and not looks_shallow(peak) for peak in peaks.values()):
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
