"""`csvpt demo`."""

import os
import shutil
from pathlib import Path
from tempfile import TemporaryDirectory, mkdtemp
from typing import Annotated, Any

from typer import Option

from ..config import AUGMENTATIONS, HOLDOUT_FRACTION
from ..display import visible
from ..errors import InputError
from ..files import check_output
from .options import DATA_HELP

_BACKBONE = "hf:facebook/dinov2-small"
_IMAGE_SIZE = 112
_BATCH_SIZE = 8
_STEPS = 50
_MINUTES = 1


def demo(
    data: Annotated[Path | None, Option(help=f"{DATA_HELP} Default: drawn shapes.")] = None,
    card: Annotated[
        Path | None, Option(help="Where to write the model card. Default: a temporary folder.")
    ] = None,
) -> None:
    """Compare LinearProbe and CSVPT on DINOv2-S, with the last domain left out, then run auto.

    Example: csvpt demo
    """
    from .demo_shapes import draw_shapes

    if card:
        check_output(card)
    with TemporaryDirectory(prefix="csvpt-demo-") as scratch:
        os.environ.setdefault("CSVPT_CACHE", str(Path(scratch, "cache")))
        are_shapes = data is None
        if data is None:
            data = Path(scratch, "shapes")
            draw_shapes(data, per_class=20)
        _compare(data, Path(scratch), are_shapes)
        _auto(data, Path(scratch, "auto"), card)


def _auto(data: Path, run: Path, card: Path | None) -> None:
    from ..automl.options import AutoOptions
    from ..automl.running import run_auto
    from ..automl.wording import findings_in_words
    from ..data.reading import list_data
    from ..runs.folder import CARD

    settings = {"backbone": _BACKBONE, "image_size": _IMAGE_SIZE}
    options = AutoOptions(data, run, _MINUTES, [list_data(data)[0][-1].name], 0, {}, settings)
    print("\ncsvpt auto, on the same images and backbone:", flush=True)
    print(*map(visible, findings_in_words(run_auto(options))), sep="\n")
    card = card or Path(mkdtemp(prefix="csvpt-demo-"), CARD)
    shutil.copyfile(run / CARD, card)
    print(f"Open its card in a browser: {card}")


def _compare(data: Path, scratch: Path, are_shapes: bool) -> None:
    from ..data.reading import list_data
    from ..runs.records import select, validation_accuracy
    from ..training.fitting import fit_folder

    domains, classes = list_data(data)
    if len(domains) < 2:
        raise InputError(f"{data} has one domain, and the demo needs another to leave out")
    *sources, test = domains
    fewest = min(len(source.paths) for source in sources)
    batch_size = min(_BATCH_SIZE, fewest - int(fewest * HOLDOUT_FRACTION))
    settings = {"backbone": _BACKBONE, "image_size": _IMAGE_SIZE, "batch_size": batch_size}
    settings |= {"augmentations": [*AUGMENTATIONS]} if are_shapes else {}  # none changes a shape
    print(
        f"{_STEPS} steps on {_BACKBONE} at {_IMAGE_SIZE} px, {len(classes)} classes, one seed.\n"
        f"Training on {', '.join(source.name for source in sources)}; testing on {test.name}.",
        flush=True,
    )
    lines = []
    for algorithm in ("LinearProbe", "CSVPT"):
        counts: dict[str, Any] = {"steps": _STEPS, "checkpoint_freq": _STEPS, "seed": 0}
        run = fit_folder(data, scratch / algorithm, settings, test.name, algorithm, False, **counts)
        record = select(run.read_records())
        lines.append(
            f"{algorithm:<12} {record[f'env{len(sources)}_in_acc']:6.1%} on {test.name}"
            f"   ({validation_accuracy(record):.1%} on the training domains)"
        )
    print("\n".join(lines))
