"""Tells a damaged run from a sound one, and says how to train it again."""

import json
from pathlib import Path

from ..config import ALGORITHM_KEY
from .folder import DESCRIPTION, RECORDS, STOPPED_KEY, Record, RunFolder


def finished_records(run: RunFolder) -> list[Record]:
    """Of a folder that says it is done, once all that it should hold is found to be there."""
    if not (records := run.read_records()):
        raise run.damaged(RECORDS, "it is empty")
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
        json.loads(Path(run.path, DESCRIPTION).read_bytes())["classes"]
    except (FileNotFoundError, ValueError, KeyError, TypeError) as error:
        raise run.damaged(DESCRIPTION, "it is missing or unreadable") from error
    run.read_tensors()
