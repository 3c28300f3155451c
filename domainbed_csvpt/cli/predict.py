"""`csvpt predict`."""

import json
from collections.abc import Sequence
from concurrent.futures import ThreadPoolExecutor
from pathlib import Path

import numpy as np
import torch
from tqdm import tqdm

from ..config import EVAL_BATCH_SIZE
from ..data.folders import EXTENSIONS, find_images
from ..data.images import normalise, open_image, plain_pixels, to_floats
from ..errors import InputError
from ..hardware import default_device, usable_cores
from ..training.guards import check_finite
from ..training.loading import load


@torch.no_grad()
def print_predictions(run: Path, places: Sequence[Path], *, as_json: bool) -> None:
    """An unreadable image costs none of the others: it is named at the end."""
    paths = [path for place in places for path in _images_at(place)]
    device = default_device()
    model = load(run).to(device)
    unreadable = []

    def read(path: str) -> np.ndarray | InputError:
        try:
            return plain_pixels(open_image(path), model.image_size)
        except InputError as error:
            return error

    bar = tqdm(total=len(paths), unit="image", delay=2, leave=False)
    with ThreadPoolExecutor(usable_cores()) as pool, bar:
        for start in range(0, len(paths), EVAL_BATCH_SIZE):
            chunk = paths[start : start + EVAL_BATCH_SIZE]
            results = list(zip(chunk, pool.map(read, chunk), strict=True))
            unreadable += [str(result) for _, result in results if isinstance(result, InputError)]
            good = [(path, result) for path, result in results if isinstance(result, np.ndarray)]
            if good:
                pixels = torch.from_numpy(np.stack([image for _, image in good])).to(device)
                logits = model(normalise(to_floats(pixels)))
                check_finite(logits, "a prediction")
                for (path, _), row in zip(good, logits.softmax(1).tolist(), strict=True):
                    print(_line(path, dict(zip(model.classes, row, strict=True)), as_json))
            bar.update(len(chunk))
    if unreadable:
        raise InputError("; ".join(unreadable))


def _images_at(place: Path) -> list[str]:
    if not place.exists():
        raise InputError(f"there is no image or folder {place}")
    if found := list(find_images(place)) if place.is_dir() else [str(place)]:
        return found
    raise InputError(f"{place} holds no images ({' '.join(EXTENSIONS)})")


def _line(path: str, probabilities: dict[str, float], as_json: bool) -> str:
    label = max(probabilities, key=probabilities.__getitem__)
    if as_json:
        return json.dumps({"path": path, "label": label, "probabilities": probabilities})
    return f"{path}\t{label}\t{probabilities[label]:.3f}"
