"""`DATA/<domain>/<class>/<images>` -> domains, with the images in DomainBed's order."""

import hashlib
import os
import unicodedata
from collections.abc import Iterator, Sequence
from dataclasses import dataclass
from functools import cached_property
from pathlib import Path

import numpy as np

from ..errors import InputError
from .splits import Indices

# The files that DomainBed takes for images.
EXTENSIONS = (".jpg", ".jpeg", ".png", ".ppm", ".bmp", ".pgm", ".tif", ".tiff", ".webp")


@dataclass(frozen=True)
class Signature:
    content: str  # of names, labels and sizes: the same for a copy of the folder
    state: str  # of the files' times as well: it changes whenever a file is written


@dataclass(frozen=True)
class Domain:
    root: str
    paths: Sequence[str]  # each begins with `root`
    labels: Indices

    @property
    def name(self) -> str:
        return Path(self.root).name

    @cached_property
    def signature(self) -> Signature:
        content, times = hashlib.sha256(self.labels.tobytes()), hashlib.sha256()
        for path in self.paths:
            stat = os.stat(path)
            content.update(b"%b\0%d\0" % (os.fsencode(path[len(self.root) :]), stat.st_size))
            times.update(b"%d %d " % (stat.st_mtime_ns, stat.st_ctime_ns))
        times.update(content.digest())
        return Signature(content.hexdigest(), times.hexdigest())


def digest(domains: Sequence[Domain]) -> str:
    """Tells these images from others, wherever their folder lies."""
    return "-".join(domain.signature.content[:16] for domain in domains)


def read_domains(data: Path) -> tuple[list[Domain], list[str]]:
    """The domains and the class names, both sorted. Labels go by name over all domains."""
    if not data.is_dir():
        raise InputError(f"there is no folder {data}")
    found = {domain: _read_classes(domain) for domain in _subfolders(data)}
    if not found:
        raise InputError(f"{data} has no domain folders: it should be DATA/<domain>/<class>/")
    classes = sorted({name for by_class in found.values() for name in by_class})
    _refuse_lookalikes(classes)
    if len(classes) < 2:
        raise InputError(f"{data} has only the class {classes[0]!r}, and needs at least two")
    label_of = {name: label for label, name in enumerate(classes)}
    domains = [
        Domain(
            root=str(folder),
            paths=[path for paths in by_class.values() for path in paths],
            labels=np.repeat([label_of[c] for c in by_class], [*map(len, by_class.values())]),
        )
        for folder, by_class in found.items()
    ]
    return domains, classes


def find_images(folder: Path) -> Iterator[str]:
    """Every image at any depth, in the order of torchvision's ImageFolder."""
    listed = []
    for parent, folders, files in os.walk(folder, onerror=_raise, followlinks=True):
        folders[:] = [name for name in folders if not _is_litter(name)]
        listed.append((parent, files))
    for parent, files in sorted(listed):
        yield from (os.path.join(parent, name) for name in sorted(files) if _is_image(name))


def _read_classes(domain: Path) -> dict[str, list[str]]:
    if loose := next(filter(_is_image, sorted(os.listdir(domain))), None):
        raise InputError(
            f"{domain / loose} is in no class folder: images go in DATA/<domain>/<class>/, "
            "so move it, or pass the folder one level up"
        )
    by_class = {folder.name: list(find_images(folder)) for folder in _subfolders(domain)}
    if not by_class:
        raise InputError(f"domain folder {domain} has no class folders")
    for name, paths in by_class.items():
        if not paths:
            raise InputError(f"{domain / name} holds no images ({' '.join(EXTENSIONS)})")
        if not any(os.path.dirname(path) == str(domain / name) for path in paths):
            raise InputError(
                f"{domain / name} has its images only in further folders, so it may be a domain "
                f"and no class: pass {domain} as DATA, or move the images up"
            )
    return by_class


def _refuse_lookalikes(classes: Sequence[str]) -> None:
    seen: dict[str, str] = {}
    for name in classes:
        key = " ".join(unicodedata.normalize("NFKC", name).casefold().replace("_", " ").split())
        if (other := seen.setdefault(key, name)) != name:
            raise InputError(f"classes {other!a} and {name!a} look alike: give them one name")


def _subfolders(folder: Path) -> list[Path]:
    names = sorted(name for name in os.listdir(folder) if not _is_litter(name))
    return [folder / name for name in names if (folder / name).is_dir()]


def _is_image(name: str) -> bool:
    return name.lower().endswith(EXTENSIONS) and not _is_litter(name)


def _is_litter(name: str) -> bool:
    return name.startswith(".") or name == "__MACOSX"


def _raise(error: OSError) -> None:
    raise error
