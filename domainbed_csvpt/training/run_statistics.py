"""Adds to a trained run the statistics that `check`, `adapt` and unfamiliar images need."""

from collections.abc import Collection, Sequence
from contextlib import suppress
from dataclasses import replace
from pathlib import Path

import numpy as np
from torch import Tensor

from ..data.domains import Domain
from ..errors import InputError
from ..features.embedding import embed, group_numbers
from ..features.sampling import even_order
from ..features.statistics import SAMPLE_SIZE, Statistics
from ..hardware import default_device
from ..model.class_text import TextSettings, check_words, text_head
from ..model.classifier import Classifier
from ..runs.loading import load
from ..runs.saving import write_statistics


def add_statistics(run: Path, domains: Sequence[Domain], test_domains: Collection[int]) -> None:
    """Summarise the stored model's features of an even sample of the source domains' images."""
    model = load(run).to(default_device())
    sources = [domain for i, domain in enumerate(domains) if i not in test_domains]
    domain_ids = np.repeat(range(len(sources)), [len(domain.paths) for domain in sources])
    labels = np.concatenate([domain.labels for domain in sources])
    features = embed(model, sources, np.sort(even_order(labels, domain_ids)[:SAMPLE_SIZE]))
    features = replace(features, groups=group_numbers(sources, features))
    write_statistics(run, model, Statistics.of(features, len(model.classes), _names(model)))


def _names(model: Classifier) -> Tensor | None:
    """Return the class names' embeddings, or None if the backbone can't read these names."""
    recorded = model._settings.recorded()
    settings = TextSettings(**{k: recorded[k] for k in recorded.keys() & TextSettings.model_fields})
    with suppress(InputError):
        check_words(model._backbone, model.classes, settings)
        return text_head(model._backbone, model.classes, settings)[0]
    return None
