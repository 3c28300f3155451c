"""Finds the image files in a folder, and passes over litter."""

import os
from collections.abc import Iterator, Sequence
from pathlib import Path

from ..errors import InputError

STOCK_EXTENSIONS = (".jpg", ".jpeg", ".png", ".ppm", ".bmp", ".pgm", ".tif", ".tiff", ".webp")
# Pillow reads no HEIC or JPEG XL. They are listed, so that they are named and not passed over.
EXTENSIONS = (*STOCK_EXTENSIONS, ".jpe", ".jfif", ".gif", ".avif", ".jp2", ".heic", ".heif", ".jxl")

_LITTER = {"__macosx", "__pycache__", "@eadir", "#recycle", "$recycle.bin", "lost+found"}
_LITTER |= {"system volume information", "thumbs.db", "desktop.ini", "icon\r"}


def is_litter(name: str) -> bool:
    return name.startswith(".") or name.lower() in _LITTER


def subfolders(folder: Path) -> list[Path]:
    with os.scandir(folder) as entries:
        names = sorted(e.name for e in entries if not is_litter(e.name) and e.is_dir())
    return [folder / name for name in names]


def files_in(folder: Path) -> list[str]:
    with os.scandir(folder) as entries:
        return sorted(e.name for e in entries if not is_litter(e.name) and not e.is_dir())


def images_in(folder: Path, extensions: Sequence[str] = EXTENSIONS) -> Iterator[str]:
    names = (name for name in files_in(folder) if name.lower().endswith(tuple(extensions)))
    return (os.path.join(folder, name) for name in names)


def folders_under(folder: Path, above: tuple[str, ...] = ()) -> Iterator[Path]:
    """`folder` and all below it, through links too."""
    if (real := os.path.realpath(folder)) in above:
        raise InputError(f"{folder} is a link back to {real}, which holds it: remove the link")
    yield folder
    for child in subfolders(folder):
        yield from folders_under(child, (*above, real))


def find_images(folder: Path, extensions: Sequence[str] = EXTENSIONS) -> Iterator[str]:
    """Every image at any depth, in the order of torchvision's ImageFolder, a folder at a time."""
    for parent in sorted(folders_under(folder), key=str):
        yield from images_in(parent, extensions)
