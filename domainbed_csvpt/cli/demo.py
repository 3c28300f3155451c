"""`csvpt demo`."""

import os
from pathlib import Path
from tempfile import TemporaryDirectory

from ..config import HOLDOUT_FRACTION, Settings
from ..data.reading import list_data
from ..data.shapes import draw_shapes
from ..errors import InputError
from ..training.fitting import fit_folder
from ..training.loop import select, validation_accuracy

_BACKBONE = "hf:facebook/dinov2-small"
_IMAGE_SIZE = 112
_BATCH_SIZE = 8
_STEPS = 50


def run_demo(data: Path | None) -> None:
    with TemporaryDirectory(prefix="csvpt-demo-") as scratch:
        os.environ.setdefault("CSVPT_CACHE", str(Path(scratch, "cache")))
        if data is None:
            data = Path(scratch, "shapes")
            draw_shapes(data, per_class=20)
        _compare(data, Path(scratch))


def _compare(data: Path, scratch: Path) -> None:
    domains, classes = list_data(data)
    if len(domains) < 2:
        raise InputError(f"{data} has one domain, and the demo needs another to leave out")
    *sources, test = domains
    fewest = min(len(source.paths) for source in sources)
    batch_size = min(_BATCH_SIZE, fewest - int(fewest * HOLDOUT_FRACTION))
    settings = Settings(backbone=_BACKBONE, image_size=_IMAGE_SIZE, batch_size=batch_size)
    print(
        f"{_STEPS} steps on {_BACKBONE} at {_IMAGE_SIZE} px, {len(classes)} classes, one seed.\n"
        f"Training on {', '.join(source.name for source in sources)}; testing on {test.name}.",
        flush=True,
    )
    lines = []
    for algorithm in ("LinearProbe", "CSVPT"):
        run = fit_folder(
            data,
            scratch / algorithm,
            settings,
            test_domain=test.name,
            algorithm=algorithm,
            steps=_STEPS,
            checkpoint_freq=_STEPS,
            seed=0,
        )
        record = select(run.read_records())
        lines.append(
            f"{algorithm:<12} {record[f'env{len(sources)}_in_acc']:6.1%} on {test.name}"
            f"   ({validation_accuracy(record):.1%} on the training domains)"
        )
    print("\n".join(lines))
