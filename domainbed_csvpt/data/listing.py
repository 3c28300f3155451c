"""Lists the image files in a folder, and ignores hidden files and those of operating systems."""

import os
from collections.abc import Iterator, Sequence
from pathlib import Path

from ..errors import InputError
from ..files import refuse_link_loop

MAX_DEPTH = 64

STOCK_EXTENSIONS = (".jpg", ".jpeg", ".png", ".ppm", ".bmp", ".pgm", ".tif", ".tiff", ".webp")
EXTENSIONS: tuple[str, ...] = (*STOCK_EXTENSIONS, ".jpe", ".jfif", ".gif", ".avif", ".jp2", ".heic")
# Most of these can't be read. They are listed so that the user is told.
EXTENSIONS += (
    ".heif",
    ".jxl",
    ".dcm",
    ".dicom",
    ".ima",
    ".nii",
    ".nii.gz",
    ".nrrd",
    ".mha",
    ".exr",
)
_RAW = (".dng", ".nef", ".cr2", ".cr3", ".arw", ".raf", ".orf", ".rw2")  # cameras save a JPEG too

_IGNORED = {"__macosx", "__pycache__", "@eadir", "#recycle", "$recycle.bin", "lost+found"}
_IGNORED |= {"system volume information", "thumbs.db", "desktop.ini", "icon\r"}


def _scan(folder: Path) -> tuple[list[Path], list[str]]:
    """Return the sorted subfolders and file names. This makes no system call for an image."""
    folders, files = list[str](), list[str]()
    with os.scandir(folder) as entries:
        for entry in entries:
            if not (entry.name.startswith(".") or entry.name.lower() in _IGNORED):
                (folders if _is_folder(entry) else files).append(entry.name)
    return [folder / name for name in sorted(folders)], sorted(files)


def _is_folder(entry: os.DirEntry[str]) -> bool:
    try:
        is_linked_image = entry.is_symlink() and entry.name.lower().endswith(EXTENSIONS)
        return not is_linked_image and entry.is_dir()
    except OSError:
        refuse_link_loop(entry.path)
        raise


def check_depth(folder: str | Path, depth: int) -> None:
    if depth > MAX_DEPTH:
        top = Path(folder).parents[MAX_DEPTH - 1]
        raise InputError(f"the folders in {top} nest more than {MAX_DEPTH} deep: flatten them")


def subfolders(folder: Path) -> list[Path]:
    return _scan(folder)[0]


def files_in(folder: Path) -> list[str]:
    return _scan(folder)[1]


def images_in(folder: Path) -> Iterator[str]:
    return _images(folder, files_in(folder), EXTENSIONS)


def _images(folder: Path, names: Sequence[str], extensions: tuple[str, ...]) -> Iterator[str]:
    start = os.path.join(folder, "")
    stems = {name.rpartition(".")[0] for name in names if name.lower().endswith(extensions)}

    def is_other_image(name: str) -> bool:
        stem, dot, suffix = name.rpartition(".")
        if (dot and not suffix.isdigit()) or not os.path.isfile(start + name):
            return name.lower().endswith(_RAW) and stem not in stems
        with open(start + name, "rb") as file:  # DICOM files often have no suffix
            return file.read(132)[128:] == b"DICM"

    for name in names:
        if name.lower().endswith(extensions) or (extensions == EXTENSIONS and is_other_image(name)):
            yield start + name


def walk(folder: Path, above: tuple[str, ...] = ()) -> Iterator[tuple[Path, list[str]]]:
    """Yield `folder` and every folder below it, with their file names. Links are followed."""
    if (real := os.path.realpath(folder)) in above:
        raise InputError(f"{folder} is a link back to {real}, which holds it: remove the link")
    check_depth(folder, len(above))
    children, files = _scan(folder)
    yield folder, files
    for child in children:
        yield from walk(child, (*above, real))


def find_images(folder: Path, extensions: tuple[str, ...] = EXTENSIONS) -> Iterator[str]:
    """Yield every image at any depth, in the order of torchvision's ImageFolder."""
    for parent, files in sorted(walk(folder), key=lambda found: str(found[0])):
        yield from _images(parent, files, extensions)
