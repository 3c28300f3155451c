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
    """Say whether a new site is like the training images, without labels.

    Example: csvpt check run new_site
    """
    from ..runs.sites import check_images

    model, reading = loaded_for_reading(run, assignments)
    found = check_images(model, images, reading)
    if json:
        print(dumps(found))
        return
    print(f"Checked {found['images_used']:,} of {found['images']:,} images. Copies count once.")
    print(f"Unfamiliar images: {found['unfamiliar_share']:.0%}. About 5% is usual.")
    print(
        "The site has drifted from the labelled training images."
        if found["drifted"]
        else "No drift was found."
    )
    if found["trusted"]:
        accuracy, (low, high) = found["expected_accuracy"], found["expected_range"]
        print(
            f"Expected accuracy: {accuracy:.0%} ({low:.0%} to {high:.0%}), as on held-out images."
        )
    else:
        cause = "" if found["drifted"] else ", since this model was scored on no held-out images"
        print(f"Its accuracy is unknown{cause}. Label some images, and run csvpt evaluate.")
    print("The images most worth labelling:", *map(visible, found["to_label"]), sep="\n  ")
