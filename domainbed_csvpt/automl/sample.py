"""Lists the data and draws the images that `auto` may use. No other file is opened."""

import math
from dataclasses import dataclass, field, replace
from itertools import compress
from pathlib import Path

import numpy as np

from ..config import Settings
from ..data.cache import ImageCache
from ..data.copies import clusters_in, groups_of
from ..data.domains import Domain
from ..data.images import THUMBNAIL, Plane
from ..data.names import check_names
from ..data.pixels import thumbnails_of
from ..data.reading import lacking_classes, readable
from ..data.splits import Indices
from ..data.store import Rows
from ..errors import InputError
from ..features.sampling import even_order
from ..training.prepare import RunData, prepare
from .options import AutoOptions


@dataclass
class Sample:
    """Images of several domains, in the order in which they are used. They are read on demand."""

    files: Domain
    domain_ids: Indices
    finds_range: bool = False  # of deep images
    checked: int = 0  # how many of the first files are known to be readable
    notes: list[str] = field(default_factory=list)  # one for each file that was skipped
    _digests: bytes = b""
    _thumbnails: Rows = field(default_factory=lambda: thumbnails_of([]))

    def __len__(self) -> int:
        return len(self.domain_ids)

    @property
    def reached(self) -> int:
        return self.checked + len(self.notes)

    def check(
        self, count: int, settings: Settings, side: int | None = None, deadline: float = math.inf
    ) -> None:
        """Read on to `count` images, and cache them at this `side`. The first give the range."""
        if not (part := self._part(self.checked, count)).paths:
            return
        planes = [THUMBNAIL, Plane(side)] if side else []
        sources = [] if self.reached or not self.finds_range else [0]
        if part.value_range and not settings.black_to_white:
            settings = settings.changed(value_range=part.value_range)
        [good], notes = readable([part], (), settings, planes, sources=sources, deadline=deadline)
        skipped = {*part.paths[: len(good.paths) + len(notes)]} - {*good.paths}
        self.domain_ids = self.domain_ids[[path not in skipped for path in self.files.paths]]
        self.files = replace(self.files.without(skipped), value_range=good.value_range)
        self.checked, self.notes = self.checked + len(good.paths), [*self.notes, *notes]
        self._digests += ImageCache.from_environment().digests(good).tobytes()
        if not len(self):
            raise InputError(f"no image can be read ({notes[0]})")

    def first(self, start: int = 0, end: int | None = None) -> Domain:
        """Return some of the files that are checked, by default all."""
        part = self._part(start, end := self.checked if end is None else end)
        part.known_digests.append(self._digests[32 * start : 32 * end])
        return part

    def thumbnails(self, count: int) -> Rows:
        if count > (held := len(self._thumbnails)):
            new = thumbnails_of([self.first(held, count)])
            self._thumbnails = np.concatenate([self._thumbnails, new])
        return self._thumbnails[:count]

    def _part(self, start: int, end: int) -> Domain:
        files = self.files
        return replace(files, paths=files.paths[start:end], labels=files.labels[start:end])


def list_images(options: AutoOptions) -> RunData:
    """Return the data with the model's classes: all but those that only a test domain has."""
    data = RunData(Path("class names"), [], [], [])
    if options.data is not None:
        where = options.data, options.out, options.test_domains, options.columns
        data = prepare(*where, images=options.images, empty_classes=True, seed=options.seed)
    counts = class_counts(data)
    is_kept = (np.delete(counts, data.tests, 0).sum(0) > 0) | (counts.sum(0) == 0)
    classes = sorted({*compress(data.classes, is_kept), *options.classes})
    check_names("classes", [classes])
    if len(classes) < 2:
        raise InputError(f"there is only one class to learn, {classes[0]}: a classifier needs two")
    places = {name: i for i, name in enumerate(classes)}
    labels = np.array([places.get(name, -1) for name in data.classes])
    domains = [replace(domain, labels=labels[domain.labels]) for domain in data.domains]
    notes = [*lacking_classes(domains, classes)]
    if unknown := [name for name in data.classes if name not in places]:
        notes.append(f"the model lacks {', '.join(unknown[:10])}: those test images are not scored")
    return replace(data, domains=domains, classes=classes, notes=notes)


def class_counts(data: RunData) -> Indices:
    """Return how many images of the model's classes are listed, as [domains, classes]."""
    size = len(data.classes)
    rows = [np.bincount(d.labels[d.labels >= 0], minlength=size) for d in data.domains]
    return np.array(rows, np.int64).reshape(len(rows), size)


def draw(data: RunData, is_test: bool, count: int, seed: int) -> Sample:
    """Draw up to `count` training or test images, so that every prefix is even over domains.

    Training images are even over classes too. Test images keep the classes' own shares.
    """
    ids = np.array([i for i in range(len(data.domains)) if (i in data.tests) == is_test], np.int64)
    if not (domains := [data.domains[i] for i in ids]):
        return Sample(Domain("", "", [], ids), ids)
    paths = [path for domain in domains for path in domain.paths]
    labels = np.concatenate([domain.labels for domain in domains])
    members = np.repeat(range(len(ids)), [len(domain.paths) for domain in domains])
    order = even_order(labels * (not is_test), members, seed)
    order = order[labels[order] >= 0][:count]
    groups = {path: group for domain in domains for path, group in domain.groups.items()}
    files = replace(domains[0], paths=[paths[i] for i in order], labels=labels[order])
    return Sample(replace(files, groups=groups), ids[members[order]])


def clusters_of(*parts: tuple[Sample, int]) -> Indices:
    """Number the first images of these samples, so that copies and groups share a number."""
    files = [sample.first(0, count) for sample, count in parts]
    thumbnails = np.concatenate([sample.thumbnails(count) for sample, count in parts])
    return clusters_in(thumbnails, np.concatenate([own.labels for own in files]), groups_of(files))
