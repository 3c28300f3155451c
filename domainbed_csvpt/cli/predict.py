"""`csvpt predict`."""

from collections.abc import Callable, Sequence
from itertools import chain
from json import dumps
from pathlib import Path
from typing import Annotated, Any

from typer import Argument, Option

from ..display import csv_line, for_spreadsheet, notify, progress_bar, visible
from ..errors import InputError
from .options import StoredRun


def predict(
    run: StoredRun,
    images: Annotated[list[Path], Argument(metavar="IMAGE_OR_FOLDER...")],
    json: Annotated[bool, Option("--json", help="One JSON object a line.")] = False,
    csv: Annotated[bool, Option("--csv", help="CSV, with every class's probability.")] = False,
    as_domainbed: Annotated[
        bool, Option("--as-domainbed", help="Ignore EXIF rotation and transparency.")
    ] = False,
    bit_depth: Annotated[
        int | None,
        Option(min=8, max=16, help="The bits in use in 16-bit files. Default: the run's."),
    ] = None,
    value_range: Annotated[
        str | None,
        Option(metavar="LOW,HIGH", help="Black and white in deep images. Default: the run's."),
    ] = None,
    min_confidence: Annotated[
        float, Option(metavar="P", help="Give no label where its probability is under this.")
    ] = 0.0,
    reject_unfamiliar: Annotated[
        bool, Option("--reject-unfamiliar", help="Give no label to images unlike the training set.")
    ] = False,
) -> None:
    """Label images. Prints each one's path, label and probability.

    Example: csvpt predict run new_photos --json
    """
    if json and csv:
        raise InputError("--json and --csv are two formats: choose one")
    if not 0 <= min_confidence <= 1:
        raise InputError(f"--min-confidence is {min_confidence:g}, but should be from 0 to 1")
    from ..config import Settings, from_text, parse_as
    from ..data.images import Plane
    from ..hardware import default_device
    from ..model.predicting import Labeller, decoded_batches, images_at
    from ..runs.loading import load

    paths = chain(*map(images_at, images))
    ends = value_range and from_text(Settings, "value_range", value_range)
    given = parse_as(Settings, {"bit_depth": bit_depth, "value_range": ends})
    model = load(run).to(default_device())
    labeller = Labeller(model, min_confidence, reject_unfamiliar)
    reading = given if given.black_to_white else model._settings
    write = _writer("json" if json else "csv" if csv else "text", model.classes)
    count = failures = unsure = unfamiliar = 0
    with progress_bar(unit="image") as bar:
        for batch in decoded_batches(paths, [Plane(model.image_size)], reading, as_domainbed):
            for _, result in batch:
                if isinstance(result, InputError):  # the other images are still labelled
                    failures += 1
                    notify(str(result))
            for answer in labeller.answers(batch, strict=False):
                write(answer)
                unsure += max(answer["probabilities"].values()) < min_confidence
                unfamiliar += reject_unfamiliar and answer["unfamiliar"]
            count += len(batch)
            bar.update(len(batch))
    if unsure:
        notify(f"{unsure} of {count} images are under --min-confidence, and have no label")
    if unfamiliar:
        notify(f"{unfamiliar} of {count} images are unfamiliar, and have no label")
    if failures:
        raise InputError(f"{failures} of {count} images can't be read; the others are labelled")


def _writer(form: str, classes: Sequence[str]) -> Callable[[dict[str, Any]], None]:
    def write(line: dict[str, Any]) -> None:
        names, values = (line["path"], line["label"] or ""), line["probabilities"].values()
        if form == "json":
            print(dumps(line))
        elif form == "csv":
            numbers = (f"{p:.6f}" for p in (max(values), *values))
            print(csv_line([*map(for_spreadsheet, names), *numbers]))
        else:
            print(*map(visible, names), f"{max(values):.3f}", sep="\t")

    if form == "csv":
        print(csv_line(["path", "label", "probability", *(f"p({name})" for name in classes)]))
    return write
