"""Decides whether a stored run is the run that is asked for.

A run is defined by its arguments and settings, and by its identity: the images, the class and
domain names, the backbone and the source code of a user's method. Older runs did not record all
of these, so each is compared only where both sides have it.
"""

import hashlib
import json
import os
from collections.abc import Collection, Mapping, Sequence
from contextlib import suppress
from pathlib import Path
from typing import Any
from unicodedata import normalize

from ..backbones.backbone import outputs_match
from ..config import (
    AUGMENTATIONS,
    CLASSES_KEY,
    DOMAINS_KEY,
    FINGERPRINT_KEY,
    OUTPUT_KEY,
    RECORD_KEYS,
    REVISION_KEY,
)
from ..data.cache import ImageCache
from ..data.domains import Domain
from ..errors import InputError
from ..methods.base import Method
from ..methods.registry import all_methods, origins, registered
from ..methods.settings import configure, earlier_defaults, ignored, safe_augmentation
from ..methods.source_code import source_digest
from .folder import PLAN_KEY, Record, RunFolder
from .integrity import finished_records, holds_model_alone

FILES_KEY = "data_digest"  # in `args`: a digest of the files' names, labels and sizes
IMAGES_KEY = "images_digest"  # in `args`: a digest of the files' bytes and labels
SIZES_KEY = "validation_sizes"  # in `args`: the number of images in each domain's `out` split
DOMAIN_SIZES_KEY = "domain_sizes"  # in `args`: the number of images in each domain
SHARED_KEY = "shared_images"  # in `args`: each test domain's images that a source has too
SPLIT_KEY = "split_digest"  # in `args`: of the splits, if they are by class and group
CODE_KEY = "csvpt_source"  # in `hparams`: a digest of the source code of a user's method
DEFAULTS_KEY = "csvpt_defaults"  # in `hparams`: its defaults, so a report does not need its file
NOT_SETTINGS = {*RECORD_KEYS, CODE_KEY, DEFAULTS_KEY}  # the other keys of `hparams`

_IDENTITY = {
    CLASSES_KEY: "the class names have",
    DOMAINS_KEY: "the domain names have",
    FILES_KEY: "the images have",
    IMAGES_KEY: "the images have",
    SPLIT_KEY: "the groups or the copies among the images have",
    FINGERPRINT_KEY: "the backbone's weights have",
    OUTPUT_KEY: "the backbone's configuration or weights have",
    CODE_KEY: "the method's source code has",
}
DATA_KEYS = (CLASSES_KEY, DOMAINS_KEY, FILES_KEY, IMAGES_KEY)
# Folders may move and change their names, also the backbone's. The other keys change no result.
_NOT_COMPARED = {
    *("output_dir", "data_dir", "dataset", "backbone"),
    *("pinned", "asked_envs", REVISION_KEY, SIZES_KEY, DOMAIN_SIZES_KEY, SHARED_KEY, PLAN_KEY),
    DEFAULTS_KEY,
}


def shared_images(
    copies: Sequence[Sequence[tuple[int, str]]], tests: Collection[int], *, allowed: bool
) -> list[int]:
    """Return the domain of each test image that has a copy in a source domain.

    `copies` are those of `files_in_two_domains`. They are `allowed` only in a public benchmark,
    which must stay as other papers have it.
    """
    shared = [
        (number, f"{path} and {source}")
        for files in copies
        if (source := next((path for number, path in files if number not in tests), None))
        for number, path in files
        if number in tests
    ]
    if shared and not allowed:
        raise InputError(
            f"{len(shared):,} of the test images would also be trained on, as {shared[0][1]} are "
            "the same file: remove one of each pair, which csvpt doctor lists"
        )
    return [number for number, _ in shared]


def describe_images(domains: Sequence[Domain], shared: Sequence[int]) -> dict[str, Any]:
    """Return what a run's `args` record of its images. `shared` is from `shared_images`."""
    return {
        IMAGES_KEY: images_digest(domains),
        DOMAIN_SIZES_KEY: [len(domain.paths) for domain in domains],
        SHARED_KEY: [shared.count(number) for number in range(len(domains))],
    }


def images_digest(domains: Sequence[Domain]) -> str:
    """Return a digest of the images' bytes and labels. The cache remembers each file's SHA-256."""
    cache, total = ImageCache.from_environment(), hashlib.sha256()
    for domain in domains:
        files = cache.digests(domain).tobytes()
        total.update(hashlib.sha256(files + domain.labels.tobytes()).digest())
    return total.hexdigest()[:32]


def listing_digest(domains: Sequence[Domain]) -> str:
    """Return a digest of the relative paths, labels and groups. No file is opened or examined."""
    total = hashlib.sha256()
    for domain in domains:
        paths = [path.removeprefix(domain.root) for path in domain.paths]
        groups = [domain.groups.get(path, "") for path in domain.paths] if domain.groups else []
        listing = os.fsencode("\0".join([*paths, *groups]))
        total.update(hashlib.sha256(listing + domain.labels.tobytes()).digest())
    return total.hexdigest()[:32]


def method_identity(algorithm: str) -> dict[str, Any]:
    """Return what a run records of a user's method. For any other algorithm it is empty."""
    if (kind := registered().get(algorithm)) is None or kind not in origins:
        return {}
    defaults = dict(getattr(kind, "defaults", {}))
    if issubclass(kind, Method):
        defaults = configure(kind, {}).model_dump(mode="json")
    return {CODE_KEY: source_digest(kind, origins), DEFAULTS_KEY: defaults}


def recorded_values(record: Record) -> dict[str, Any]:
    """Return a record's `args` and `hparams` as one dictionary."""
    return record["args"] | record["hparams"]


def has_identity(values: Mapping[str, Any]) -> bool:
    """Return whether `values` hold any part of an identity. A purely stock run has none."""
    return not _IDENTITY.keys().isdisjoint(values)


def check_same(stored: Mapping[str, Any], asked: Mapping[str, Any], folder: Path) -> None:
    """Raise unless the settings and the identity that `folder` stores are those asked for."""
    skipped = _NOT_COMPARED | _IDENTITY.keys()
    settings = ({k: v for k, v in side.items() if k not in skipped} for side in (stored, asked))
    check_equal(*settings, problem=f"{folder} holds another run", remedy="choose a new folder")
    check_identity(stored, asked, folder)


def check_identity(stored: Mapping[str, Any], asked: Mapping[str, Any], folder: Path) -> None:
    """Raise if the images, names, backbone or source code differ from what `folder` stores."""
    for key, subject in _IDENTITY.items():
        if key in stored and key in asked and not is_same(key, stored[key], asked[key]):
            raise InputError(
                f"{subject} changed since the run in {folder} began: "
                "undo the change, or start again in a new folder"
            )


def is_same(key: str, first: Any, second: Any) -> bool:
    """Return whether two values of `key` are equal, but for rounding and Unicode spelling."""
    if key == OUTPUT_KEY:
        return outputs_match(first, second)
    return len({normalize("NFC", json.dumps(v, ensure_ascii=False)) for v in (first, second)}) == 1


def check_equal(
    stored: Mapping[str, Any], asked: Mapping[str, Any], *, problem: str, remedy: str
) -> None:
    """Raise an error that names the first key whose two values differ."""
    for key in sorted({*stored, *asked}):
        if (values := [stored.get(key), asked.get(key)])[0] != values[1]:
            there, here = ("unset" if value is None else repr(value) for value in values)
            raise InputError(f"{problem} ({key} is {there} there and {here} here): {remedy}")


def check_same_run(record: Record, header: Record, run: RunFolder) -> None:
    """Raise unless `record` is of the run that `header` describes."""
    # A setting that is newer than the stored run had its default there.
    method = all_methods().get(header["args"]["algorithm"], Method)
    defaults = configure(method, {}).recorded()
    stored = defaults | method.earlier_defaults(record["hparams"]) | recorded_values(record)
    asked = defaults | recorded_values(header)
    if method is not Method:  # a setting that has no effect tells no runs apart
        asked |= {
            key: stored.get(key) for key in ignored(method, asked, federated="rounds" in asked)
        }
    check_same(stored, asked, run.path)


def check_same_images(before: str, now: str, run: RunFolder) -> None:
    """Raise if two digests of the files' names, labels and sizes differ."""
    check_identity({FILES_KEY: before}, {FILES_KEY: now}, run.path)


def is_finished(run: RunFolder, header: Record) -> bool:
    """Return whether the run is done. Raise if the folder holds another run's files."""
    if run.is_done and holds_model_alone(run):
        raise InputError(f"{run.path} holds an adapted or saved model: choose a new folder")
    if run.is_done:
        check_same_run(finished_records(run)[-1], header, run)
    else:
        run.refuse_foreign()
    return run.is_done


def as_begun(
    algorithm: str, given: Mapping[str, Any], run: RunFolder, *, own_images: bool = False
) -> dict[str, Any]:
    """Return `given`, with the old value of each default that has changed since `run` began.

    A user's `own_images` have their own defaults for augmentation.
    """
    defaults = safe_augmentation(all_methods()[algorithm], given) if own_images else {}
    if (defaults or earlier_defaults(algorithm, {})) and (first := first_record(run)):
        if first["hparams"].get("augmentations", [*AUGMENTATIONS]) == [*AUGMENTATIONS]:
            defaults = {}
        defaults |= earlier_defaults(algorithm, first["hparams"])
    return defaults | dict(given)


def first_record(run: RunFolder) -> Record | None:
    with suppress(InputError, OSError, LookupError):  # the run is new, or is refused later
        state = {} if run.is_done else run.read_checkpoint() or {}
        return (state.get("records") or [state.get("header")])[0] or run.read_records()[0]
    return None
