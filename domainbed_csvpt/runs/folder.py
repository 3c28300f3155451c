"""Reads and writes the files of one run."""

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
from pydantic import BaseModel, ValidationError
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
DROPPED_KEY = "left_out"  # in a federated record: the clients that sent no usable update
PLAN_KEY = "planned"  # in `args`: the `steps` and `checkpoint_freq`, with defaults filled in
HALVED = ".halved"  # asks the job to end at its last checkpoint
DIVERGED = ".diverged"  # the job's last attempt gave a value that is not finite

Record = dict[str, Any]


class _Args(BaseModel, strict=True):
    dataset: str
    algorithm: str
    test_envs: list[int]
    hparams_seed: int
    trial_seed: int


class _Record(BaseModel, strict=True):
    step: int
    args: _Args
    hparams: dict[str, Any]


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
    def has_begun(self) -> bool:
        return self.has_checkpoint or (self.path / RECORDS).exists()

    @property
    def is_halved(self) -> bool:
        return (self.path / HALVED).exists()

    @contextmanager
    def claimed(self, *, wait: bool = False) -> Iterator[None]:
        """Lock the folder against other writers. The lock ends with the process at the latest."""
        self.path.mkdir(parents=True, exist_ok=True)
        try:
            held = FileLock(self.path / ".lock").acquire(timeout=-1 if wait else 0)
        except Timeout:
            raise Busy(f"another process is training in {self.path}") from None
        with held:
            yield

    def refuse_foreign(self) -> None:
        """Raise if a folder with no checkpoint holds results that a new run would overwrite."""
        if self.has_checkpoint:
            return  # the checkpoint is compared with the new run when it is read
        for name in (RECORDS, TENSORS, DESCRIPTION, STOCK_MODEL):
            if (self.path / name).exists():
                raise InputError(
                    f"{self.path} already holds another run's {name}: choose a new folder"
                )

    def scan_records(self) -> tuple[list[Record], str | None]:
        """Return the readable records, and what is wrong with the file's other lines, if any."""
        path, records, problem = self.path / RECORDS, list[Record](), None
        for number, line in enumerate(path.read_bytes().splitlines() if path.exists() else [], 1):
            try:
                if line.strip():
                    _Record.model_validate(record := json.loads(line))
                    for key in ("args", "hparams") if records else ():
                        if record[key] == records[-1][key]:  # a report holds many records
                            record[key] = records[-1][key]
                    records.append(record)
            except ValidationError:
                problem = f"damaged: line {number} of {RECORDS} is no DomainBed record"
            except ValueError:
                problem = f"half-written: line {number} of {RECORDS} is incomplete"
        return records, problem

    def read_records(self) -> list[Record]:
        """Return the records. Raise if there are none, or if a line is unreadable."""
        records, problem = self.scan_records()
        if problem or not records:
            raise self.damaged(RECORDS, "a line is unreadable" if problem else "it has no records")
        return records

    def damaged(self, name: str, cause: str) -> InputError:
        return InputError(f"{self.path / name} is damaged ({cause}): {self.remedy()}")

    def remedy(self) -> str:
        names = (DONE, HALVED, CHECKPOINT, RECORDS, TENSORS, DESCRIPTION, STOCK_MODEL)
        held = ", ".join(name for name in names if (self.path / name).exists())
        return f"restore it, or delete {held} from that folder and train it again"

    def read_tensors(self) -> dict[str, Tensor]:
        """Return the model's tensors. Their checksum is verified if the file has one."""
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
        # torch.save reports a full disk with an unclear error, so it writes to memory first.
        buffer = io.BytesIO()
        torch.save(content, buffer)
        write_whole(self.path / name, buffer.getbuffer())

    def write_model(self, tensors: dict[str, Tensor], description: dict[str, Any]) -> None:
        # safetensors refuses tied and transposed weights, which a user's head may have.
        layout = torch.contiguous_format
        tensors = {k: v.detach().cpu().clone(memory_format=layout) for k, v in tensors.items()}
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
    except Exception as error:  # the type depends on which part of the file is damaged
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
