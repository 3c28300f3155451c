"""`csvpt predict`."""

import csv
import json
import sys
from collections.abc import Callable, Iterable, Iterator, Sequence
from concurrent.futures import ThreadPoolExecutor
from itertools import chain, islice
from pathlib import Path

import numpy as np
import torch
from tqdm import tqdm

from ..config import EVAL_BATCH_SIZE
from ..data.decoding import open_image, refusing_truncated_files
from ..data.images import normalise, plain_pixels, to_floats
from ..data.listing import EXTENSIONS, find_images
from ..display import for_spreadsheet, visible
from ..errors import InputError
from ..hardware import default_device, usable_cores
from ..model import Classifier
from ..training.guards import check_finite
from ..training.loading import load

Writer = Callable[[str, str, dict[str, float]], object]  # path, label, probabilities


def print_predictions(run: Path, places: Sequence[Path], form: str, *, as_domainbed: bool) -> None:
    """An unreadable image costs none of the others: it is named, and the end is an error."""
    paths = chain(*map(_images_at, places))
    model = load(run).to(default_device())
    write, failures = _writer(form, model.classes), 0
    with refusing_truncated_files(), tqdm(unit="image", delay=2, leave=False) as bar:
        for path, result in _predict(model, paths, as_domainbed):
            if isinstance(result, InputError):
                failures += 1
                bar.write(visible(f"csvpt: {result}"), file=sys.stderr)
            else:
                by_class = dict(zip(model.classes, result, strict=True))
                write(path, max(by_class, key=by_class.__getitem__), by_class)
            bar.update()
    if failures:
        raise InputError(f"{failures} of {bar.n} images can't be read; the others are labelled")


@torch.no_grad()
def _predict(
    model: Classifier, paths: Iterator[str], as_domainbed: bool
) -> Iterator[tuple[str, list[float] | InputError]]:
    def read(path: str) -> np.ndarray | InputError:
        try:
            return plain_pixels(open_image(path, as_domainbed), model.image_size)
        except InputError as error:
            return error

    with ThreadPoolExecutor(usable_cores()) as pool:
        while chunk := list(islice(paths, EVAL_BATCH_SIZE)):
            results = list(pool.map(read, chunk))
            rows: Iterator[list[float]] = iter(())
            if good := [result for result in results if isinstance(result, np.ndarray)]:
                pixels = torch.from_numpy(np.stack(good)).to(model.head.weight.device)
                logits = model(normalise(to_floats(pixels)))
                check_finite(logits, "a prediction")
                rows = iter(logits.softmax(1).tolist())
            for path, result in zip(chunk, results, strict=True):
                yield path, result if isinstance(result, InputError) else next(rows)


def _images_at(place: Path) -> Iterable[str]:
    if not place.exists():
        raise InputError(f"there is no image or folder {place}")
    found = find_images(place) if place.is_dir() else iter([str(place)])
    if (first := next(found, None)) is None:
        raise InputError(f"{place} holds no images ({' '.join(EXTENSIONS)})")
    return chain([first], found)


def _writer(form: str, classes: Sequence[str]) -> Writer:
    if form == "json":
        return lambda path, label, by_class: print(
            json.dumps({"path": path, "label": label, "probabilities": by_class})
        )
    if form == "csv":
        table = csv.writer(sys.stdout, lineterminator="\n")
        table.writerow(["path", "label", "probability", *(f"p({name})" for name in classes)])
        return lambda path, label, by_class: table.writerow(
            [
                *(for_spreadsheet(path), for_spreadsheet(label)),
                *(f"{p:.6f}" for p in (by_class[label], *by_class.values())),
            ]
        )
    return lambda path, label, by_class: print(
        f"{visible(path)}\t{visible(label)}\t{by_class[label]:.3f}"
    )
