"""`csvpt adapt`."""

from pathlib import Path
from typing import Annotated, Any

from typer import Option

from ..config import READING
from ..display import visible
from ..errors import InputError
from .options import Assignments, Columns, Images, StoredRun, assigned, cleaning_up, named_columns


def adapt(
    run: StoredRun,
    out: Annotated[Path, Option(metavar="NEW", help="The run folder to write.")],
    unlabelled: Annotated[
        list[Path] | None, Option(metavar="IMAGES", help="An image or a folder. May be repeated.")
    ] = None,
    labelled: Annotated[
        Path | None, Option(metavar="DATA", help="A folder of class folders, or a CSV file.")
    ] = None,
    add_classes: Annotated[
        bool, Option("--add-classes", help="Admit labelled classes that the model lacks.")
    ] = False,
    columns: Columns = None,
    images: Images = None,
    assignments: Assignments = None,
) -> None:
    """Write a model for a new site, from its unlabelled images, a few labelled ones, or both.

    Example: csvpt adapt run --out run_site --unlabelled new_site
    """
    from ..data.reading import check_outside, list_data
    from ..runs.saving import check_new_folder
    from ..runs.sites import adapt_model

    check_new_folder(out)
    if out.resolve().is_relative_to(run.resolve()):
        raise InputError(f"{out} is inside {run}, which adapt leaves as it is: name another folder")
    data = None
    if labelled:
        check_outside(out, labelled)
        data = list_data(labelled, named_columns(columns), trains=False, images=images)
    model, reading = loaded_for_reading(run, assignments)
    new = adapt_model(model, unlabelled or None, data, add_classes, reading)
    with cleaning_up():
        new.save(out)
    print(visible(f"The model for this site is in {out}"))


def loaded_for_reading(run: Path, assignments: list[str] | None) -> tuple[Any, Any]:
    """Return the run's model on the best device, and the settings for reading images."""
    if others := sorted((given := assigned(assignments)).keys() - {*READING}):
        raise InputError(f"the only settings here are {', '.join(READING)}, not {others[0]}")
    from ..config import Settings, parse_as
    from ..hardware import default_device
    from ..methods.settings import typed
    from ..runs.loading import load

    reading = parse_as(Settings, typed(given))
    model = load(run).to(default_device())
    own = {} if reading.black_to_white else model._settings.model_dump(include={*READING[1:]})
    return model, reading.changed(**own)
