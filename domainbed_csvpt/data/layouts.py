"""Refuses folders whose names look like classes but are not: splits, parts and masks."""

import os
import re
import shlex
from collections.abc import Collection
from pathlib import Path

from ..errors import InputError
from .domains import Listing
from .listing import files_in, subfolders
from .names import split_roles, words_in

_IMAGES = "images?|imgs?|jpegimages|inputs?|originals?|raw|scans|frames|photos|pics|pictures"
_MASKS = "masks?|labels|annotations?|gt|ground ?truths?|segmentations?|segs?|trimaps"
_PARTS = "split|subset|partition|batch|fold|chunk|shard"
_MASK_FILE = re.compile(r"[_-](mask|gt|seg|segmentation)\.\w+$", re.IGNORECASE)


def is_generic(name: str) -> bool:
    """Return whether a folder's name, such as `images`, says nothing about what they show."""
    return bool(re.fullmatch(f"{_IMAGES}|data|files|jpe?gs?|pngs?", words_in(name)))


def check_class_folders(data: Path, names: Collection[str]) -> None:
    """Raise if these folders are splits, masks, or the parts of an archive with a label file."""
    check_no_masks(data, names)
    roles, words = split_roles(names), {words_in(name) for name in names}
    # Without a label file, `part_1` and `part_2` may be a factory's parts.
    kinds = f"{_PARTS}|{_IMAGES}|part" if len(words) == 1 and label_file_advice(data) else _PARTS
    are_parts = len(words) == 1 and re.search(rf"\b({kinds})$", min(words))
    if are_parts or len(set(roles.values())) > 1:
        raise InputError(
            f"the folders {', '.join(sorted(roles or names)[:3])} in {data} are not classes: put "
            f"each image directly in a folder named for its class{label_file_advice(data)}"
        )


def check_no_masks(data: Path, names: Collection[str]) -> None:
    """Raise if these folders are images and their masks."""
    masks = [name for name in names if re.search(rf"\b({_MASKS})\b", words_in(name))]
    images = [n for n in names if n not in masks and re.search(rf"\b({_IMAGES})$", words_in(n))]
    images += [name for name in split_roles(names) if name not in (*masks, *images)]
    if images and masks and 2 * len(images + masks) > len(names):
        raise InputError(
            f"{data} has folders of images ({min(images)}) beside folders of masks ({min(masks)}): "
            "move the masks out, or list only the images in a CSV file"
        )


def check_no_mask_files(listing: Listing) -> None:
    """Raise if a class folder has `NAME_mask.png` beside the image `NAME`."""
    for paths in listing.values():
        masks = [path for path in paths if _MASK_FILE.search(path, len(path) - 20)]
        stems = {os.path.splitext(path)[0] for path in paths} if masks else set()
        if paired := [path for path in masks if _MASK_FILE.sub("", path) in stems]:
            raise InputError(
                f"{paired[0]} looks like the mask of another image: move the masks out, "
                "or list only the images in a CSV file"
            )


def label_file_advice(data: Path) -> str:
    """Return the end of a message that names the likeliest label file, or "" if there is none."""
    below = subfolders(data)
    roles = split_roles([folder.name for folder in below])
    train = [folder for folder in below if roles.get(folder.name) == "train"]
    found = [
        folder / name
        for folder in (data, *(train or below[:1]))
        for name in files_in(folder)
        if re.search(r"\.[ct]sv$|^[^.]*(train|label|list)[^.]*\.(txt|json|xlsx)$", name.lower())
        and "submission" not in name.lower()
    ]
    if not found:
        return ""
    best = min(found, key=lambda f: ("train" not in f.name.lower(), "label" not in f.name.lower()))
    images = train[0] if train and ("train" in best.name.lower() or best.parent != data) else data
    return f", or pass the label file as DATA: {shlex.join([str(best), '--images', str(images)])}"
