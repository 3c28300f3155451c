"""`csvpt predict`."""

from collections.abc import Callable, Sequence
from itertools import chain
from json import dumps
from pathlib import Path
from typing import Annotated, Any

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
    min_confidence: Annotated[
        float, Option(metavar="P", help="Give no label where its probability is under this.")
    ] = 0.0,
) -> None:
    """Label images. Prints each one's path, label and probability.

    Example: csvpt predict run new_photos --json
    """
    if json and csv:
        raise InputError("--json and --csv are two formats: choose one")
    if not 0 <= min_confidence <= 1:
        raise InputError(f"--min-confidence is {min_confidence:g}, but should be from 0 to 1")
    from ..data.decoding import refusing_truncated_files
    from ..hardware import default_device
    from ..model.predicting import answer, images_at, probabilities
    from ..runs.loading import load

    form = "json" if json else "csv" if csv else "text"
    # An unreadable image costs none of the others: it is named, and the end is an error.
    paths = chain(*map(images_at, images))
    model = load(run).to(default_device())
    write, count, failures, abstained = _writer(form, model.classes), 0, 0, 0
    with refusing_truncated_files(), tqdm(unit="image", delay=2, leave=False) as bar:
        for path, result in probabilities(model, paths, as_domainbed, bit_depth):
            if isinstance(result, InputError):
                failures += 1
                notify(str(result))
            else:
                write(line := answer(path, model.classes, result, min_confidence))
                abstained += line["label"] is None
            count += 1
            bar.update()
    if abstained:
        notify(f"{abstained} of {count} images are under --min-confidence, and have no label")
    if failures:
        raise InputError(f"{failures} of {count} images can't be read; the others are labelled")


def _writer(form: str, classes: Sequence[str]) -> Callable[[dict[str, Any]], None]:
    def write(line: dict[str, Any]) -> None:
        names, chances = (line["path"], line["label"] or ""), line["probabilities"].values()
        if form == "json":
            print(dumps(line))
        elif form == "csv":
            numbers = (f"{p:.6f}" for p in (max(chances), *chances))
            print(csv_line([*map(for_spreadsheet, names), *numbers]))
        else:
            print(*map(visible, names), f"{max(chances):.3f}", sep="\t")

    if form == "csv":
        print(csv_line(["path", "label", "probability", *(f"p({name})" for name in classes)]))
    return write
