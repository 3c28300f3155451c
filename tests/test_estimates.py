"""The statistics behind `auto` and `evaluate`, against simulations and other libraries."""

import numpy as np
import pytest
import torch
from hypothesis import given
from hypothesis import strategies as st
from PIL import Image, ImageOps
from scipy import special, stats

from domainbed_csvpt.automl.estimate import estimate, expected_range
from domainbed_csvpt.automl.heads import Scored, clear_gain, folds_of
from domainbed_csvpt.data.copies import clusters_in
from domainbed_csvpt.data.domains import Domain
from domainbed_csvpt.data.pixels import thumbnails_of
from domainbed_csvpt.features.heads import top1_temperature
from domainbed_csvpt.features.sets import FeatureSet
from domainbed_csvpt.runs.scores import from_logits, independent, wilson
from domainbed_csvpt.training.prepare import RunData


@pytest.mark.parametrize(("hits", "count"), [(0, 5), (3, 7), (190, 200), (40, 40)])
def test_the_interval_is_wilsons(hits, count):
    expected = stats.binomtest(hits, count).proportion_ci(method="wilson")
    assert wilson(hits / count, count) == pytest.approx([*expected], abs=1e-6)


def test_a_burst_counts_as_one_image():
    assert independent(np.repeat(range(8), 5)) == 8 and independent(np.arange(40)) == 40


@pytest.mark.parametrize("domains", [2, 3, 12])
def test_the_range_holds_four_new_domains_in_five(domains):
    random = np.random.default_rng(0)
    scores = random.binomial(500, special.expit(random.normal(1, 0.7, (1500, domains + 1)))) / 500
    ranges = np.array([expected_range(row[1:], [500] * domains) for row in scores])
    assert 0.76 < np.mean((ranges[:, 0] <= scores[:, 0]) & (scores[:, 0] <= ranges[:, 1])) < 0.86


@pytest.mark.parametrize("temperature", [0.05, 1, 6])
def test_calibration_finds_the_temperature_that_drew_the_labels(temperature):
    generator = torch.Generator().manual_seed(0)
    logits = 2 * torch.randn(8000, 5, generator=generator)
    labels = torch.multinomial(logits.softmax(1), 1, generator=generator)[:, 0]
    assert top1_temperature(logits * temperature, labels) == pytest.approx(temperature, rel=0.06)


def test_a_flawless_few_give_no_certainty():
    logits = 30 * torch.eye(2).repeat(4, 1)
    probabilities = (logits / top1_temperature(logits, logits.argmax(1))).softmax(1)
    assert float(probabilities.max()) == pytest.approx(9 / 10, abs=1e-3)  # Laplace's rule


def images_of(labels, domains, groups):
    return FeatureSet(torch.zeros(len(labels), 1), *map(np.array, (labels, domains, groups)))


@given(st.lists(st.tuples(st.integers(0, 3), st.integers(0, 8), st.integers(0, 40)), min_size=1))
def test_no_fold_trains_on_a_domain_or_a_group_that_it_scores(images):
    labels, domains, groups = np.array(images).T
    folds = folds_of(images_of(labels, domains, groups), 0)
    scored = [image for fold in folds for image in fold.scored]
    assert len(folds) <= 5 and len({*scored}) == len(scored)
    for trained, scored in folds:
        assert {*groups[trained]}.isdisjoint(groups[scored])
        assert {*labels[scored]} <= {*labels[trained]}
        assert len({*domains}) == 1 or {*domains[trained]}.isdisjoint(domains[scored])


def test_every_fold_gets_its_share_of_a_rare_class():
    labels = np.repeat([0, 1, 2], [450, 40, 10])
    folds = folds_of(images_of(labels, [0] * 500, range(500)), 0)
    assert [np.bincount(labels[fold.scored]).tolist() for fold in folds] == [[90, 8, 2]] * 5


@pytest.mark.parametrize(
    ("new", "old", "gain"),
    [((90, 90), (80, 80), 0.1), ((81, 82), (80, 80), 0), ((100, 78), (60, 80), 0)],
)
def test_a_gain_counts_only_if_it_is_large_and_in_every_fold(new, old, gain):
    def folds(hits):
        logits = [torch.eye(2)[(torch.arange(100) >= count).long()] for count in hits]
        return [Scored(np.arange(100) + 100 * i, own) for i, own in enumerate(logits)]

    images = images_of([0] * 200, [0] * 200, range(200))
    assert clear_gain(images, folds(new), folds(old), 2) == pytest.approx(gain)


def test_an_even_sample_is_weighted_back_to_the_listed_shares():
    domains = [Domain(name, "", [""] * 100, np.repeat([0, 1], [90, 10])) for name in "ab"]
    images = images_of([0, 1] * 10, [0] * 10 + [1] * 10, range(20))
    always_first = from_logits(torch.eye(2)[[0] * 20], images.labels)
    found = estimate(always_first, images, RunData(None, domains, ["common", "rare"], []))
    assert found["expected_accuracy"] == pytest.approx(0.9)
    assert found["expected_balanced_accuracy"] == 0.5 and "common" in found["warnings"][0]


@pytest.mark.parametrize(
    "change",
    [
        ImageOps.mirror,
        lambda image: image.rotate(90),
        lambda image: image.rotate(11, Image.Resampling.BILINEAR),
        lambda image: ImageOps.flip(image).crop((9, 3, 93, 90)),
    ],
)
def test_a_changed_copy_is_tied_to_its_original_alone(change, tmp_path):
    random = np.random.default_rng(0)
    scenes = [Image.fromarray(random.integers(0, 256, (9, 9, 3), np.uint8)) for _ in range(16)]
    scenes = [scene.resize((96, 96)) for scene in scenes]
    paths = [str(tmp_path / f"{number}.png") for number in range(32)]
    for path, scene in zip(paths, [*scenes, *map(change, scenes)], strict=True):
        scene.save(path)
    assert (
        clusters_in(thumbnails_of([Domain("", "", paths, np.zeros(32))])).tolist()
        == [*range(16)] * 2
    )
