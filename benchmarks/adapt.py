"""What `adapt`, `check` and the unfamiliar score achieve at each hidden domain of some datasets.

    python benchmarks/adapt.py OUT DATA/PACS DATA/Blood ...

In place of a folder, a dataset may be a .npz file of its saved features: x, y, domain and classes.
The model is the head that `auto` fits to the frozen features of the other domains. It writes
records.json, tables.md and adapt.png into OUT. Give at least two datasets, since each is the
others' unfamiliar images.
"""

import json
import sys
import time
from collections import defaultdict
from dataclasses import replace
from pathlib import Path

import numpy as np
import torch
from tabulate import tabulate
from torch import Tensor

from domainbed_csvpt.automl.heads import (
    AVERAGE,
    LOGISTIC,
    Scored,
    clear_gain,
    fit_heads,
    folds_of,
    joined,
)
from domainbed_csvpt.backbones import Backbone, load_backbone
from domainbed_csvpt.data.reading import list_data
from domainbed_csvpt.features.adapting import UNLABELLED, adapt
from domainbed_csvpt.features.checking import check
from domainbed_csvpt.features.embedding import blank_features, embed
from domainbed_csvpt.features.familiar import Familiar
from domainbed_csvpt.features.heads import DEFAULT_STRENGTH, fit_text, top1_temperature
from domainbed_csvpt.features.sampling import occurrences
from domainbed_csvpt.features.sets import FeatureSet
from domainbed_csvpt.features.statistics import SAMPLE_SIZE, Sources, tally
from domainbed_csvpt.model.class_text import TextSettings, text_head
from domainbed_csvpt.model.classifier import Classifier
from domainbed_csvpt.model.heads import Head
from domainbed_csvpt.plots import new_figure, render
from domainbed_csvpt.runs.sites import embed_images

BACKBONE, LABELS = "clip-b32", 5
DRAWS, LABELLED_DRAWS, CHECKS = 3, 2, 10
SETTINGS = TextSettings(backbone=BACKBONE)
GAINS = ("no labels", "two classes", "one class at 80%", "one class", "5 labels")


def read(place: Path, backbone: Backbone) -> tuple[FeatureSet, Head]:
    """Return a dataset's features and its zero-shot head."""
    if place.suffix == ".npz":
        saved = np.load(place)
        y, domains = (saved[key].astype(np.int64) for key in ("y", "domain"))
        features, classes = FeatureSet(torch.tensor(saved["x"]), y, domains), list(saved["classes"])
    else:
        domains, classes = list_data(place)
        features = embed(backbone, domains, settings=SETTINGS)
    numbers = np.arange(len(features))
    features = replace(features, groups=numbers, paths=list(map(str, numbers)))
    return features, fit_text(*text_head(backbone, classes, SETTINGS))


def heads_of(features: FeatureSet, names: Head) -> dict[str, Head]:
    return fit_heads(features, names.out_features, names, DEFAULT_STRENGTH, True)


def auto_head(sources: FeatureSet, names: Head) -> Head:
    """Choose and calibrate a head as `auto` does."""
    heads = heads_of(sources, names)
    folds = [(fold.scored, heads_of(sources[fold.trained], names)) for fold in folds_of(sources, 0)]
    scores = {name: [Scored(i, own[name](sources.x[i])) for i, own in folds] for name in heads}
    best = max(heads, key=lambda name: clear_gain(sources, scores[name], scores[AVERAGE], 2))
    images, logits = joined(scores[best])
    factor = top1_temperature(logits, sources.y[images])
    return heads[best].with_temperature(factor * float(heads[best].temperature))


def hits(head: Head, features: FeatureSet) -> np.ndarray:
    return 100 * (head(features.x).argmax(1) == features.y).numpy()


def balanced(head: Head, features: FeatureSet) -> float:
    right = hits(head, features)
    return float(np.mean([right[features.labels == k].mean() for k in set(features.y.tolist())]))


def hidden(features: FeatureSet) -> FeatureSet:
    return replace(features, labels=np.full(len(features), UNLABELLED))


def flagged(familiar: Familiar, x: Tensor) -> float:
    return 100 * float((familiar(x) > 1).float().mean())


def measure(
    sources: FeatureSet,
    site: FeatureSet,
    names: Head,
    strangers: Tensor,
    frames: Tensor,
    blanks: Tensor,
    seed: int,
) -> dict:
    """Return each figure at one hidden domain, as the mean over the draws."""
    random, found, n_classes = np.random.default_rng(seed), defaultdict(list), names.out_features
    head = auto_head(sources, names)
    statistics = Sources.of(sources, n_classes)
    familiar = Familiar.of(statistics.sample, blanks)

    def record(name: str, given: FeatureSet, scored: FeatureSet) -> None:
        began = time.process_time()
        result = adapt(head, statistics, given, familiar.compare(given.x)[1])
        found["CPU seconds of adapt"].append(time.process_time() - began)
        new = result.head or head
        found[name].append(balanced(new, scored) - balanced(head, scored))
        found[f"{name}, plain accuracy"].append((hits(new, scored) - hits(head, scored)).mean())
        found[f"{name}, % declined"].append(100 * (result.head is None))
        found[f"{name}, worst"] = [min(found[name])]

    found["balanced accuracy before"].append(balanced(head, site))
    record("no labels", hidden(site), site)
    for number in range(DRAWS):
        shuffled = site[random.permutation(len(site))]
        y, (first, second, *_) = shuffled.y.numpy(), random.permutation(n_classes)
        two = shuffled[np.isin(y, [first, second])]
        record("two classes", hidden(two), two)
        most = shuffled[(y == first) | (np.cumsum(y != first) <= (y == first).sum() // 4)]
        record("one class at 80%", hidden(most), most)
        record("one class", hidden(shuffled[y == first]), shuffled[y == first])
        if number >= LABELLED_DRAWS:
            continue
        is_given = occurrences(y) < np.minimum(LABELS, np.bincount(y)[y] - 1)
        few, rest = shuffled[is_given], shuffled[~is_given]
        record("5 labels", few, rest)
        record("5 labels and the rest", few + hidden(rest), rest)
        for name, features in (("pooled with the sources", sources + few), ("alone", few)):
            heads = heads_of(features, names)
            for kind, own in (("auto's default", heads[AVERAGE]), ("logistic", heads[LOGISTIC])):
                found[f"5 labels {name}, {kind}"].append(balanced(own, rest) - balanced(head, rest))

    # A fifth of the sources gives the held-out accuracy, and another is a site like them.
    fifth = random.integers(5, size=len(sources))
    trained, held, home = sources[fifth > 1], sources[fifth == 0], sources[fifth == 1]
    own, partial = heads_of(trained, names)[AVERAGE], Sources.of(trained, n_classes).sample
    scores = tally(held.y.numpy(), held.domains, hits(own, held) > 0)
    known = Familiar.of(partial, blanks)
    for name, images, size in (
        *(("the site", site, size) for size in (len(site), 30, 10)),
        *(("source images", home, size) for size in (len(home), 30)),
    ):
        name += "" if size == len(images) else f", {size} of them"
        for _ in range(CHECKS):
            part = images[random.permutation(len(images))[:size]]
            findings, truth = check(known, scores, part, own(part.x)), hits(own, part).mean()
            low, high = findings["expected_range"] or (0, 1)
            found[f"check, {name}: % with a figure"].append(100 * findings["trusted"])
            found[f"check, {name}: % with a range that is too high"].append(
                100 * (truth < 100 * low)
            )
            found[f"check, {name}: % with a range that is too low"].append(
                100 * (truth > 100 * high)
            )
    is_seen = random.random(len(site)) < 0.7
    adapted = familiar.with_site(site[is_seen][:SAMPLE_SIZE])
    figures = found | {
        "accuracy": hits(head, site).mean(),
        "% flagged: other datasets": flagged(familiar, strangers),
        "% flagged: black and white frames": flagged(familiar, frames[:2]),
        "% flagged: noisy dark and bright frames": flagged(familiar, frames[2:]),
        "% flagged: held-out source images": flagged(known, home.x),
        "% flagged: the site": flagged(familiar, site.x),
        "% flagged: the site's other images, after adapt": flagged(adapted, site[~is_seen].x),
    }
    return {name: round(float(np.mean(values)), 2) for name, values in figures.items()}


def draw(records: dict[str, list[dict]]) -> bytes:
    with new_figure(7, 3.4) as figure:
        axes = figure.subplots()
        for number, (dataset, rows) in enumerate(records.items()):
            places = np.arange(len(GAINS)) + 0.8 * ((number + 0.5) / len(records) - 0.5)
            gains = [np.mean([row[key] for row in rows]) for key in GAINS]
            axes.bar(places, gains, 0.8 / len(records), label=dataset)
        axes.set_xticks(range(len(GAINS)), GAINS)
        axes.set(title="What adapt gains", ylabel="points of balanced accuracy")
        axes.axhline(0, color="black", linewidth=0.8)
        axes.legend()
        return render(figure, "png")


@torch.no_grad()
def main(out: Path, *places: Path) -> None:
    backbone = load_backbone(BACKBONE)
    datasets = {place.stem.removeprefix(f"{BACKBONE}-"): read(place, backbone) for place in places}
    frozen = Classifier(backbone, ["any"], SETTINGS, Head(backbone.n_features, 1)).eval()
    random = np.random.default_rng(0)
    # As a camera gives them: with a little noise, and not quite black or white.
    noisy = [random.normal(level, 2, (224, 224, 3)).clip(0, 255) for level in (6, 249)]
    pixels = [np.full((224, 224, 3), 0), np.full((224, 224, 3), 255), *noisy]
    frames = embed_images(frozen, [frame.astype(np.uint8) for frame in pixels])[0].x
    blanks = blank_features(frozen)
    records = {}
    for name, (features, names) in datasets.items():
        strangers = torch.cat([other.x for key, (other, _) in datasets.items() if key != name])
        sites = [features.domains == domain for domain in np.unique(features.domains)]
        records[name] = [
            measure(features[~site], features[site], names, strangers, frames, blanks, seed)
            for seed, site in enumerate(sites)
        ]
        write(records, out)


def write(records: dict[str, list[dict]], out: Path) -> None:
    table = [
        [key, *means, summary(means)]
        for key in next(iter(records.values()))[0]
        for summary in [np.min if key.endswith("worst") else np.mean]
        for means in [[summary([row[key] for row in rows]) for rows in records.values()]]
    ]
    out.mkdir(parents=True, exist_ok=True)
    (out / "records.json").write_text(json.dumps(records, indent=1) + "\n")
    (out / "tables.md").write_text(tabulate(table, ["", *records, "all"], "pipe", ".1f") + "\n")
    (out / "adapt.png").write_bytes(draw(records))


if __name__ == "__main__":
    main(*map(Path, sys.argv[1:]))
