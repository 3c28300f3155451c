"""`csvpt predict`."""

from collections.abc import Callable, Sequence
from itertools import chain
from json import dumps
from pathlib import Path
from typing import Annotated

from tqdm import tqdm
from typer import Argument, Option

from ..display import csv_line, for_spreadsheet, notify, visible
from ..errors import InputError
from .options import StoredRun


def predict(
    run: StoredRun,
    images: Annotated[list[Path], Argument(metavar="IMAGE_OR_FOLDER...")],
    json: Annotated[bool, Option("--json", help="One JSON object a line.")] = False,
    csv: Annotated[bool, Option("--csv", help="CSV, with every class's probability.")] = False,
    as_domainbed: Annotated[
        bool, Option("--as-domainbed", help="Ignore EXIF rotation and transparency, as it does.")
    ] = False,
    bit_depth: Annotated[
        int | None,
        Option(min=8, max=16, help="The bits in use in 16-bit files. Default: the run's."),
    ] = None,
) -> None:
    """Label images. Prints each one's path, label and probability.

    Example: csvpt predict run new_photos --json
    """
    if json and csv:
        raise InputError("--json and --csv are two formats: choose one")
    from ..data.decoding import refusing_truncated_files
    from ..hardware import default_device
    from ..runs.loading import load
    from ..runs.predicting import images_at, probabilities

    form = "json" if json else "csv" if csv else "text"
    # An unreadable image costs none of the others: it is named, and the end is an error.
    paths = chain(*map(images_at, images))
    model = load(run).to(default_device())
    write, failures = _writer(form, model.classes), 0
    with refusing_truncated_files(), tqdm(unit="image", delay=2, leave=False) as bar:
        for path, result in probabilities(model, paths, as_domainbed, bit_depth):
            if isinstance(result, InputError):
                failures += 1
                notify(str(result))
            else:
                by_class = dict(zip(model.classes, result, strict=True))
                write(path, max(by_class, key=by_class.__getitem__), by_class)
            bar.update()
    if failures:
        raise InputError(f"{failures} of {bar.n} images can't be read; the others are labelled")


def _writer(form: str, classes: Sequence[str]) -> Callable[[str, str, dict[str, float]], object]:
    """It takes a path, its label and the probabilities."""
    if form == "json":
        return lambda path, label, by_class: print(
            dumps({"path": path, "label": label, "probabilities": by_class})
        )
    if form == "csv":
        print(csv_line(["path", "label", "probability", *(f"p({name})" for name in classes)]))
        return lambda path, label, by_class: print(
            csv_line(
                [
                    *(for_spreadsheet(path), for_spreadsheet(label)),
                    *(f"{p:.6f}" for p in (by_class[label], *by_class.values())),
                ]
            )
        )
    return lambda path, label, by_class: print(
        f"{visible(path)}\t{visible(label)}\t{by_class[label]:.3f}"
    )
