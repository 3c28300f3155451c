"""All that a message holds: tensors, and a few plain values as JSON."""

from typing import Any

import numpy as np
import torch
from flwr.app import Array, ArrayRecord, ConfigRecord, RecordDict
from pydantic import BaseModel, ConfigDict, Field

from ...methods.rounds import Tensors


class Order(BaseModel):
    """From the server. Flower starts a client's process anew for each, so each holds the task."""

    algorithm: str
    classes: list[str]
    settings: dict[str, Any]
    fingerprint: str
    rounds: int
    seed: int
    number: int = 0  # the client's, by the order of the names
    round: int = 0


class Answer(BaseModel):
    """From a client, and not trusted."""

    model_config = ConfigDict(strict=True, extra="forbid", ser_json_inf_nan="constants")


class Greeting(Answer):
    name: str
    mistake: str = ""  # in its folder or its backbone


class Trained(Answer):
    size: int
    loss: float


class Scored(Answer):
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
