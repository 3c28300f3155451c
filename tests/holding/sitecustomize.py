"""Lets a test stop a job at a known point, whatever process or cluster runs it.

While a job's folder has a file `hold-N`, the job waits before it writes checkpoint number N + 1,
and says so with a file `held-N`.
"""

import sys
import time
from pathlib import Path


def _hold(event, arguments):
    if event == "open" and str(arguments[0]).endswith(".checkpoint.pt.partial"):
        job = Path(arguments[0]).parent
        records = job / "results.jsonl"
        written = records.read_text().count("\n") if records.exists() else 0
        while (job / f"hold-{written}").exists():
            (job / f"held-{written}").touch()
            time.sleep(0.05)


sys.addaudithook(_hold)
