"""`auto` from end to end: choose, compare, train the winner, and say what it is worth."""

import hashlib
import json
import os
import shutil
import time
from collections.abc import Mapping, Sequence
from dataclasses import replace
from pathlib import Path
from typing import Any

import numpy as np
import torch
from torch import Tensor
from tqdm import tqdm

from .. import __version__
from ..backbones import Backbone, stored_backbone
from ..config import MINUTES
from ..data.copies import clusters_of, group_mates, members_of, near_copies
from ..data.domains import digest, sizes_of
from ..data.reading import readable
from ..data.splits import Indices
from ..display import notify
from ..errors import InputError, naming_memory
from ..files import write_json, write_whole
from ..methods.base import Method
from ..methods.csvpt_fast import CSVPTFast
from ..methods.csvpt_plus import CSVPTPlus
from ..model.class_text import class_words
from ..model.classifier import Classifier
from ..runs.folder import AUTO, CARD, DESCRIPTION, FORMAT, RunFolder
from ..runs.integrity import finished_records
from ..runs.loading import load
from ..runs.scores import from_logits, part_of, scores_of
from ..training.prepare import RunData, prepare
from .assessing import assess
from .calibration import temperature_for, with_temperature
from .card import card_of, surest_mistakes
from .climbing import Climb
from .folds import Fold, folds_of
from .request import AutoOptions
from .sizing import Clock, choose_backbone
from .state import State
from .trials import WORK, Workshop

_FINAL = "all images"


def auto(
    data: str | os.PathLike[str],
    out: str | os.PathLike[str],
    *,
    minutes: float = MINUTES,
    test_domain: str | Sequence[str] | None = None,
    seed: int = 0,
    columns: Mapping[str, str] | None = None,
    **settings: Any,
) -> Classifier:
    """Train the best model that `minutes` allow, write the run folder `out`, and `load` it.

    `data` is a folder or a CSV file, with or without domains, and `columns` a CSV file's own names,
    such as {"label": "species"}. `auto.json` and `card.html` in `out` say what to expect at a new
    domain. Called again with the same arguments, it resumes.
    """
    tests = [test_domain] if isinstance(test_domain, str) else test_domain or []
    request = AutoOptions(Path(data), Path(out), minutes, tests, seed, columns or {}, settings)
    run_auto(request, time.monotonic())
    return load(out)


@naming_memory()
def run_auto(request: AutoOptions, began: float) -> dict[str, Any]:
    """Gives what `auto.json` holds. `began` is by `time.monotonic`."""
    clock, data = Clock(began, 60 * request.minutes), _read(request)
    groups = hashlib.sha256(group_mates(data.domains).tobytes()).hexdigest()[:16]
    asked = {"minutes": request.minutes, "seed": request.seed, "test_envs": data.tests}
    asked |= {"data_digest": digest(data.domains), "groups": groups, **request.given}
    with (run := RunFolder(request.out)).claimed():
        state = State(run, asked)
        if run.is_done:
            finished_records(run)
            return state.stored
        for note in data.notes:
            notify(note)
        backbone, why = _backbone(request, data, clock, state)
        notify(f"using {why}")
        shop = Workshop(request, data, backbone)
        clusters = _clusters(shop, [i for i in range(len(data.domains)) if i not in data.tests])
        sources, pool = shop.sources, shop.pool
        folds = folds_of(
            pool.labels[sources], pool.owners[sources], clusters[sources], request.seed
        )
        climb = Climb(shop, [Fold(sources[a], sources[b]) for a, b in folds], clock, state.decide)
        climb.run()
        head = {"format": FORMAT, "version": __version__, "request": asked, "why": why}
        found = _conclude(climb, clusters, head, run)
        run.mark_done()
        shutil.rmtree(run.path / WORK)
    return found


def _read(request: AutoOptions) -> RunData:
    data = prepare(
        request.data, request.out, request.test_domains, request.columns, seed=request.seed
    )
    class_words(data.classes, request.settings(CSVPTPlus))
    domains, notes = readable(data.domains, data.classes, request.settings(Method))
    if empty := [domain.name for domain in domains if not domain.paths]:
        raise InputError(f"no image of {empty[0]} can be read: take it out")
    trained = {int(y) for i, d in enumerate(domains) if i not in data.tests for y in d.labels}
    if len(trained) < 2:
        raise InputError("the training images are all of one class, and a classifier needs two")
    return replace(data, domains=domains, notes=notes)


def _backbone(
    request: AutoOptions, data: RunData, clock: Clock, state: State
) -> tuple[Backbone, str]:
    if earlier := state.stored.get("backbone"):
        return stored_backbone(*earlier[:-1]), earlier[-1]
    backbone, why = choose_backbone(request, data.domains, clock)
    for kind in (CSVPTFast, CSVPTPlus) if backbone.is_vit else ():
        kind.check(backbone, data.classes, request.settings(kind, head_start="means"))
    facts = [backbone.name, backbone.image_size, backbone.fingerprint, backbone.revision, why]
    state.decide("backbone", lambda: facts)
    return backbone, why


def _clusters(shop: Workshop, numbers: Sequence[int]) -> Indices:
    """Of all the images. Only those of these domains are compared."""
    domains = [shop.data.domains[i] for i in numbers]
    images = np.flatnonzero(np.isin(shop.pool.owners, numbers))
    pairs = near_copies(domains, shop.features[images].cpu()), group_mates(domains)
    return clusters_of(len(shop.pool.paths), *(images[part] for part in pairs))


def _conclude(
    climb: Climb, clusters: Indices, found: dict[str, Any], run: RunFolder
) -> dict[str, Any]:
    shop, best = climb.shop, climb.best
    data, pool, recipe = shop.data, shop.pool, best.recipe
    scored, logits = np.concatenate([fold.scored for fold in climb.folds]), torch.cat(best.logits)
    before = from_logits(logits, pool.labels[scored])
    temperature = temperature_for(logits, before.labels)
    after = from_logits(logits / temperature, pool.labels[scored])
    tested = np.flatnonzero(np.isin(pool.owners, data.tests))
    with tqdm(desc="Training on all", total=recipe.steps, unit="step", delay=2, leave=False) as bar:
        test_logits = shop.trial(recipe, _FINAL, shop.sources, tested, lambda _: bar.update())
    notes = list(data.notes)
    if tied := sum(map(len, members_of(clusters))):
        notes.append(f"{tied:,} images have a copy, a near copy or a group, which no split cuts")
    counts = np.bincount(pool.labels[shop.sources], minlength=len(data.classes)).tolist()
    found |= {
        "chosen": recipe.kind.__name__,
        "recipe": recipe.name,
        "backbone": shop.backbone.name,
        "image_size": shop.backbone.image_size,
        **assess(after, pool.owners[scored], clusters[scored], data.names, data.classes),
        "temperature": temperature,
        "ece_before": before.ece(),
        "test": _test_scores(shop, tested, test_logits, temperature, notes),
        "dataset": data.source.resolve().name,
        "images": sizes_of(data.domains),
        "class_images": dict(zip(data.classes, counts, strict=True)),
        "notes": notes,
        "folds": len(climb.folds),
        "tried": [outcome.described() for outcome in climb.outcomes],
        "seconds": climb.clock.used,
    }
    for note in notes[len(data.notes) :]:
        notify(note)
    # This file comes first, and marks the others as ours if the process ends among them.
    write_json(run.path / AUTO, found)
    mistakes = surest_mistakes(pool, scored, after, clusters[scored], data.classes)
    write_whole(run.path / CARD, card_of(found, mistakes))
    final = shop.folder(recipe, _FINAL)
    description = json.loads((final.path / DESCRIPTION).read_bytes())
    run.write_model(with_temperature(final.read_tensors(), temperature), description)
    run.write_records(final.read_records())
    return found


def _test_scores(
    shop: Workshop, images: Indices, logits: Tensor, temperature: float, notes: list[str]
) -> dict[str, Any]:
    """Without the images that have a copy or a group among those trained on."""
    if not len(images):
        return {}
    data, pool, clusters = shop.data, shop.pool, _clusters(shop, range(len(shop.data.domains)))
    if known := int((is_known := np.isin(clusters[images], clusters[shop.sources])).sum()):
        notes.append(
            f"{known:,} test images have a copy or a group in training, and are not scored"
        )
    before, after = (from_logits(logits / t, pool.labels[images]) for t in (1, temperature))
    return {
        data.names[i]: scores_of(part_of(after, own), clusters[images][own], data.classes)
        | {"ece_before": part_of(before, own).ece()}
        for i in data.tests
        if (own := (pool.owners[images] == i) & ~is_known).any()
    }
