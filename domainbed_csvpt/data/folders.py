"""Reads `DATA/<domain>/<class>/<images>` into domains, with the images in DomainBed's order."""

import os
from collections import Counter
from collections.abc import Sequence
from contextlib import suppress
from itertools import islice
from pathlib import Path
from unicodedata import normalize

import numpy as np

from ..config import unknown
from ..errors import InputError
from .domains import NO_DOMAIN, Domain, Listing, label_by_name
from .layouts import (
    check_class_folders,
    check_no_mask_files,
    check_no_masks,
    is_generic,
    label_file_advice,
)
from .listing import (
    EXTENSIONS,
    STOCK_EXTENSIONS,
    check_depth,
    find_images,
    images_in,
    subfolders,
    walk,
)
from .names import match_classes, split_roles

_LAYOUT = "DATA/<domain>/<class>/<images>"
_FOLDERS_TO_SURVEY = 5000


def read_domains(
    data: Path,
    as_domainbed: bool = False,
    *,
    require_domains: bool = True,
    trains: bool = True,
    empty_classes: bool = False,
) -> tuple[list[Domain], list[str]]:
    """Return the sorted domains and class names. A class has the same label in every domain.

    Without `require_domains`, `DATA/<class>/<images>` is read too, as one domain.
    With `empty_classes`, an empty folder is a class that has only a name.
    """
    if not data.is_dir():
        raise InputError(f"there is no folder {data}")
    if empty_classes and subfolders(data) and (names := _empty_tree(data)):
        return label_by_name({}, empty_classes=names)
    votes, here = Counter[Path]() if as_domainbed else _votes(data), Path(os.path.abspath(data))
    flat = bool(votes) and votes.most_common(1)[0][0] == here.parent
    if flat:
        check_class_folders(data, [folder.name for folder in subfolders(data)])
    flat = flat and not require_domains
    try:
        roots = {NO_DOMAIN: data} if flat else _domain_folders(data)
        found = {
            name: (str(root), _read_classes(root, as_domainbed)) for name, root in roots.items()
        }
        filled = {
            normalize("NFC", c) for _, listing in found.values() for c in listing if listing[c]
        }
        empty = [Path(root, c) for root, listing in found.values() for c in listing]
        empty = [folder for folder in empty if normalize("NFC", folder.name) not in filled]
        for folder in empty:
            if not (empty_classes and _empty_tree(folder)):
                raise InputError(f"{folder} holds no images: fill it, or remove it")
        check_no_masks(data, found)
        check_class_folders(data, filled)
        names = {normalize("NFC", folder.name) for folder in empty}
        return label_by_name(found, as_domainbed, trains=trains, empty_classes=names)
    except InputError as error:
        advice = not flat and _wrong_level(data, votes or _votes(data), require_domains)
        raise InputError(advice or str(error)) from None


def _empty_tree(data: Path) -> set[str]:
    """Return the names of the innermost folders, if no folder under `data` has any file."""
    folders = []
    for folder, files in walk(data):
        if files and (folder != data or any(images_in(data)) or not subfolders(data)):
            return set()
        folders.append(folder)
    parents = {folder.parent for folder in folders}
    return {normalize("NFC", folder.name) for folder in folders if folder not in parents}


def read_client_folder(folder: Path, classes: Sequence[str]) -> Domain:
    """Read `<class>/<images>` with the labels of `classes`. The folder may lack some classes."""
    if not folder.is_dir():
        raise InputError(f"there is no folder {folder}")
    paths: list[list[str]] = [[] for _ in classes]
    new, numbers = match_classes([*(listing := _read_classes(folder, False))], classes)
    if new:
        raise InputError(unknown("class folder", new[0], classes))
    for label, images in zip(numbers, listing.values(), strict=True):
        paths[label] += images
    labels = np.repeat(range(len(classes)), list(map(len, paths)))
    return Domain(folder.name, str(folder), [path for own in paths for path in own], labels)


def _domain_folders(data: Path) -> dict[str, Path]:
    """Return the folder that holds each domain's class folders. An archive often adds a level."""
    children = {domain: subfolders(domain) for domain in subfolders(data)}
    if not children:
        raise InputError(f"{data} has no domain folders: it should be {_LAYOUT}")
    classes = {child.name for below in children.values() if len(below) > 1 for child in below}
    roots = {}
    for domain in children:
        root = domain
        while (
            len(below := subfolders(root)) == 1
            and below[0].name not in classes
            and (len(children) > 1 or below[0].name == domain.name)
            and not any(images_in(root))
            and not any(images_in(below[0]))
            and not below[0].is_symlink()
        ):
            root = below[0]
            check_depth(root, len(root.parts) - len(domain.parts))
        roots[domain.name] = root
    roles = split_roles(roots)
    for name, role in roles.items():
        if role == "test" and "train" in roles.values() and not subfolders(roots[name]):
            train = roots[next(other for other in roles if roles[other] == "train")]
            raise InputError(
                f"{roots[name]} has no class folders, so it can't be scored: move it out of "
                f"{data}, or pass {train} to csvpt auto"
            )
    return roots


def _read_classes(domain: Path, as_domainbed: bool) -> Listing:
    if not as_domainbed and (loose := next(images_in(domain), None)):
        raise InputError(f"{loose} is in no class folder: move it into one, or out of the data")
    extensions = STOCK_EXTENSIONS if as_domainbed else EXTENSIONS
    listing = {folder.name: list(find_images(folder, extensions)) for folder in subfolders(domain)}
    if not any(listing.values()):
        raise InputError(f"{domain} holds no images in class folders: fill it, or move it away")
    if not as_domainbed:
        check_no_mask_files(listing)
    # A class may have subfolders. If several classes have the same ones, those may be the classes.
    further = Counter(name for c, paths in listing.items() for name in _further(domain / c, paths))
    check_no_masks(domain, further)
    if len(further) > 1 and max(further.values()) > 1:
        raise InputError(
            f"the folders in {domain} each hold the same further folders, such as "
            f"{further.most_common(1)[0][0]}, so which are the classes is unclear: "
            f"make it {_LAYOUT}, or list the images in a CSV file"
        )
    return listing


def _further(folder: Path, paths: Sequence[str]) -> set[str]:
    """Return the names of the subfolders of `folder`, if most of its images are in them."""
    start = len(str(folder)) + 1
    nested = [path[start:end] for path in paths if (end := path.find(os.sep, start)) > 0]
    return set(nested) if 2 * len(nested) > len(paths) else set()


def _votes(data: Path) -> Counter[Path]:
    """Count the images under `data` by the folder that would be their DATA in `_LAYOUT`."""
    counts, votes = Counter[Path](), Counter[Path]()
    with suppress(InputError, OSError):
        for folder, files in islice(walk(Path(os.path.abspath(data))), _FOLDERS_TO_SURVEY):
            counts[folder] = sum(name.lower().endswith(EXTENSIONS) for name in files)
    siblings = Counter(folder.parent for folder in +counts)
    for folder, count in (+counts).items():
        # In `dog/images/1.jpg` and `dog/dog/1.jpg`, the class folder is the outer one.
        is_extra = is_generic(folder.name) or folder.name == folder.parent.name
        is_extra = is_extra and siblings[folder.parent] == 1 and folder.parent.parent in counts
        votes[(folder.parent if is_extra else folder).parent.parent] += count
    return votes


def _wrong_level(data: Path, votes: Counter[Path], require_domains: bool) -> str | None:
    """Return advice on the path to pass, if most images suggest another DATA than `data`."""
    here = Path(os.path.abspath(data))
    if not votes or (best := votes.most_common(1)[0][0]) == here:
        return None
    if not require_domains and here.is_relative_to(best):
        return (
            f"{data} has no class folders: lay the images out as {_LAYOUT} or "
            f"DATA/<class>/<images>{label_file_advice(data)}"
        )
    if here.is_relative_to(best):
        return _too_low(data, here, best)
    rivals = [folder for folder in votes if folder.parent == best.parent and folder != best]
    if any(_names_in(best) & _names_in(rival) for rival in rivals):
        return None  # these are domains with an extra level, not several datasets
    return f"{data} is too high for {_LAYOUT}: pass {data / best.relative_to(here)} as DATA"


def _too_low(data: Path, here: Path, best: Path) -> str:
    domain = best / here.relative_to(best).parts[0]
    one_up = here == domain
    fault = f"{data} has no domain folders, and looks like one {'domain' if one_up else 'class'}"
    with suppress(OSError):
        if any(_names_in(domain) & _names_in(d) for d in subfolders(best) if d != domain):
            return f"{fault}: pass {best}, {'one level' if one_up else 'two levels'} up, as DATA"
    return f"{fault}: lay the images out as {_LAYOUT}, even for a single domain, or use csvpt auto"


def _names_in(folder: Path) -> set[str]:
    return {child.name for child in subfolders(folder)}
