"""Reads users' TOML files, and checks them against a pydantic model."""

import tomllib
from pathlib import Path
from typing import Any, TypeVar

from pydantic import BaseModel, ValidationError

from .config import unknown
from .errors import InputError
from .files import read_text

Model = TypeVar("Model", bound=BaseModel)

_MOST_DEPTH = 20
_MOST_BYTES = 10**7


def read_toml(path: Path) -> dict[str, Any]:
    if path.is_file() and path.stat().st_size > _MOST_BYTES:
        raise InputError(
            f"{path} is larger than {_MOST_BYTES // 10**6} MB: it is not a settings file"
        )
    try:
        content = tomllib.loads(read_text(path))
    except RecursionError:
        raise _too_deep(path) from None
    except tomllib.TOMLDecodeError as error:
        raise InputError(
            f"{path} is not valid TOML: {error}. Text goes in straight quotes, "
            "and a Windows path in single ones"
        ) from error
    level: list[Any] = [content]
    for _ in range(_MOST_DEPTH):
        inner = (x.values() if isinstance(x, dict) else x for x in level)
        level = [value for values in inner for value in values if isinstance(value, dict | list)]
    if level:
        raise _too_deep(path)
    return content


def _too_deep(path: Path) -> InputError:
    return InputError(f"{path} nests lists or tables more than {_MOST_DEPTH} deep")


def validate(model: type[Model], content: dict[str, Any], where: str) -> Model:
    try:
        return model.model_validate(content)
    except ValidationError as error:
        # A misspelt key explains a missing one.
        problem = min(error.errors(), key=lambda p: p["type"] != "extra_forbidden")
        key = ".".join(part for part in problem["loc"] if isinstance(part, str))
        if problem["type"] == "extra_forbidden":
            cause = unknown("key", key, model.model_fields)
        elif problem["type"] == "missing":
            cause = f'it needs a line like {key} = ["NAME"]'
        else:
            cause = f"{key} is {problem['input']!r}: {problem['msg'].lower()}"
        raise InputError(f"{where}: {cause}") from None
