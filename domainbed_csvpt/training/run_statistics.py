"""Adds to a trained run the statistics that `check`, `adapt` and unfamiliar images need."""

from collections.abc import Collection, Sequence
from dataclasses import replace
from pathlib import Path

import numpy as np
import torch

from ..data.domains import Domain
from ..features.embedding import embed, group_numbers
from ..features.sampling import even_order
from ..features.sets import FeatureSet
from ..features.statistics import SAMPLE_SIZE, Statistics
from ..hardware import default_device
from ..methods.registry import all_methods
from ..model.class_text import TextSettings, text_head
from ..runs.loading import load_named
from ..runs.saving import write_statistics
from .activations import activations_for


def add_statistics(run: Path, domains: Sequence[Domain], test_domains: Collection[int]) -> None:
    """Summarise the stored model's features of an even sample of the source domains' images."""
    algorithm, model = load_named(run)
    kind, backbone, settings = all_methods()[algorithm], model._backbone, model._settings
    model.to(device := default_device())
    sources = [domain for i, domain in enumerate(domains) if i not in test_domains]
    sizes = [len(domain.paths) for domain in sources]
    labels, domain_ids = (
        np.concatenate([d.labels for d in sources]),
        np.repeat(range(len(sizes)), sizes),
    )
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
        return
    features = replace(features, groups=group_numbers(sources, features))
    text = None
    if isinstance(settings, TextSettings) and kind.reads_text(backbone, model.classes, settings):
        text = text_head(backbone, model.classes, settings)[0]
    write_statistics(run, model, Statistics.of(features, len(model.classes), text))
