"""Reads users' files, and writes ours so that they appear whole or not at all."""

import errno
import hashlib
import json
import os
import time
from collections.abc import Iterator
from contextlib import contextmanager, suppress
from pathlib import Path
from typing import BinaryIO

from .errors import InputError

_TRIES = 100


@contextmanager
def replacing(path: Path) -> Iterator[BinaryIO]:
    """Open a file that replaces `path` once it is complete. `path` must have no other writer."""
    partial = path.with_name(f".{path.name}.partial")
    try:
        with partial.open("wb") as file:
            yield file
            file.flush()
            os.fsync(file.fileno())
        _replace(partial, path)
    except OSError as error:
        raise OSError(error.errno, error.strerror, error.filename or str(path)) from error
    finally:
        partial.unlink(missing_ok=True)


def _replace(new: Path, path: Path) -> None:
    """Replace the file. Windows needs retries while another program has it open."""
    for _ in range(_TRIES if os.name == "nt" else 0):
        with suppress(PermissionError):
            return os.replace(new, path)
        time.sleep(0.1)
    return os.replace(new, path)


def write_whole(path: Path, content: bytes | memoryview) -> None:
    with replacing(path) as file:
        file.write(content)


def read_text(path: Path) -> str:
    refuse_link_loop(path)
    try:
        return path.read_text(encoding="utf-8-sig")
    except UnicodeDecodeError as error:
        raise InputError(f"{path} is not UTF-8 text: save it again as UTF-8") from error
    except (FileNotFoundError, IsADirectoryError) as error:
        raise InputError(f"there is no file {path}") from error


def refuse_link_loop(path: str | os.PathLike[str]) -> None:
    try:
        os.stat(path)
    except OSError as error:
        if error.errno == errno.ELOOP:
            raise InputError(
                f"{path} is a link that leads back to itself: remove the link"
            ) from None


def file_digest(path: str) -> bytes:
    """Return the file's SHA-256, or zeros if it can't be read. Decoding it tells why."""
    with suppress(OSError):
        if os.path.isfile(path):  # opening a pipe would wait for ever
            with open(path, "rb") as file:
                return hashlib.file_digest(file, "sha256").digest()
    return bytes(32)


def check_output(path: Path) -> None:
    """Raise if a file can't be written at `path`. Call it before any long work."""
    if path.is_dir():
        raise InputError(f"{path} is a folder: name a file")
    if not path.parent.is_dir():
        raise InputError(f"there is no folder {path.parent} to write {path.name} in")


def write_json(path: Path, value: object) -> None:
    write_whole(path, (json.dumps(value, indent=2) + "\n").encode())
