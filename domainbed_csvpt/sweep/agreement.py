"""Checks, as a job begins, that it has the images, backbone and code that its sweep began with."""

from collections.abc import Iterator
from pathlib import Path

from ..config import DOMAINS_KEY, OUTPUT_KEY
from ..runs.folder import RECORDS, Record, RunFolder
from ..runs.identity import DATA_KEYS, IMAGES_KEY, check_identity, recorded_values

_MODEL = ("algorithm", "backbone", "image_size")


def join_sweep(folder: Path, header: Record) -> None:
    """Raise if a job beside `folder` recorded another identity. Nothing has been trained yet.

    `header` takes that job's summary of the backbone's output. Processors round it differently,
    and DomainBed's `list_top_hparams` needs equal hparams.
    """
    asked = recorded_values(header)
    for other, stored in _begun(folder, asked["dataset"]):
        # DomainBed's own listing of a folder may hold other files than ours.
        if IMAGES_KEY not in stored or (DOMAINS_KEY in stored) != (DOMAINS_KEY in asked):
            stored = {key: value for key, value in stored.items() if key not in DATA_KEYS}
        if any(stored.get(key) != asked.get(key) for key in _MODEL):
            check_identity({k: stored[k] for k in DATA_KEYS if k in stored}, asked, other)
            continue
        check_identity(stored, asked, other)
        if OUTPUT_KEY in stored:
            header["hparams"][OUTPUT_KEY] = stored[OUTPUT_KEY]
        return


def _begun(folder: Path, dataset: str) -> Iterator[tuple[Path, Record]]:
    """Yield the job's own recorded values or, if it has none, those of the dataset's other jobs."""
    for other in [folder] if (folder / RECORDS).exists() else folder.absolute().parent.iterdir():
        for record in RunFolder(other).scan_records()[0][:1]:
            if record["args"]["dataset"] == dataset:
                yield other, recorded_values(record)
