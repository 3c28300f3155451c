"""Finds the image files in a folder, and passes over litter."""

import os
from collections.abc import Iterator, Sequence
from pathlib import Path

from ..errors import InputError
from ..files import refuse_link_loop

MOST_DEPTH = 64

STOCK_EXTENSIONS = (".jpg", ".jpeg", ".png", ".ppm", ".bmp", ".pgm", ".tif", ".tiff", ".webp")
# JPEG XL, and HEIC without its extra, can't be read. They are named, and not passed over.
EXTENSIONS = (*STOCK_EXTENSIONS, ".jpe", ".jfif", ".gif", ".avif", ".jp2", ".heic", ".heif", ".jxl")

_LITTER = {"__macosx", "__pycache__", "@eadir", "#recycle", "$recycle.bin", "lost+found"}
_LITTER |= {"system volume information", "thumbs.db", "desktop.ini", "icon\r"}


def is_litter(name: str) -> bool:
    return name.startswith(".") or name.lower() in _LITTER


def _is_folder(entry: os.DirEntry[str]) -> bool:
    try:
        return entry.is_dir()
    except OSError:
        if entry.name.lower().endswith(EXTENSIONS):
            return False  # it is named among the unreadable images
        refuse_link_loop(entry.path)
        raise


def check_depth(folder: str | Path, depth: int) -> None:
    if depth > MOST_DEPTH:
        top = Path(folder).parents[MOST_DEPTH - 1]
        raise InputError(f"the folders in {top} nest more than {MOST_DEPTH} deep: flatten them")


def subfolders(folder: Path) -> list[Path]:
    with os.scandir(folder) as entries:
        names = sorted(e.name for e in entries if not is_litter(e.name) and _is_folder(e))
    return [folder / name for name in names]


def files_in(folder: Path) -> list[str]:
    with os.scandir(folder) as entries:
        return sorted(e.name for e in entries if not is_litter(e.name) and not _is_folder(e))


def images_in(folder: Path, extensions: Sequence[str] = EXTENSIONS) -> Iterator[str]:
    names = (name for name in files_in(folder) if name.lower().endswith(tuple(extensions)))
    return (os.path.join(folder, name) for name in names)


def folders_under(folder: Path, above: tuple[str, ...] = ()) -> Iterator[Path]:
    """`folder` and all below it, through links too."""
    if (real := os.path.realpath(folder)) in above:
        raise InputError(f"{folder} is a link back to {real}, which holds it: remove the link")
    check_depth(folder, len(above))
    yield folder
    for child in subfolders(folder):
        yield from folders_under(child, (*above, real))


def find_images(folder: Path, extensions: Sequence[str] = EXTENSIONS) -> Iterator[str]:
    """Every image at any depth, in the order of torchvision's ImageFolder, a folder at a time."""
    for parent in sorted(folders_under(folder), key=str):
        yield from images_in(parent, extensions)
