"""A domain: the paths and labels of its images, from a folder or a CSV file."""

import hashlib
import os
from collections import defaultdict
from collections.abc import Collection, Mapping, Sequence
from dataclasses import dataclass, field, replace
from functools import cached_property

import numpy as np

from ..errors import InputError
from .deep import Range
from .names import check_labelled, check_names, one_spelling, split_roles
from .splits import Indices

Listing = Mapping[str, Sequence[str]]  # a domain's image files, by class
NO_DOMAIN = "(no domain)"  # the name of images that come with none


@dataclass(frozen=True)
class Signature:
    content: str  # of names, labels and sizes: the same for a copy of the folder
    state: str  # of the files' times as well: it changes whenever a file is written


@dataclass(frozen=True)
class Domain:
    name: str
    root: str
    paths: Sequence[str]
    labels: Indices
    as_domainbed: bool = False  # its files are decoded as DomainBed does, not as a person sees them
    value_range: Range = None  # of its deep images
    groups: Mapping[str, str] = field(default_factory=dict)  # by path; a group stays in one split
    # "train", "valid" or "test" for a dataset's own split, or "rest" for a domain beside test rows
    split: str | None = None
    # The cache keeps the files' digests here once it has them. A changed copy starts without.
    known_digests: list[bytes] = field(default_factory=list, init=False, repr=False, compare=False)

    def __post_init__(self) -> None:
        # On Windows, NumPy 1 makes 32-bit integers, which torch's losses refuse.
        object.__setattr__(self, "labels", np.asarray(self.labels, np.int64))

    @cached_property
    def signature(self) -> Signature:
        content, times = hashlib.sha256(self.labels.tobytes()), hashlib.sha256()
        for path in self.paths:
            try:
                stat = os.stat(path)
            except OSError:
                stat = os.lstat(path)  # a broken link
            content.update(b"%b\0%d\0" % (os.fsencode(path.removeprefix(self.root)), stat.st_size))
            times.update(b"%d %d " % (stat.st_mtime_ns, stat.st_ctime_ns))
        times.update(content.digest())
        return Signature(content.hexdigest(), times.hexdigest())

    @property
    def place(self) -> str:
        """A short key for the domain's location, which stays the same when its files change."""
        where = os.path.realpath(self.root), self.name, self.as_domainbed
        return hashlib.sha256(ascii(where).encode()).hexdigest()[:16]

    @property
    def reading(self) -> tuple[bool, Range]:
        """How its files are turned into pixels, as `open_image` takes it."""
        return self.as_domainbed, self.value_range and tuple(map(float, self.value_range))

    def key(self, digest: bytes, *more: object) -> bytes:
        """Return the key under which the cache holds what is computed from a file."""
        return hashlib.sha256(digest + ascii((self.reading, more)).encode()).digest()

    def lacking(self, classes: Sequence[str]) -> list[str]:
        """Return the classes that have no image here."""
        held = set(self.labels.tolist())
        return [name for label, name in enumerate(classes) if label not in held]

    def without(self, paths: Collection[str]) -> "Domain":
        kept = [i for i, path in enumerate(self.paths) if path not in paths]
        if len(kept) == len(self.paths):
            return self
        return replace(self, paths=[self.paths[i] for i in kept], labels=self.labels[kept])


def digest(domains: Sequence[Domain]) -> str:
    """Return a digest of the images' names, labels and sizes. It survives a move of the folder."""
    return "-".join(domain.signature.content[:16] for domain in domains)


def sizes_of(domains: Sequence[Domain]) -> dict[str, int]:
    return {domain.name: len(domain.paths) for domain in domains}


def merged(domains: Sequence[Domain], root: str) -> Domain:
    """Return one domain that holds the images of all these."""
    return replace(
        domains[0],
        name="+".join(domain.name for domain in domains),
        root=root,
        paths=[path for domain in domains for path in domain.paths],
        labels=np.concatenate([domain.labels for domain in domains]),
    )


def _with_one_spelling(found: Mapping[str, tuple[str, Listing]]) -> dict[str, tuple[str, Listing]]:
    """Merge names that differ only in how an accent is encoded, as on macOS and Windows."""
    classes = one_spelling({c for _, own in found.values() for c in own})
    domains = one_spelling(found)
    joined: dict[str, dict[str, list[str]]] = defaultdict(lambda: defaultdict(list))
    for domain, (_, listing) in found.items():
        for name, paths in listing.items():
            joined[domains[domain]][classes[name]] += paths
    return {name: (found[name][0], dict(joined[name])) for name in domains.values()}


def label_by_name(
    found: Mapping[str, tuple[str, Listing]],
    as_domainbed: bool = False,
    *,
    trains: bool = True,
    empty_classes: Collection[str] = (),
) -> tuple[list[Domain], list[str]]:
    """Return the sorted domains and class names. `found` has each domain's root and files."""
    found = _with_one_spelling(found)
    held = {name: {c for c in listing if listing[c]} for name, (_, listing) in found.items()}
    check_names("domains", [found.keys()])
    check_names("classes", [{*own, *empty_classes} for own in held.values()] or [empty_classes])
    classes, roles = sorted(set(empty_classes).union(*held.values())), split_roles(found)
    check_labelled(classes if trains else ())
    if trains and len(classes) < 2:
        raise InputError(f"there is only the class {classes[0]!r}, and a classifier needs two")
    for name, own in held.items() if trains else ():
        if len(held) > 1 and all(own.isdisjoint(held[other]) for other in held if other != name):
            raise InputError(
                f"domain {name} shares no class with another domain (it has "
                f"{', '.join(sorted(own)[:5])}): name its classes as they do, or take it out"
            )
    domains = [
        Domain(
            name=name,
            root=root,
            paths=[path for c in classes for path in listing.get(c, ())],
            labels=np.repeat(range(len(classes)), [len(listing.get(c, ())) for c in classes]),
            as_domainbed=as_domainbed,
            split=roles.get(name),
        )
        for name, (root, listing) in sorted(found.items())
    ]
    return domains, classes
