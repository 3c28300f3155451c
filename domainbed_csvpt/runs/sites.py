"""Checks and adapts a loaded model at a new site, from that site's images."""

import copy
import heapq
import operator
import os
import random
from collections.abc import Sequence
from dataclasses import replace
from functools import reduce
from itertools import count
from typing import Any

import numpy as np
import torch
from torch import nn
from torch.nn import functional as F

from ..config import READING, Settings
from ..data.copies import clusters_in, distinct, is_blank, sketches_of
from ..data.domains import Domain
from ..data.images import THUMBNAIL, Plane, normalise, to_floats
from ..data.names import check_labelled, match_classes
from ..data.pixels import thumbnails_of
from ..data.reading import readable
from ..data.store import Rows
from ..display import notify
from ..errors import InputError
from ..features.adapting import UNLABELLED, adapt, with_classes
from ..features.checking import check
from ..features.embedding import embed, logits_of
from ..features.sampling import even_order
from ..features.sets import FeatureSet
from ..features.statistics import SAMPLE_SIZE
from ..model.classifier import Classifier
from ..model.heads import CosineHead, Head, UnitLinear
from ..model.predicting import decoded_batches, listed, readable_images

_MOST_IMAGES = 5000  # of a larger site, a random sample is read
_FEWEST_IMAGES = 10
_ADAPTED = (
    "adapted. The gain and the accuracy at this site are unknown: label some further images, and "
    "score both models with csvpt evaluate"
)
_DECLINED = (
    "declined to adapt, because no gain is safe at this site. The new model gives the same "
    "labels, and only treats the site's images as familiar"
)

Labelled = tuple[Sequence[Domain], Sequence[str]]  # domains and their class names
Read = tuple[FeatureSet, Rows]  # features, and the images' sketches


def check_images(model: Classifier, images: Any, reading: Settings) -> dict[str, Any]:
    """Return what `csvpt check --json` prints. `reading` has the settings for reading images."""
    familiar, held_out = model._unfamiliarity().cpu(), model._require_statistics().held_out
    site, sketches, total = _unlabelled_features(model, images, reading)
    site = _enough(site[distinct(sketches)])
    findings = check(familiar, held_out, site, logits_of(model, site))
    return {"images": total, "images_used": len(site), **findings}


def adapt_model(
    model: Classifier,
    unlabelled: Any,
    labelled: Labelled | None,
    add_classes: bool,
    reading: Settings,
) -> Classifier:
    """Return a copy of the model for the site. Its `_adaptation` says what was done."""
    if unlabelled is None and labelled is None:
        raise InputError("adapt needs the site's images: give --unlabelled, --labelled or both")
    if add_classes and labelled is None:
        raise InputError("--add-classes needs --labelled images of those classes")
    statistics, classes, parts = model._require_statistics(), model.classes, []
    if statistics.sources is None:
        raise InputError(
            "adapt needs the features of training images, which this export lacks: adapt the run "
            "folder itself, or export it again with --with-features"
        )
    _linear_head(model.head, 1)  # refuse another kind of head before any image is read
    if labelled is not None:
        classes, domains = _with_model_classes(model.classes, *labelled, add_classes)
        parts.append(_labelled_features(model, domains, reading))
    if unlabelled is not None:
        others, sketches, _ = _unlabelled_features(model, unlabelled, reading)
        others = replace(others, groups=-1 - np.arange(len(others)))
        parts.append((others[is_real := ~is_blank(sketches)], sketches[is_real]))
    site = reduce(operator.add, [features for features, _ in parts])
    site = site[distinct(np.concatenate([sketches for _, sketches in parts]))]  # labelled first
    if len(site if labelled else _enough(site)) < 2:
        raise InputError("adapt needs more than one image of the site")
    sources = with_classes(statistics.sources, len(classes))
    drifted = not statistics.familiar or statistics.familiar.compare(site.x)[1]
    found = adapt(
        _linear_head(model.head, float(site.x.norm(dim=1).mean())), sources, site, drifted
    )
    if found.head is None:
        new = copy.deepcopy(model, {id(model._backbone): model._backbone})
    else:
        new, statistics = model.with_head(found.head, classes), replace(statistics, held_out=None)
    if labelled is not None:
        learned = parts[0][1], parts[0][0].y.numpy()
        before = statistics.seen or [column[:0] for column in learned]
        seen = tuple(map(np.concatenate, zip(before, learned, strict=True)))
        statistics = replace(statistics, seen=seen)
    sample = site[np.random.default_rng(0).permutation(len(site))[:SAMPLE_SIZE]]
    familiar = statistics.familiar and statistics.familiar.with_site(sample)
    new._statistics = replace(statistics, familiar=familiar, sources=sources)
    new._settings = new._settings.changed(**reading.model_dump(include={*READING[1:]}))
    new._adaptation = {
        "adapted": found.head is not None,
        "site_share": found.site_share,
        **dict.fromkeys(("expected_gain", "expected_accuracy", "expected_range")),
        "unlabelled": int((site.y == UNLABELLED).sum()),
        "labelled": int((site.y != UNLABELLED).sum()),
        "added_classes": classes[len(model.classes) :],
    }
    notify(_DECLINED if found.head is None else _ADAPTED)
    return new


def embed_images(model: Classifier, images: Sequence[Any], reading: Settings | None = None) -> Read:
    """Return the features of paths, through the store, or of images in memory, with their sketches.

    Without `reading`, no image is skipped. An image in memory has its position for a path.
    """
    reading = reading or model._settings.changed(skip_unreadable=False)
    if not images:
        raise InputError("there are no images")
    labels = np.full(len(images), UNLABELLED)
    if all(isinstance(image, str) for image in images):
        folder = os.path.commonpath([os.path.dirname(os.path.abspath(path)) for path in images])
        return _embed_files(model, [Domain(folder, folder, images, labels)], reading)
    rows, sketches = [], []
    for batch in decoded_batches(iter(images), [Plane(model.image_size), THUMBNAIL], reading):
        pixels, thumbnails = readable_images(batch, strict=True)[1]
        sketches.append(sketches_of(thumbnails))
        with torch.no_grad():
            x = to_floats(torch.from_numpy(pixels).to(next(model.parameters()).device))
            rows.append(model.features(normalise(x)).float().cpu())
    paths: list[Any] = [path if isinstance(path, str) else i for i, path in enumerate(images)]
    features = FeatureSet(torch.cat(rows), labels, np.zeros_like(labels), None, paths)
    return features, np.concatenate(sketches)


def _embed_files(model: Classifier, domains: Sequence[Domain], reading: Settings) -> Read:
    domains, notes = readable(domains, (), reading, [Plane(model.image_size), THUMBNAIL])
    for note in notes:
        notify(note)
    if not any(domain.paths for domain in domains):
        raise InputError("none of the images can be read")
    return embed(model, domains), sketches_of(thumbnails_of(domains))


def _unlabelled_features(
    model: Classifier, images: Any, reading: Settings
) -> tuple[FeatureSet, Rows, int]:
    """Return the features and sketches of a bounded random sample, and the number of images."""
    counter, draw = count(), random.Random(0).random
    numbered = zip(listed(images), counter, strict=False)
    sample = sorted(heapq.nsmallest(_MOST_IMAGES, numbered, lambda _: draw()), key=lambda s: s[1])
    site, sketches = embed_images(model, [image for image, _ in sample], reading)
    site = replace(site, paths=[p if isinstance(p, str) else sample[p][1] for p in site.paths])
    return site, sketches, next(counter) - (len(sample) - len(site))


def _enough(site: FeatureSet) -> FeatureSet:
    if len(site) < _FEWEST_IMAGES:
        raise InputError(
            f"too few images to judge a site by: it has {len(site)} once copies count as one, and "
            f"needs {_FEWEST_IMAGES} or more that are not blank"
        )
    return site


def _labelled_features(model: Classifier, domains: Sequence[Domain], reading: Settings) -> Read:
    """Return the features and sketches of a bounded sample, even over classes, as one domain."""
    paths = [path for domain in domains for path in domain.paths]
    labels = np.concatenate([domain.labels for domain in domains])
    surplus = {paths[i] for i in even_order(labels, np.zeros_like(labels))[_MOST_IMAGES:]}
    found, sketches = _embed_files(model, [domain.without(surplus) for domain in domains], reading)
    if lost := set(labels.tolist()) - set(found.y.tolist()):
        example = paths[labels.tolist().index(min(lost))]
        raise InputError(f"no image of the class of {example} can be read: fix or remove them")
    names = [
        domains[i].groups.get(path) for i, path in zip(found.domains, found.paths, strict=True)
    ]
    groups = clusters_in(sketches, groups=names)
    return replace(found, domains=np.zeros_like(groups), groups=groups), sketches


def _with_model_classes(
    known: Sequence[str], domains: Sequence[Domain], names: Sequence[str], add_classes: bool
) -> tuple[list[str], list[Domain]]:
    """Return the new model's classes, and the domains labelled by them, without a test split."""
    if not (domains := [domain for domain in domains if domain.split != "test"]):
        raise InputError("the labelled images are all in a test split, which is never trained on")
    used, labels = np.unique(np.concatenate([d.labels for d in domains])), np.zeros(len(names), int)
    new, labels[used] = match_classes([names[label] for label in used], known)
    check_labelled(new)
    if new and not add_classes:
        raise InputError(
            f"the model lacks the classes {', '.join(new[:10])}: rename them, or pass "
            f"--add-classes. It knows {', '.join(known)[:300]}"
        )
    return [*known, *new], [replace(domain, labels=labels[domain.labels]) for domain in domains]


@torch.no_grad()
def _linear_head(head: nn.Module, length: float) -> Head:
    """Return a head as one on unit features. `length` is that of a typical feature."""
    if type(head) not in (Head, UnitLinear, CosineHead, nn.Linear):
        raise InputError(
            f"adapt needs a linear or cosine head, and this is a {type(head).__name__}"
        )
    state = {name: tensor.float().cpu() for name, tensor in head.state_dict().items()}
    weight = state["weight"] * (length if type(head) is nn.Linear else 1)
    if "scale" in state:
        weight = state["scale"] * F.normalize(weight, dim=1)
    bias = state.get("bias", torch.zeros(len(weight)))
    return Head.of(weight, bias, float(state.get("temperature", 1)))
