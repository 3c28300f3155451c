"""Registers the folders in `CSVPT_DATASETS`, or in a sweep file, as DomainBed datasets."""

import os
import re
from collections.abc import Iterator, Sequence
from contextlib import contextmanager
from importlib import import_module
from pathlib import Path
from typing import Any
from unicodedata import normalize

from ..config import CHECKPOINT_FREQ
from ..data.folders import read_domains
from ..data.listing import subfolders
from ..data.names import one_spelling
from ..errors import InputError

_NAME = r"\w[\w.+\u0300-\u036f-]*"


class _DomainNames:
    """Lists the folder only when asked, so that a missing one affects no other dataset."""

    def __get__(self, _: object, dataset_class: Any) -> list[str]:
        folder = Path(dataset_class.csvpt_folder)
        if not folder.is_dir():
            raise InputError(f"dataset {dataset_class.__name__}: there is no folder {folder}")
        names = sorted(set(one_spelling([domain.name for domain in subfolders(folder)]).values()))
        if len(names) < 2:
            with naming_dataset(dataset_class):
                read_domains(folder)  # its error names the right path, if it finds one
            raise InputError(f"{folder} has one domain, and DomainBed needs another to leave out")
        return names


@contextmanager
def naming_dataset(dataset_class: type) -> Iterator[None]:
    """Reword advice on the path to pass as DATA. A named dataset's folder is set elsewhere."""
    try:
        yield
    except InputError as error:
        if not hasattr(dataset_class, "csvpt_folder"):
            raise
        where = f" as the folder of {dataset_class.__name__}, in CSVPT_DATASETS or [folders]"
        raise InputError(str(error).replace(" as DATA", where)) from None


def register_from_environment() -> None:
    text = os.environ.get("CSVPT_DATASETS", "").strip().rstrip(",;:")
    folders: dict[str, str] = {}
    for entry in filter(None, re.split(rf"[,;:\n]\s*(?={_NAME}\s*=)", text)):
        name, _, folder = (part.strip() for part in entry.partition("="))
        if not folder or folders.setdefault(name, folder) != folder:
            raise InputError(
                f"CSVPT_DATASETS is {text!r}, but should give each name one folder: "
                "Name=folder, or Name=folder,Other=folder"
            )
    for name, folder in folders.items():
        register_dataset(name, folder)


def register_dataset(name: str, folder: str) -> None:
    datasets = import_module("domainbed.datasets")
    if not re.fullmatch(_NAME, name):
        raise InputError(f"{name!r} can't name a dataset: use letters, digits, _ and -")
    if hasattr(datasets, name) and folder_of(name) is None:
        raise InputError(f"DomainBed has {name} itself: give {folder} another name")
    base = datasets.MultipleEnvironmentImageFolder

    def __init__(
        self: Any, root: object, test_envs: Sequence[int], hparams: dict[str, Any]
    ) -> None:
        base.__init__(self, self.csvpt_folder, test_envs, hparams["data_augmentation"], hparams)

    members = {
        "__init__": __init__,
        "__module__": datasets.__name__,
        "CHECKPOINT_FREQ": CHECKPOINT_FREQ,
        "ENVIRONMENTS": _DomainNames(),
        "csvpt_folder": os.path.abspath(os.path.expanduser(folder)),
    }
    dataset_class = type(name, (base,), members)
    for spelling in {name, normalize("NFC", name), normalize("NFD", name)}:
        setattr(datasets, spelling, dataset_class)
    if name not in datasets.DATASETS:
        datasets.DATASETS.append(name)


def folder_of(name: str) -> str | None:
    """Return a registered dataset's folder, or None for one of DomainBed's own."""
    return getattr(vars(import_module("domainbed.datasets")).get(name), "csvpt_folder", None)
