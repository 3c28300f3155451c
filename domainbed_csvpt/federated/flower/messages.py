"""The content of messages: tensors, and a few plain values as JSON."""

from typing import Any

import numpy as np
import torch
from flwr.app import Array, ArrayRecord, ConfigRecord, RecordDict
from pydantic import BaseModel, ConfigDict, Field

from ...methods.rounds import Tensors


class Request(BaseModel):
    """A server's message. Each holds the whole task, since Flower starts a new process for it."""

    algorithm: str
    classes: list[str]
    settings: dict[str, Any]
    fingerprint: str
    output: str | None = None  # sums up the backbone's features of a fixed image
    rounds: int
    seed: int
    number: int = 0  # the client's place among the sorted names
    round: int = 0


class Reply(BaseModel):
    """A client's message. The server does not trust it."""

    model_config = ConfigDict(strict=True, extra="forbid", ser_json_inf_nan="constants")


class Status(Reply):
    name: str
    mistake: str = ""  # what is wrong with its folder or its backbone


class Trained(Reply):
    size: int
    loss: float


class Scored(Reply):
    accuracy: float = Field(ge=0, le=1)


def pack(values: BaseModel, tensors: Tensors) -> RecordDict:
    text = ConfigRecord({"json": values.model_dump_json()})
    return RecordDict({"values": text, "tensors": as_record(tensors)})


def unpack(content: RecordDict) -> tuple[str, Tensors]:
    values, tensors = content.config_records["values"], content.array_records["tensors"]
    return str(values["json"]), as_tensors(tensors)


def as_record(tensors: Tensors) -> ArrayRecord:
    return ArrayRecord({name: Array(np.asarray(x.numpy())) for name, x in tensors.items()})


def as_tensors(record: ArrayRecord) -> Tensors:
    return {name: torch.tensor(array.numpy()) for name, array in record.items()}
