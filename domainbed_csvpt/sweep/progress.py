"""A sweep's progress bar. Jobs report through a file, which works alike for every engine."""

import math
import sys
import time
from collections.abc import Sequence
from contextlib import suppress
from pathlib import Path

from tqdm import tqdm

from .engines.base import POLL_SECONDS

PROGRESS_FILE = ".progress"
_BAR = "{desc} {percentage:3.0f}%|{bar}| {elapsed} so far, {remaining} left"
_READS_A_SECOND = 200  # limits the load on a cluster's shared file system
_LOG_SECONDS = 30  # between two updates of a bar that goes to a file


class ProgressWriter:
    """Writes a job's progress to its folder. Call it with the number of steps done."""

    def __init__(self, folder: Path, steps: int) -> None:
        self._path, self._steps, self._last_time = folder / PROGRESS_FILE, steps, -math.inf

    def __call__(self, steps_done: int) -> None:
        if time.monotonic() - self._last_time > POLL_SECONDS:
            self._last_time = time.monotonic()
            self._path.write_text(f"{steps_done / self._steps:.6f}")


class Progress:
    """Shows the progress of all jobs. The time left assumes that they are equally long."""

    def __init__(self, folders: Sequence[str], *, pausing: bool = False) -> None:
        self._state = "at the next halving" if pausing else "done"
        self._total, self._shown = len(folders), time.monotonic()
        self._bar = tqdm(
            desc=self._status(self._total, 0),
            total=self._total,
            initial=_finished_fractions(folders),
            bar_format=_BAR,
            smoothing=0,
        )

    def show(self, left: Sequence[str], failed: int) -> None:
        self._bar.set_description_str(self._status(len(left), failed), refresh=False)
        pause = max(len(left) / _READS_A_SECOND, 0 if sys.stderr.isatty() else _LOG_SECONDS)
        if not left or time.monotonic() - self._shown > pause:
            self._shown = time.monotonic()
            self._bar.n = self._total - len(left) + _finished_fractions(left)
            # A resumed job goes back to its checkpoint, which would make the time left negative.
            self._bar.initial = min(self._bar.initial, self._bar.n)
            self._bar.refresh()

    def close(self) -> None:
        self._bar.close()

    def _status(self, left: int, failed: int) -> str:
        return f"{self._total - left - failed}/{self._total} jobs {self._state}, {failed} failed"


def _finished_fractions(folders: Sequence[str]) -> float:
    """Return the sum of the jobs' finished fractions."""
    total = 0.0
    for folder in folders:
        with suppress(OSError, ValueError):
            total += float(Path(folder, PROGRESS_FILE).read_bytes())
    return total
