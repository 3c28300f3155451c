"""Adds to a trained run the statistics that `check`, `adapt` and unfamiliar images need."""

from collections.abc import Sequence
from dataclasses import replace
from pathlib import Path

import numpy as np
import torch
from torch import Tensor

from ..config import Settings
from ..data.copies import clusters_in, groups_of, sketches_of
from ..data.pixels import thumbnails_of
from ..data.splits import Indices
from ..data.store import Rows
from ..features.embedding import blank_features, embed
from ..features.sampling import even_order
from ..features.sets import FeatureSet
from ..features.statistics import SAMPLE_SIZE, Statistics, tally
from ..hardware import default_device
from ..methods.registry import all_methods
from ..runs.loading import load_named
from ..runs.predictions import read_predictions
from ..runs.saving import write_statistics
from .activations import activations_for
from .prepare import RunData


def add_statistics(run: Path, data: RunData, trained_with: Settings) -> None:
    """Summarise the stored model's features of an even sample of the source domains' images."""
    algorithm, model = load_named(run, precision=trained_with.precision)
    kind, backbone, settings = all_methods()[algorithm], model._backbone, model._settings
    model.to(device := default_device())
    sources = [data.domains[i] for i in data.sources]
    sizes = [len(domain.paths) for domain in sources]
    (sketches, labels), domain_ids = _seen(data), np.repeat(range(len(sizes)), sizes)
    images = np.sort(even_order(labels, domain_ids)[:SAMPLE_SIZE])
    stored = activations_for(kind, backbone, settings, sources, device)
    if stored and stored.block:  # the frozen blocks need not run again
        stored.has_warned = True  # training has said so already if the cache has no room
        numbers = np.concatenate([np.arange(size) for size in sizes])
        items = [stored.item(domain_ids[i], numbers[i], 0) for i in images]
        batches = (torch.from_numpy(np.stack(rows)).to(device) for rows in stored.batches(items))
        with torch.no_grad():
            x = torch.cat([model.encode(stored.widened(rows)).cpu() for rows in batches])
        paths = [item.domain.paths[item.image] for item in items]
        features = FeatureSet(x, labels[images], domain_ids[images], None, paths)
    else:
        features = embed(model, sources, images)
    if features.x.ndim != 2:  # a user's own model may hand its head more than one vector
        return write_statistics(run, model, Statistics(seen=(sketches, labels)))
    groups = np.array(groups_of(sources), object)[images]
    features = replace(features, groups=clusters_in(sketches[images], labels[images], [*groups]))
    found = Statistics.of(features, sketches[images], len(model.classes), blank_features(model))
    held_out = _held_out(run, data.sources)
    write_statistics(run, model, replace(found, held_out=held_out, seen=(sketches, labels)))


def add_seen(run: Path, data: RunData) -> None:
    """Store only what `evaluate` needs to recognise the training images."""
    write_statistics(run, load_named(run)[1], Statistics(seen=_seen(data)))


def _seen(data: RunData) -> tuple[Rows, Indices]:
    sources = [data.domains[i] for i in data.sources]
    sketches = np.concatenate([sketches_of(thumbnails_of([domain])) for domain in sources])
    return sketches, np.concatenate([domain.labels for domain in sources])


def _held_out(run: Path, sources: Sequence[int]) -> Tensor | None:
    tallies = [
        tally(own.labels.numpy(), np.array(number), (own.predicted == own.labels).numpy())
        for number, i in enumerate(sources)
        if (own := read_predictions(run, f"env{i}_out"))
    ]
    return torch.cat(tallies) if tallies else None
