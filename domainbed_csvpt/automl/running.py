"""Runs `auto` from start to end, and writes its run folder."""

import hashlib
import json
import os
import shutil
import time
from collections import Counter
from collections.abc import Mapping, Sequence
from concurrent.futures import ThreadPoolExecutor
from dataclasses import replace
from pathlib import Path
from typing import Any

import numpy as np

from .. import __version__
from ..config import CLASSES_KEY, DOMAINS_KEY, MINUTES
from ..data.copies import groups_of, members_of, with_first_equal
from ..data.domains import digest, sizes_of
from ..data.reading import readable
from ..display import notify
from ..errors import InputError, naming_memory
from ..features.embedding import Embedder, logits_of
from ..files import write_json, write_whole
from ..hardware import default_device, seeded
from ..methods.base import Method
from ..model.classifier import Classifier
from ..runs.folder import AUTO, CARD, FORMAT, RunFolder, check_format
from ..runs.identity import (
    FILES_KEY,
    IMAGES_KEY,
    check_identity,
    check_same,
    images_digest,
    listing_digest,
)
from ..runs.integrity import finished_records
from ..runs.loading import load
from ..runs.saving import write_model
from ..runs.scores import from_logits, part_of, scores_of
from ..training.prepare import RunData, header_of
from .backbone_choice import choose_backbone
from .card import card_of, surest_mistakes
from .estimate import NO_ESTIMATES, below_estimate, estimate
from .heads import joined
from .options import AutoOptions
from .sample import Sample, class_counts, clusters_of, draw, list_images
from .search import WORK, Search

_MOST_IMAGES = 50_000  # their features and thumbnails are held in memory
_CHECKING_SHARE, _FEWEST_CHECKED = 0.1, 16  # of the minutes, for the check before any training
_FAILED = "failed"  # in WORK: the run ended in an error, so other arguments may take the folder


def auto(
    data: str | os.PathLike[str] | None = None,
    out: str | os.PathLike[str] | None = None,
    *,
    minutes: float = MINUTES,
    test_domain: str | Sequence[str] | None = None,
    seed: int = 0,
    columns: Mapping[str, str] | None = None,
    classes: Sequence[str] = (),
    images: str | os.PathLike[str] | None = None,
    **settings: Any,
) -> Classifier:
    """Return the best model that `minutes` allow, and write it to the run folder `out`.

    The model is on the device that trained it. `data` is a folder or a CSV file. `columns` are a
    CSV file's own names, such as {"label": "species"}, and `images` is the folder of its images.
    `classes` are names that need no images. Called again with the same arguments, it resumes.
    """
    if out is None or isinstance(classes, str):
        raise InputError('give a run folder, and classes as a list: out="run", classes=["a", "b"]')
    tests = [test_domain] if isinstance(test_domain, str) else test_domain or []
    source, folder = (None if path is None else Path(path) for path in (data, images))
    run_auto(
        AutoOptions(
            source, Path(out), minutes, tests, seed, columns or {}, settings, classes, folder
        )
    )
    return load(out).to(default_device())


@naming_memory()
def run_auto(options: AutoOptions) -> dict[str, Any]:
    """Return the content of `auto.json`."""
    device, data, settings = default_device(), list_images(options), options.settings(Method)
    asked = {"minutes": options.minutes, "seed": options.seed, "test_envs": data.tests}
    mates = with_first_equal(groups_of(data.domains))
    asked |= {"groups": hashlib.sha256(mates.tobytes()).hexdigest()[:16]}
    asked |= {FILES_KEY: listing_digest(data.domains), **options.given}
    asked |= {CLASSES_KEY: data.classes, DOMAINS_KEY: data.names}
    with (run := RunFolder(options.out)).claimed(), seeded(options.seed, device):
        earlier = _earlier_attempt(run, json.loads(json.dumps(asked)), data, options)
        if run.is_done and "sample" not in earlier:
            return earlier
        choice = None if run.is_done else choose_backbone(options, data, earlier)
        reach = max(int(2 * 60 * options.minutes / choice.seconds), 64) if choice else 0
        stored, side = earlier.get("sample", {}), choice and choice.backbone.image_size
        size = stored.get("size") or min(reach, _MOST_IMAGES)
        sample, tests = (draw(data, is_test, size, options.seed) for is_test in (False, True))
        counts = stored.get("reached", [size] * 2)
        if choice and not stored:  # the other images are checked when their turn comes
            count = int(_CHECKING_SHARE * 60 * options.minutes / choice.reading)
            count = max(count, _FEWEST_CHECKED)
            counts = [count, count // 4]
        sample.finds_range = "value_range" not in stored
        sample.files = replace(sample.files, value_range=stored.get("value_range"))
        sample.check(counts[0], settings, side)
        if (ends := sample.files.value_range) and not settings.black_to_white:
            options = replace(options, given={**options.given, "value_range": ends})
        tests.check(counts[1], options.settings(Method), side)
        backbone = choice.backbone.identity if choice else {}
        check_identity(stored, _identity(sample, tests) | backbone, run.path)
        if choice is None:
            return earlier
        for note in [*data.notes, f"using {choice.why}"]:
            notify(note)
        search = Search(options, choice, list(data.classes), sample, tests)
        if not earlier:
            shutil.rmtree(run.path / WORK, ignore_errors=True)
        start = {"format": FORMAT, "version": __version__, "request": asked}
        start["sample"] = {"size": size, "value_range": ends, **backbone}
        try:
            for _ in search.improvements():
                if len(search.features) >= earlier.get("images_used", 0):
                    _write(run, search, data, start)
            found = _write(run, search, data, start | _test(search, data))
        except (InputError, RuntimeError, MemoryError):
            (run.path / WORK).mkdir(exist_ok=True)
            (run.path / WORK / _FAILED).touch()
            raise
        _write_record(run, search, data)
        run.mark_done()
        shutil.rmtree(run.path / WORK, ignore_errors=True)
    for note in found["notes"][len(data.notes) :]:
        notify(note)
    return found


def _identity(*samples: Sample) -> dict[str, Any]:
    """Describe the images that were read."""
    found = images_digest([sample.first() for sample in samples])
    return {"reached": [sample.reached for sample in samples], IMAGES_KEY: found}


def _earlier_attempt(
    run: RunFolder, asked: dict[str, Any], data: RunData, options: AutoOptions
) -> dict[str, Any]:
    """Return the folder's `auto.json`, if it can be built on. Raise if it is another run's."""
    if not (path := run.path / AUTO).exists():
        run.refuse_foreign()
        if run.has_checkpoint or run.is_done:
            raise InputError(f"{run.path} holds another run's files: choose a new folder")
        return {}
    if (run.path / WORK / _FAILED).exists() and not run.is_done:
        return {}
    try:
        found = json.loads(path.read_bytes())
        version, stored = found["format"], dict(found["request"])
    except (ValueError, KeyError, TypeError) as error:
        raise InputError(f"{path} is damaged: start again in a new folder") from error
    check_format(version, path)
    if "sample" not in found:  # the first release read every image, and recorded their sizes
        asked[FILES_KEY] = digest(readable(data.domains, (), options.settings(Method))[0])
    check_same(stored, asked, run.path)
    if run.is_done:
        finished_records(run)
    return found if run.is_done or "sample" in found else {}


def _write(run: RunFolder, search: Search, data: RunData, start: dict[str, Any]) -> dict[str, Any]:
    """Write `auto.json`, the card and the best model so far, and return the first."""
    features, options, mistakes = search.features, search.options, []
    counts = np.delete(class_counts(data), data.tests, 0).sum(0).tolist()
    notes = [*data.notes, *search.sample.notes, *search.tests.notes, *search.notes]
    scored = Counter[str]()
    if features.groups is not None and (tied := sum(map(len, members_of(features.groups)))):
        notes.append(f"{tied:,} images have a copy or a group, and stay in one split with it")
    found = {"test": {}, **start, **NO_ESTIMATES}
    found["sample"] = start["sample"] | _identity(search.sample, search.tests)
    if search.left_out:
        images, logits = joined(search.left_out)
        own, labels = features[images], search.sample.files.labels[images]
        after = from_logits(logits / search.temperature, labels)
        found |= estimate(after, own, data) | {"ece_before": from_logits(logits, labels).ece()}
        mistakes = surest_mistakes(after, own, search.sample.files, data.classes)
        scored.update(data.names[d] for d in own.domains)
    found["warnings"] = [*below_estimate(found), *found["warnings"]]
    if any(counts) and (bare := [c for c, n in zip(data.classes, counts, strict=True) if not n]):
        found["warnings"].append(f"{', '.join(bare)}: known by name alone, and never scored.")
    found |= {
        "chosen": search.recipe.split()[0],
        "recipe": search.recipe,
        "backbone": search.backbone.name,
        "image_size": search.backbone.image_size,
        "why": search.choice.why,
        "temperature": search.temperature,
        "dataset": data.source.resolve().name,
        "images": sizes_of(data.domains),
        "images_used": len(features),
        "scored": dict(scored),
        "class_images": dict(zip(data.classes, counts, strict=True)),
        "notes": notes,
        "folds": len(search.folds),
        "tried": list(search.tried.values()),
        "seconds": time.monotonic() - options.began,
    }

    def write() -> None:
        write_json(run.path / AUTO, found)  # first, since it marks the other files as ours
        write_model(run, search.model, found["chosen"], search.statistics)
        write_whole(run.path / CARD, card_of(found, mistakes if search.left_out else None))

    with ThreadPoolExecutor(1) as pool:  # so that Ctrl-C waits until the files agree
        pool.submit(write).result()
    return found


def _test(search: Search, data: RunData) -> dict[str, Any]:
    """Score the test images that the time allows, except those with a copy in training."""
    if not len(tests := search.tests):
        return {}
    seconds = search.options.seconds_left - 2 * search.fitting_seconds - 1
    model, trained = search.model.to(default_device()), search.features
    own = search.read(tests, Embedder(model), 0, len(tests), max(seconds, 32 * search.seconds))
    logits, labels = logits_of(model, own), tests.files.labels[: len(own)]
    clusters = clusters_of((search.sample, len(trained)), (tests, len(own)))
    is_new = ~np.isin(groups := clusters[len(trained) :], clusters[: len(trained)])
    if known := int((~is_new).sum()):
        search.notes.append(f"{known:,} test images are not scored: a copy or group is in training")
    before, after = (from_logits(logits * t, labels) for t in (search.temperature, 1))
    scores = {
        data.names[i]: scores_of(part_of(after, part), groups[part], data.classes)
        | {"ece_before": part_of(before, part).ece()}
        for i in data.tests
        if (part := (tests.domain_ids[: len(own)] == i) & is_new).any()
    }
    return {"test": scores, "test_is_split": all(data.domains[i].split for i in data.tests)}


def _write_record(run: RunFolder, search: Search, data: RunData) -> None:
    """Write `results.jsonl`. Its digests are of the images that the model was trained on."""
    used = set(search.features.paths)
    domains = [domain.without(set(domain.paths) - used) for domain in data.domains]
    args = replace(data, domains=domains).args(run.path) | {"seed": search.options.seed}
    args |= {"algorithm": search.recipe.split()[0], "steps": 1, "holdout_fraction": 0}
    header = header_of(search.model._settings, search.backbone, data.classes, data.names, **args)
    run.write_records([{"step": 0, **header}])
