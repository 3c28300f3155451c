"""`csvpt check`."""

from json import dumps
from pathlib import Path
from typing import Annotated

from typer import Argument, Option

from ..display import visible
from .adapt import loaded_for_reading
from .options import Assignments, StoredRun


def check(
    run: StoredRun,
    images: Annotated[list[Path], Argument(help="Images or folders. No labels are read.")],
    json: Annotated[bool, Option("--json", help="One JSON object.")] = False,
    assignments: Assignments = None,
) -> None:
    """Estimate how well a model does at a new site, without labels.

    Example: csvpt check run new_site
    """
    from ..runs.sites import check_images

    model, reading = loaded_for_reading(run, assignments)
    found = check_images(model, images, reading)
    if json:
        print(dumps(found))
        return
    low, high = found["expected_range"]
    print(f"Checked {found['images_used']:,} of {found['images']:,} images.")
    print(f"Expected accuracy: {found['expected_accuracy']:.0%} ({low:.0%} to {high:.0%}).")
    if not found["trusted"]:
        print(
            "This estimate can't be trusted: the model has seen too little that is like this site."
        )
    print(f"Unfamiliar images: {found['unfamiliar_share']:.0%}. About 5% is usual.")
    print("The site has drifted: try csvpt adapt." if found["drifted"] else "No drift was found.")
    print("The images most worth labelling:", *map(visible, found["to_label"]), sep="\n  ")
