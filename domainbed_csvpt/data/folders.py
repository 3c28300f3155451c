"""`DATA/<domain>/<class>/<images>` -> domains, with the images in DomainBed's order."""

import os
from collections import Counter
from collections.abc import Sequence
from contextlib import suppress
from itertools import islice
from pathlib import Path
from unicodedata import normalize

import numpy as np

from ..errors import InputError
from .domains import NO_DOMAIN, Domain, Listing, label_by_name
from .listing import (
    EXTENSIONS,
    STOCK_EXTENSIONS,
    check_depth,
    find_images,
    folders_under,
    images_in,
    subfolders,
)
from .names import find_name

_LAYOUT = "DATA/<domain>/<class>/<images>"
_FOLDERS_TO_SURVEY = 5000


def read_domains(
    data: Path, as_domainbed: bool = False, *, undivided: bool = False, trains: bool = True
) -> tuple[list[Domain], list[str]]:
    """The domains and the class names, both sorted. Labels go by name over all domains.

    With `undivided`, `DATA/<class>/<images>` is read too, as one domain.
    """
    if not data.is_dir():
        raise InputError(f"there is no folder {data}")
    flat = undivided and _likeliest_root(data) == Path(os.path.abspath(data)).parent
    try:
        roots = {NO_DOMAIN: data} if flat else _domain_folders(data)
        found = {
            name: (str(root), _read_classes(root, as_domainbed)) for name, root in roots.items()
        }
        filled = {
            normalize("NFC", c) for _, listing in found.values() for c in listing if listing[c]
        }
        for root, listing in found.values():
            if empty := sorted(c for c in listing if normalize("NFC", c) not in filled):
                raise InputError(f"{Path(root, empty[0])} holds no images: fill it, or remove it")
        return label_by_name(found, as_domainbed, trains=trains)
    except InputError as error:
        raise InputError((not flat and _wrong_level(data, undivided)) or str(error)) from None


def read_client_folder(folder: Path, classes: Sequence[str]) -> Domain:
    """`<class>/<images>`, labelled by classes that were named elsewhere. It may lack some."""
    if not folder.is_dir():
        raise InputError(f"there is no folder {folder}")
    paths: list[list[str]] = [[] for _ in classes]
    labels_by_name = {name: label for label, name in enumerate(classes)}
    for name, images in _read_classes(folder, False).items():
        label = labels_by_name.get(name)
        paths[find_name("class folder", name, classes) if label is None else label] += images
    labels = np.repeat(range(len(classes)), list(map(len, paths)))
    return Domain(folder.name, str(folder), [path for own in paths for path in own], labels)


def _domain_folders(data: Path) -> dict[str, Path]:
    """The folders that hold the class folders. A domain's own archive often adds a level."""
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
    return roots


def _read_classes(domain: Path, as_domainbed: bool) -> Listing:
    if not as_domainbed and (loose := next(images_in(domain), None)):
        raise InputError(f"{loose} is in no class folder: move it into one, or out of the data")
    extensions = STOCK_EXTENSIONS if as_domainbed else EXTENSIONS
    listing = {folder.name: list(find_images(folder, extensions)) for folder in subfolders(domain)}
    if not any(listing.values()):
        raise InputError(f"{domain} holds no images in class folders: fill it, or move it away")
    # Classes may keep their images in further folders, but the same ones in each look like classes.
    further = Counter(name for c, paths in listing.items() for name in _further(domain / c, paths))
    if len(further) > 1 and max(further.values()) > 1:
        raise InputError(
            f"the folders in {domain} each hold the same further folders, such as "
            f"{further.most_common(1)[0][0]}, so which are the classes is unclear: "
            f"make it {_LAYOUT}, or list the images in a CSV file"
        )
    return listing


def _further(folder: Path, paths: Sequence[str]) -> set[str]:
    """The folders within `folder`, if most of its images lie in them."""
    steps = [path[len(str(folder)) + 1 :].partition(os.sep) for path in paths]
    nested = [name for name, separator, _ in steps if separator]
    return set(nested) if 2 * len(nested) > len(paths) else set()


def _likeliest_root(data: Path) -> Path | None:
    """The folder that most of the images under `data` have as their DATA."""
    votes = _votes(Path(os.path.abspath(data)))
    return votes.most_common(1)[0][0] if votes.total() else None


def _votes(here: Path) -> Counter[Path]:
    votes = Counter[Path]()
    with suppress(InputError, OSError):
        for folder in islice(folders_under(here), _FOLDERS_TO_SURVEY):
            votes[folder.parent.parent] += len(list(images_in(folder)))
    return votes


def _wrong_level(data: Path, undivided: bool) -> str | None:
    """The path to use, if most images lie where another folder than `data` would have them."""
    votes = _votes(here := Path(os.path.abspath(data)))
    if not votes.total() or (best := votes.most_common(1)[0][0]) == here:
        return None
    if undivided and here.is_relative_to(best):
        return (
            f"{data} has no class folders: lay the images out as {_LAYOUT} or DATA/<class>/<images>"
        )
    if here.is_relative_to(best):
        return _too_low(data, here, best)
    rivals = [folder for folder in +votes if folder.parent == best.parent and folder != best]
    if any(_names_in(best) & _names_in(rival) for rival in rivals):
        return None  # they are domains with a level too many, and no datasets side by side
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
