"""What a run of `auto` has decided so far, so that it resumes on the same course."""

import json
from collections.abc import Callable
from typing import Any

from ..errors import InputError
from ..files import write_json
from ..runs.folder import AUTO, CHECKPOINT, FORMAT, RunFolder, check_format
from ..runs.records import check_same_images, refuse_unlike
from .trials import WORK

_DECISIONS = "decisions.json"


class State:
    """`asked` is what must not change between attempts. The caller must have claimed `run`."""

    def __init__(self, run: RunFolder, asked: dict[str, Any]) -> None:
        self._path = run.path / WORK / _DECISIONS
        self.stored: dict[str, Any] = {"format": FORMAT, "request": json.loads(json.dumps(asked))}
        if not (run.path / AUTO).exists():
            run.refuse_foreign()
            if run.has_checkpoint or run.is_done:
                name = CHECKPOINT if run.has_checkpoint else "results"
                raise InputError(f"{run.path} holds another run's {name}: choose a new folder")
        if not (path := run.path / AUTO if run.is_done else self._path).exists():
            return
        here = dict(self.stored["request"])
        try:
            self.stored = json.loads(path.read_bytes())
            version, there = self.stored["format"], dict(self.stored["request"])
        except (ValueError, KeyError, TypeError) as error:
            raise InputError(f"{path} is damaged: start again in a new folder") from error
        check_format(version, path)
        digests = there.pop("data_digest"), here.pop("data_digest")
        refuse_unlike(there, here, f"{run.path} holds another run", "choose a new folder")
        check_same_images(*digests, run)

    def decide(self, key: str, make: Callable[[], Any]) -> Any:
        if key not in self.stored:
            self.stored[key] = make()
            self._path.parent.mkdir(exist_ok=True)
            write_json(self._path, self.stored)
        return self.stored[key]
