"""The files of one run."""

import io
import json
import zipfile
import zlib
from collections.abc import Iterator, Sequence
from contextlib import contextmanager
from dataclasses import dataclass
from pathlib import Path
from typing import Any

import torch
from filelock import FileLock, Timeout
from safetensors import SafetensorError, safe_open
from safetensors.torch import save
from torch import Tensor

from ..errors import InputError
from ..files import write_json, write_whole

FORMAT = 1
RECORDS = "results.jsonl"
TENSORS = "model.safetensors"
DESCRIPTION = "model.json"
STOCK_MODEL = "model.pkl"
CHECKPOINT = "checkpoint.pt"
DONE = "done"
BACKBONE = "backbone"  # a folder, in an exported run
AUTO = "auto.json"
CARD = "card.html"
STOPPED_KEY = "stopped_early"  # in the last record, with the reason
HALVED = ".halved"  # asks the job to end where it is

Record = dict[str, Any]


class Busy(InputError):
    """Another process is working in the folder."""


@dataclass(frozen=True)
class RunFolder:
    path: Path

    @property
    def is_done(self) -> bool:
        return (self.path / DONE).exists()

    @property
    def has_checkpoint(self) -> bool:
        return (self.path / CHECKPOINT).exists()

    @property
    def is_halved(self) -> bool:
        return (self.path / HALVED).exists()

    @contextmanager
    def claimed(self, *, wait: bool = False) -> Iterator[None]:
        """Be the folder's only writer. The system lifts the lock however its holder ends."""
        self.path.mkdir(parents=True, exist_ok=True)
        try:
            held = FileLock(self.path / ".lock").acquire(timeout=-1 if wait else 0)
        except Timeout:
            raise Busy(f"another process is training in {self.path}") from None
        with held:
            yield

    def refuse_foreign(self) -> None:
        if self.has_checkpoint:
            return  # whose it is, is checked when it is read
        for name in (RECORDS, TENSORS, DESCRIPTION, STOCK_MODEL):
            if (self.path / name).exists():
                raise InputError(
                    f"{self.path} already holds another run's {name}: choose a new folder"
                )

    def read_records(self) -> list[Record]:
        try:
            records = [json.loads(line) for line in (self.path / RECORDS).read_bytes().splitlines()]
        except (FileNotFoundError, ValueError) as error:
            raise self.damaged(RECORDS, "it is missing or unreadable") from error
        if not all(
            isinstance(r, dict) and r.keys() >= {"step", "args", "hparams"} for r in records
        ):
            raise self.damaged(RECORDS, "a line is no record")
        return records

    def damaged(self, name: str, cause: str) -> InputError:
        return InputError(f"{self.path / name} is damaged ({cause}): {self.remedy()}")

    def remedy(self) -> str:
        names = (DONE, HALVED, CHECKPOINT, RECORDS, TENSORS, DESCRIPTION, STOCK_MODEL)
        held = ", ".join(name for name in names if (self.path / name).exists())
        return f"restore it, or delete {held} from that folder and train it again"

    def read_tensors(self) -> dict[str, Tensor]:
        """A file that another tool wrote has no checksum, and is taken as it is."""
        try:
            with safe_open(self.path / TENSORS, "pt") as file:
                tensors = {name: file.get_tensor(name) for name in file.keys()}  # noqa: SIM118
                expected = (file.metadata() or {}).get("csvpt_crc32")
        except (SafetensorError, FileNotFoundError) as error:
            raise InputError(
                f"{self.path / TENSORS} is missing or damaged: {self.remedy()}"
            ) from error
        if expected not in (None, _checksum(tensors)):
            raise self.damaged(TENSORS, "its checksum is wrong")
        return tensors

    def write_records(self, records: Sequence[Record]) -> None:
        if not records:
            return
        lines = "".join(json.dumps(record, sort_keys=True) + "\n" for record in records)
        write_whole(self.path / RECORDS, lines.encode())

    def read_checkpoint(self) -> dict[str, Any] | None:
        path = self.path / CHECKPOINT
        if not path.exists():
            return None
        try:
            checkpoint = read_torch_file(path)
        except InputError as error:
            raise InputError(f"{error}: {self.remedy()}") from error
        check_format(checkpoint.get("format"), path)
        return checkpoint

    def write_checkpoint(self, checkpoint: dict[str, Any]) -> None:
        self.write_torch_file(CHECKPOINT, {"format": FORMAT, **checkpoint})

    def write_torch_file(self, name: str, content: dict[str, Any]) -> None:
        # Through memory, because torch.save hides a full disk behind an error of its own.
        buffer = io.BytesIO()
        torch.save(content, buffer)
        write_whole(self.path / name, buffer.getbuffer())

    def write_model(self, tensors: dict[str, Tensor], description: dict[str, Any]) -> None:
        write_whole(self.path / TENSORS, save(tensors, {"csvpt_crc32": _checksum(tensors)}))
        write_json(self.path / DESCRIPTION, {"format": FORMAT, **description})

    def mark_done(self) -> None:
        write_whole(self.path / DONE, b"done")
        (self.path / CHECKPOINT).unlink(missing_ok=True)


def read_torch_file(path: Path) -> dict[str, Any]:
    try:
        if zipfile.is_zipfile(path):  # torch itself never looks at the checksums
            with zipfile.ZipFile(path) as archive:
                if archive.testzip() is not None:
                    raise zipfile.BadZipFile
        content = torch.load(path, map_location="cpu", weights_only=True)
    except MemoryError:
        raise
    except Exception as error:  # which type depends on where the damage lies
        raise InputError(f"{path} is damaged, or holds more than tensors and values") from error
    if not isinstance(content, dict):
        raise InputError(f"{path} was not written by DomainBed or domainbed-csvpt")
    return content


def _checksum(tensors: dict[str, Tensor]) -> str:
    total = 0
    for _, tensor in sorted(tensors.items()):
        total = zlib.crc32(tensor.flatten().view(torch.uint8).numpy().data, total)
    return str(total)


def check_format(found: object, path: Path) -> None:
    if found != FORMAT:
        raise InputError(
            f"{path} has format {found!r}, and this release reads format {FORMAT}: "
            "upgrade domainbed-csvpt"
        )
