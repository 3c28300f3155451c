"""Scores a stored model on labelled images that it may never have seen."""

from collections.abc import Mapping, Sequence
from dataclasses import replace
from pathlib import Path
from typing import Any
from unicodedata import normalize

import numpy as np
import torch
from tqdm import tqdm

from ..config import Settings, unknown
from ..data.copies import clusters_of, group_mates, near_copies
from ..data.domains import NO_DOMAIN, Domain
from ..data.feeds import ImageFeed, plain_requests
from ..data.reading import list_data, readable
from ..data.splits import Indices
from ..display import notify
from ..errors import InputError
from ..hardware import default_device
from ..model.classifier import Classifier
from ..runs.folder import RECORDS, RunFolder
from ..runs.loading import load
from ..runs.scores import from_logits, part_of, scores_of
from .evaluate import check_finite

ALL = "all"


def examine(
    run: Path, data: Path, columns: Mapping[str, str], reading: Settings, only_present: bool
) -> list[dict[str, Any]]:
    """The scores of each domain, and last those of all the images."""
    domains, classes = list_data(data, columns, trains=False)
    model = load(run).to(default_device())
    places = _places(classes, model.classes)
    reading = reading.changed(bit_depth=reading.bit_depth or model._settings.bit_depth)
    domains, notes = readable(domains, (), reading)
    if not (domains := [domain for domain in domains if domain.paths]):
        raise InputError(f"no image in {data} can be read")
    seen = _trained_on(run, domains)
    if seen:
        notes.append(f"the model was trained on {', '.join(seen)}, which flatters those scores")
    for note in notes:
        notify(note)
    domains = [replace(domain, labels=places[domain.labels]) for domain in domains]
    labels = np.concatenate([domain.labels for domain in domains])
    features = _features(model, domains)
    with torch.no_grad():
        logits = model.head(features).cpu()
    check_finite(logits, "a prediction")
    if only_present:
        logits[:, np.setdiff1d(range(len(model.classes)), labels)] = -torch.inf
    clusters = clusters_of(len(labels), near_copies(domains, features.cpu()), group_mates(domains))
    numbers = np.repeat(range(len(domains)), [len(domain.paths) for domain in domains])
    parts = [(d.name, numbers == i) for i, d in enumerate(domains) if d.name != NO_DOMAIN]
    found = from_logits(logits, labels)
    return [
        {"domain": name} | scores_of(part_of(found, own), clusters[own], model.classes)
        for name, own in [*parts, (ALL, numbers >= 0)]
    ]


def _places(classes: Sequence[str], known: Sequence[str]) -> Indices:
    """The model's number for each of the data's classes."""
    numbers = {normalize("NFC", name): i for i, name in enumerate(known)}
    if strays := [name for name in classes if normalize("NFC", name) not in numbers]:
        raise InputError(
            f"the model lacks {len(strays)} of the data's classes ({', '.join(strays[:10])}): "
            f"rename them or take them out. {unknown('class', strays[0], known)[:400]}"
        )
    return np.array([numbers[normalize("NFC", name)] for name in classes])


def _trained_on(run: Path, domains: Sequence[Domain]) -> list[str]:
    """Those that are, file for file, a training domain of a run of `fit` or `auto`."""
    if not (run / RECORDS).is_file() or not (records := RunFolder(run).read_records()):
        return []
    digests = enumerate(records[0]["args"].get("data_digest", "").split("-"))
    sources = tuple(d for i, d in digests if d and i not in records[0]["args"]["test_envs"])
    return [domain.name for domain in domains if domain.signature.content.startswith(sources)]


@torch.no_grad()
def _features(model: Classifier, domains: Sequence[Domain]) -> torch.Tensor:
    feed = ImageFeed(domains, model.image_size, default_device(), cached=False)
    requests = [
        r for i, d in enumerate(domains) for r in plain_requests(i, np.arange(len(d.paths)))
    ]
    batches = tqdm(feed.batches(requests), total=len(requests), unit="batch", delay=2, leave=False)
    return torch.cat([model.features(x) for x, _ in batches])
