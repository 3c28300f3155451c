"""Checks that a finished run folder is complete."""

import json

from ..config import ALGORITHM_KEY
from .folder import DESCRIPTION, RECORDS, STOPPED_KEY, Record, RunFolder


def finished_records(run: RunFolder) -> list[Record]:
    """Return the records of a run that is marked as done. Raise if a file is damaged."""
    records = run.read_records()
    args, last = records[-1]["args"], records[-1]
    if (
        last["step"] + 1 < (args.get("steps") or args.get("rounds") or 0)
        and STOPPED_KEY not in last
    ):
        raise run.damaged(RECORDS, f"it ends at step {last['step']}")
    if "data_digest" in args or ALGORITHM_KEY in last["hparams"]:
        _check_model(run)
    return records


def _check_model(run: RunFolder) -> None:
    try:
        json.loads((run.path / DESCRIPTION).read_bytes())["classes"]
    except (FileNotFoundError, ValueError, KeyError, TypeError) as error:
        raise run.damaged(DESCRIPTION, "it is missing or unreadable") from error
    run.read_tensors()
