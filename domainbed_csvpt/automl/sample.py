"""Lists the data and draws the images that `auto` may use. No other file is opened."""

from collections.abc import Sequence
from dataclasses import dataclass, replace
from itertools import compress
from pathlib import Path

import numpy as np
from torch import Tensor

from ..config import Settings
from ..data.checks import lacking_classes
from ..data.copies import clusters_of, group_mates, near_copies
from ..data.domains import Domain
from ..data.names import check_names
from ..data.reading import readable
from ..data.splits import Indices
from ..errors import InputError
from ..features.sampling import even_order
from ..training.prepare import RunData, prepare
from .options import AutoOptions


@dataclass(frozen=True)
class Sample:
    """Images of several domains, in the order in which they are used."""

    files: Domain
    domain_ids: Indices

    def __len__(self) -> int:
        return len(self.domain_ids)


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


def checked(sample: Sample, settings: Settings) -> tuple[Sample, list[str]]:
    """Raise for an image that can't be read, or else return the others with notes."""
    (files,), notes = readable([sample.files], (), settings)
    if len(sample) and not files.paths:
        raise InputError(f"no image can be read ({notes[0]})")
    kept = set(files.paths)
    return Sample(files, sample.domain_ids[[p in kept for p in sample.files.paths]]), notes


def clusters_in(parts: Sequence[tuple[Sample, int]], features: Tensor) -> Indices:
    """Number the first images of these samples, so that copies and groups share a number."""
    files = [replace(s.files, paths=s.files.paths[:n], labels=s.files.labels[:n]) for s, n in parts]
    return clusters_of(len(features), near_copies(files, features), group_mates(files))
