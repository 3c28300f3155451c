"""The interface of an engine, which calls the job function once for each job's folder."""

from collections.abc import Callable, Iterator, Sequence
from contextlib import AbstractContextManager
from dataclasses import dataclass
from pkgutil import resolve_name
from typing import Literal

POLL_SECONDS = 1.0


@dataclass(frozen=True)
class JobResult:
    folder: str
    state: Literal["done", "paused", "busy", "failed"]  # busy: another runner has the job
    cause: str = ""
    crashed: bool = False  # a library raised a RuntimeError, as torch does for a CUDA fault


@dataclass(frozen=True)
class JobCall:
    """One call of the job function. It travels between machines, so it holds only names."""

    folder: str
    wait: bool  # whether to wait for another runner that has the job
    until: int | None = None  # the step to pause at

    def __call__(self) -> JobResult:
        return resolve_name("domainbed_csvpt.sweep.execution:run_job")(
            self.folder, self.wait, self.until
        )


# An engine yields the new results about every POLL_SECONDS, until all jobs have ended.
Engine = Callable[[Sequence[JobCall]], Iterator[list[JobResult]]]
EngineStarter = Callable[[], AbstractContextManager[Engine]]
