"""Checks and adapts a loaded model at a new site, from that site's images."""

import copy
import heapq
import os
import random
from collections.abc import Sequence
from dataclasses import replace
from itertools import count
from typing import Any
from unicodedata import normalize

import numpy as np
import torch
from torch import nn
from torch.nn import functional as F

from ..config import Settings
from ..data.decoding import refusing_truncated_files
from ..data.domains import Domain
from ..data.images import normalise, to_floats
from ..data.reading import readable
from ..display import notify
from ..errors import InputError
from ..features.adapting import UNLABELLED, adapt, with_classes, with_site
from ..features.checking import check
from ..features.embedding import embed, group_numbers, logits_of
from ..features.sampling import even_order
from ..features.sets import FeatureSet
from ..model.class_text import as_words
from ..model.classifier import Classifier
from ..model.heads import CosineHead, Head, UnitLinear
from ..model.predicting import decoded_batches, listed, readable_images

_MOST_IMAGES = 5000  # of a larger site, a random sample is read
_FEWEST_IMAGES = 10

Labelled = tuple[Sequence[Domain], Sequence[str]]  # domains and their class names


def check_images(model: Classifier, images: Any, reading: Settings) -> dict[str, Any]:
    """Return what `csvpt check --json` prints. `reading` has bit_depth and skip_unreadable."""
    statistics = model._require_statistics()
    site, total = _unlabelled_features(model, images, reading, _FEWEST_IMAGES)
    findings = check(statistics, site, logits_of(model, site))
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
    _linear_head(model.head, 1)  # refuse another kind of head before any image is read
    if labelled is not None:
        classes, domains = _with_model_classes(model.classes, *labelled, add_classes)
        parts.append(_labelled_features(model, domains, reading))
    if unlabelled is not None:
        fewest = 1 if parts else _FEWEST_IMAGES
        others = _unlabelled_features(model, unlabelled, reading, fewest)[0]
        known = {os.path.realpath(path) for part in parts for path in part.paths}
        is_new = [not (isinstance(p, str) and os.path.realpath(p) in known) for p in others.paths]
        parts.append(replace(others, groups=-1 - np.arange(len(others)))[np.array(is_new)])
    site = sum(parts[1:], parts[0])
    if len(site) < 2:
        raise InputError("adapt needs more than one image of the site")
    statistics = with_classes(statistics, len(classes))
    head = _linear_head(model.head, float(site.x.norm(dim=1).mean()))
    found = adapt(head, statistics, site)
    if found.head is None:
        new = copy.deepcopy(model, {id(model._backbone): model._backbone})
    else:
        new = model.with_head(found.head, classes)
        statistics = replace(statistics, calibrated=True)
    logits, is_unlabelled = logits_of(new, site), site.y.numpy() == UNLABELLED
    new._statistics = with_site(statistics, site, logits.argmax(1))
    estimate = {}
    if is_unlabelled.sum() >= _FEWEST_IMAGES:
        estimate = check(new._statistics, site[is_unlabelled], logits[is_unlabelled])
        estimate = estimate if estimate["trusted"] else {}
    new._adaptation = {
        "adapted": found.head is not None,
        "expected_gain": found.expected_gain,
        "site_share": found.site_share,
        **{key: estimate.get(key) for key in ("expected_accuracy", "expected_range")},
        "unlabelled": int(is_unlabelled.sum()),
        "labelled": int((~is_unlabelled).sum()),
        "added_classes": classes[len(model.classes) :],
    }
    notify(_outcome(found.head is not None, found.expected_gain))
    return new


def embed_images(
    model: Classifier, images: Sequence[Any], reading: Settings | None = None
) -> FeatureSet:
    """Return the features of paths, through the store, or of images in memory.

    Without `reading`, no image is skipped. An image in memory has its position for a path.
    """
    reading = reading or model._settings.changed(skip_unreadable=False)
    if not images:
        raise InputError("there are no images")
    labels = np.full(len(images), UNLABELLED)
    if all(isinstance(image, str) for image in images):
        folder = os.path.commonpath([os.path.dirname(os.path.abspath(path)) for path in images])
        return _embed_files(model, [Domain(folder, folder, images, labels)], reading)
    rows = []
    for batch in decoded_batches(iter(images), model.image_size, reading.bit_depth):
        pixels = torch.from_numpy(np.stack([p for _, p in readable_images(batch, strict=True)]))
        with torch.no_grad():
            x = normalise(to_floats(pixels.to(next(model.parameters()).device)))
            rows.append(model.features(x).float().cpu())
    paths: list[Any] = [path if isinstance(path, str) else i for i, path in enumerate(images)]
    return FeatureSet(torch.cat(rows), labels, np.zeros_like(labels), None, paths)


def _embed_files(model: Classifier, domains: Sequence[Domain], reading: Settings) -> FeatureSet:
    domains, notes = readable(domains, (), reading)
    for note in notes:
        notify(note)
    if not any(domain.paths for domain in domains):
        raise InputError("none of the images can be read")
    with refusing_truncated_files():
        return embed(model, domains)


def _unlabelled_features(
    model: Classifier, images: Any, reading: Settings, fewest: int
) -> tuple[FeatureSet, int]:
    """Return the features of a bounded random sample, and how many images there are in all."""
    counter, draw = count(), random.Random(0).random
    numbered = zip(listed(images), counter, strict=False)
    sample = sorted(heapq.nsmallest(_MOST_IMAGES, numbered, lambda _: draw()), key=lambda s: s[1])
    site = embed_images(model, [image for image, _ in sample], reading)
    if len(site) < fewest:
        raise InputError(
            f"{len(site)} images are too few to judge a site by: give {fewest} or more"
        )
    return site, next(counter) - (len(sample) - len(site))


def _labelled_features(
    model: Classifier, domains: Sequence[Domain], reading: Settings
) -> FeatureSet:
    """Return the features of a bounded sample that is even over classes, as one domain."""
    paths = [path for domain in domains for path in domain.paths]
    labels = np.concatenate([domain.labels for domain in domains])
    surplus = {paths[i] for i in even_order(labels, np.zeros_like(labels))[_MOST_IMAGES:]}
    features = _embed_files(model, [domain.without(surplus) for domain in domains], reading)
    if lost := set(labels.tolist()) - set(features.y.tolist()):
        example = paths[labels.tolist().index(min(lost))]
        raise InputError(f"no image of the class of {example} can be read: fix or remove them")
    groups = group_numbers(domains, features)
    return replace(features, domains=np.zeros_like(groups), groups=groups)


def _with_model_classes(
    known: Sequence[str], domains: Sequence[Domain], names: Sequence[str], add_classes: bool
) -> tuple[list[str], list[Domain]]:
    """Return the new model's classes, and the domains labelled by them, without a test split."""
    if not (domains := [domain for domain in domains if domain.split != "test"]):
        raise InputError("the labelled images are all in a test split, which is never trained on")
    used = {names[label] for domain in domains for label in np.unique(domain.labels)}
    numbers = {normalize("NFC", name): i for i, name in enumerate(known)}
    new = sorted(name for name in used if normalize("NFC", name) not in numbers)
    spellings = {as_words(name): name for name in known}
    if slips := [name for name in new if as_words(name) in spellings]:
        raise InputError(
            f"the model spells {slips[0]!r} as {spellings[as_words(slips[0])]!r}: rename it"
        )
    if new and not add_classes:
        raise InputError(
            f"the model lacks the classes {', '.join(new[:10])}: rename them, or pass "
            f"--add-classes. It knows {', '.join(known)[:300]}"
        )
    numbers |= {normalize("NFC", name): i for i, name in enumerate(new, len(known))}
    labels = np.array([numbers.get(normalize("NFC", name), 0) for name in names])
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


def _outcome(is_adapted: bool, gain: float | None) -> str:
    if not is_adapted:
        return (
            "declined to adapt, because no gain is expected at this site. The new model gives "
            "the same labels, and only treats the site's images as familiar"
        )
    if gain is None:
        return "adapted, but there was no way to try the gain: test the model on labelled images"
    return f"adapted: expect about {100 * gain:+.1f} points of balanced accuracy at this site"
