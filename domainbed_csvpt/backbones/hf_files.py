"""Finds and reads the files of `hf:FOLDER`, `hf:REPOSITORY` or `hf:REPOSITORY@REVISION`."""

import json
import re
import shlex
from collections.abc import Iterator
from contextlib import suppress
from pathlib import Path
from typing import Any

import torch
from huggingface_hub import hf_hub_download, try_to_load_from_cache
from huggingface_hub.errors import EntryNotFoundError
from safetensors import safe_open
from torch import Tensor

from ..errors import InputError

_WHOLE, _INDEX = "model.safetensors", "model.safetensors.index.json"
_PROCESSOR = "processor_config.json"
_CONVERTER = (
    "import sys, pathlib, torch, safetensors.torch as s; p = pathlib.Path(sys.argv[1]); "
    "s.save_file({k: v.contiguous().clone() for f in p.glob('pytorch_model*.bin') "
    "for k, v in torch.load(f, 'cpu', weights_only=True).items()}, p / 'model.safetensors')"
)


class Checkpoint:
    """A folder or a repository. All of a repository's files are taken from one commit."""

    def __init__(self, name: str) -> None:
        self._folder = Path(name) if Path(name).is_dir() else None
        self._repository, pinned, revision = name.partition("@")
        if self._folder is None and pinned and not revision:
            raise InputError("a branch, tag or commit should follow the @")
        self.revision = None if self._folder else revision or None
        config = self.path("config.json")
        if self._folder is None:
            self.revision = config.parent.name
        self.config: dict[str, Any] = json.loads(config.read_bytes())

    def path(self, file: str) -> Path:
        if self._folder is not None:
            return self._folder / file
        return Path(hf_hub_download(self._repository, file, revision=self.revision))

    def json(self, file: str) -> Any:
        return json.loads(self.path(file).read_bytes())

    def image_processor(self) -> dict[str, Any]:
        """Return the image processor's settings. transformers 5 nests them in another file."""
        nested = {}
        if self._is_local(_PROCESSOR):
            nested = self.json(_PROCESSOR).get("image_processor", {})
        try:
            return nested or self.json("preprocessor_config.json")
        except (EntryNotFoundError, FileNotFoundError):
            with suppress(EntryNotFoundError, FileNotFoundError, KeyError):
                return self.json(_PROCESSOR)["image_processor"]
            raise

    def tensors(self, wanted: str) -> Iterator[tuple[str, Tensor]]:
        """Yield an fp32 copy of each tensor whose name begins with the pattern."""
        for path in self._weight_files():
            with safe_open(path, "pt") as file:
                for key in filter(re.compile(wanted).match, file.keys()):
                    yield key, file.get_tensor(key).to(torch.float32, copy=True)

    def _weight_files(self) -> list[Path]:
        failure: Exception | None = None
        for file in sorted((_WHOLE, _INDEX), key=self._is_local, reverse=True):
            try:
                found = self.path(file)
            except EntryNotFoundError as error:
                failure = failure or error
                continue
            if found.exists():
                shards = set(self.json(file)["weight_map"].values()) if file == _INDEX else [file]
                return [self.path(shard) for shard in sorted(shards)]
        convert = f'python -c "{_CONVERTER}"'
        if self._folder is not None and any(self._folder.glob("pytorch_model*.bin")):
            raise InputError(
                "it has only .bin weights, and hf: reads safetensors. Convert them with: "
                f"{convert} {shlex.quote(str(self._folder))}"
            )
        if failure is not None and not isinstance(failure, FileNotFoundError):  # the hub said so
            raise InputError(
                f"it has no {_WHOLE}. If it has .bin weights, set backbone=hf:weights after: "
                f"hf download {shlex.quote(self._repository)} --revision {self.revision} "
                f"--local-dir weights && {convert} weights"
            )
        raise failure or FileNotFoundError(f"there is no {_WHOLE}")

    def _is_local(self, file: str) -> bool:
        if self._folder is not None:
            return (self._folder / file).exists()
        found = try_to_load_from_cache(self._repository, file, revision=self.revision)
        return isinstance(found, str)
