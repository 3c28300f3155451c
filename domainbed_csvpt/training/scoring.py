"""Scores a stored model on labelled images, for `csvpt evaluate`."""

import json
import re
from collections import Counter
from collections.abc import Sequence
from difflib import get_close_matches
from itertools import compress
from pathlib import Path
from typing import Any

import numpy as np
import torch

from ..config import Settings
from ..data.copies import clusters_in, groups_of, sketches_of
from ..data.domains import NO_DOMAIN, Domain
from ..data.images import THUMBNAIL, Plane
from ..data.names import match_classes
from ..data.pixels import thumbnails_of
from ..data.reading import readable
from ..data.splits import Indices
from ..data.store import Rows
from ..display import notify
from ..errors import InputError
from ..features.embedding import embed, logits_of
from ..model.classifier import Classifier
from ..runs.folder import AUTO, RECORDS, RunFolder
from ..runs.identity import FILES_KEY
from ..runs.predictions import Predictions
from ..runs.promises import promise_of
from ..runs.saving import SEEN, read_seen
from ..runs.scores import from_logits, part_of, scores_of

_CONFUSIONS = 5  # how many are reported


def score_run(
    run: Path,
    model: Classifier,
    domains: Sequence[Domain],
    classes: Sequence[str],
    reading: Settings,
    only_present: bool,
    allow_unknown: bool,
) -> list[dict[str, Any]]:
    """Return the scores of each domain, and last those of all the images."""
    if (splits := {domain.split for domain in domains}) & {"train", "valid", "rest"}:
        role = "test" if "test" in splits else "valid" if "valid" in splits else "train"
        domains = [domain for domain in domains if domain.split in (role, None)]
        notify(f"only the {role} split is scored. To score another, pass it alone")
    promise = promise_of(run)
    names, numbers = _class_numbers(classes, model.classes, allow_unknown)
    domains, notes = readable(domains, (), reading, [Plane(model.image_size), THUMBNAIL])
    if not any((numbers[domain.labels] < len(model.classes)).any() for domain in domains):
        raise InputError("the data has no readable image of the model's classes")
    thumbnails, folder = thumbnails_of(domains), run.parent if run.is_file() else run
    is_new = _is_new(folder, model, domains, thumbnails, numbers, notes)
    if not is_new.any():
        raise InputError("the model was trained or adapted on all these images: give it others")
    if not is_new.all():
        notes.append(
            f"{(~is_new).sum():,} images are left out: the model was trained or adapted on them"
        )
    for note in notes:
        notify(note)

    features = embed(model, domains, np.flatnonzero(is_new))
    logits, labels = logits_of(model, features), numbers[features.y.numpy()]
    if only_present:
        logits[:, np.setdiff1d(range(len(model.classes)), labels)] = -torch.inf
    predictions, known = from_logits(logits, labels), labels < len(model.classes)
    if not known.any():
        raise InputError("the model was trained or adapted on all these images of its classes")
    groups = [*compress(groups_of(domains), is_new)]
    clusters = clusters_in(thumbnails[is_new], labels, groups)
    masks = {d.name: known & (features.domains == i) for i, d in enumerate(domains)}
    total = "all"
    while total in masks:  # a domain has that name
        total = f"({total})"
    lines = [
        {"domain": name} | _scores(part_of(predictions, mask), clusters[mask], names)
        for name, mask in (masks | {total: known}).items()
        if name != NO_DOMAIN and mask.any()
    ]
    for line in lines[:-1] or lines:
        if len(line["by_class"]) > 1 and line["accuracy"] < line["majority_accuracy"]:
            notify(
                f"warning: {line['domain']} scored {line['accuracy']:.1%}, but always answering "
                f"its commonest class would score {line['majority_accuracy']:.1%}"
            )
    # Each unknown class keeps only its commonest prediction.
    unknown = {row["label"]: row for row in _confusions(part_of(predictions, ~known), names)[::-1]}
    lines[-1] |= promise._asdict() | {"unknown_classes": [unknown[c] for c in sorted(unknown)]}
    return lines


def _scores(predictions: Predictions, clusters: Indices, names: Sequence[str]) -> dict[str, Any]:
    return scores_of(predictions, clusters, names) | {
        "majority_accuracy": int(predictions.labels.bincount().max()) / len(clusters),
        "confusions": _confusions(predictions, names)[:_CONFUSIONS],
    }


def _confusions(predictions: Predictions, names: Sequence[str]) -> list[dict[str, Any]]:
    """Count each pair of a true class and another predicted class, commonest first."""
    labels, predicted = predictions.labels.tolist(), predictions.predicted.tolist()
    sizes, pairs = Counter(labels), Counter(zip(labels, predicted, strict=True))
    return [
        {"label": names[a], "predicted": names[b], "images": count, "class_images": sizes[a]}
        for (a, b), count in pairs.most_common()
        if a != b
    ]


def _class_numbers(
    classes: Sequence[str], known: Sequence[str], allow_unknown: bool
) -> tuple[list[str], Indices]:
    """Return the known names followed by the unknown ones, and each class's place among them."""
    unknown, numbers = match_classes(classes, known)
    if unknown and not (allow_unknown and len(unknown) < len(classes)):
        shown = ", ".join(name + _suggestion(name, known) for name in unknown[:10])
        remedy = "rename them, or pass --allow-unknown-classes to report them apart"
        if len(unknown) == len(classes):
            remedy = f"it knows only {', '.join(known)[:300]}"
        raise InputError(f"the model lacks {len(unknown)} of the data's classes, {shown}: {remedy}")
    return [*known, *unknown], np.array(numbers)


def _suggestion(name: str, known: Sequence[str]) -> str:
    """Suggest a known class only if `name` looks like a typing mistake for it."""
    similar = {
        other.casefold(): other
        for other in known
        if abs(len(other) - len(name)) <= 1 and re.findall(r"\d", other) == re.findall(r"\d", name)
    }
    close = get_close_matches(name.casefold(), similar, n=1, cutoff=0.85)
    return f" (did you mean {similar[close[0]]!r}?)" if close else ""


def _is_new(
    run: Path,
    model: Classifier,
    domains: Sequence[Domain],
    thumbnails: Rows,
    numbers: Indices,
    notes: list[str],
) -> np.ndarray:
    """Say of each image whether the model has learned neither from it nor from a copy of it."""
    if (seen := read_seen(run, model)) is None:
        if Path(run, RECORDS).exists() or model._adaptation:
            notes.append(f"{run} has no {SEEN}, so only whole training domains are recognised")
        whole = _trained_on(run, domains)
        is_new = [not (d.name in whole or _is_like_source(run, d)) for d in domains]
        return np.repeat(is_new, [len(domain.paths) for domain in domains])
    sketches = np.concatenate([seen[0], sketches_of(thumbnails)])
    clusters = clusters_in(
        sketches, np.concatenate([seen[1], *(numbers[d.labels] for d in domains)])
    )
    return ~np.isin(clusters[len(seen[0]) :], clusters[: len(seen[0])])


def _trained_on(run: Path, domains: Sequence[Domain]) -> list[str]:
    """Return the domains that are, file for file, a training domain of the run."""
    if not (records := RunFolder(run).scan_records()[0]):
        return []
    digests = enumerate(records[0]["args"].get(FILES_KEY, "").split("-"))
    sources = tuple(d for i, d in digests if d and i not in records[0]["args"]["test_envs"])
    return [domain.name for domain in domains if domain.signature.content.startswith(sources)]


def _is_like_source(run: Path, domain: Domain) -> bool:
    """Compare names and sizes, because `auto` has no digest of a domain that it only sampled."""
    found = json.loads((run / AUTO).read_bytes()) if (run / AUTO).is_file() else {}
    size = found.get("images", {}).get(domain.name)
    return size == len(domain.paths) and domain.name not in found.get("test", {})
