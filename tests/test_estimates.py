"""The statistics behind `auto` and `evaluate`, against simulations and other libraries."""

import numpy as np
import pytest
import torch
from hypothesis import given
from hypothesis import strategies as st
from scipy import special, stats

from domainbed_csvpt.automl.assessing import expected_range
from domainbed_csvpt.automl.calibration import temperature_for
from domainbed_csvpt.automl.folds import folds_of
from domainbed_csvpt.errors import InputError
from domainbed_csvpt.runs.scores import independent, wilson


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
    assert temperature_for(logits * temperature, labels) == pytest.approx(temperature, rel=0.06)


def test_a_flawless_few_give_no_certainty():
    logits = 30 * torch.eye(2).repeat(4, 1)
    probabilities = (logits / temperature_for(logits, logits.argmax(1))).softmax(1)
    assert float(probabilities.max()) == pytest.approx(9 / 10, abs=1e-3)  # Laplace's rule


@given(st.lists(st.tuples(st.integers(0, 3), st.integers(0, 8), st.integers(0, 40)), min_size=1))
def test_no_fold_trains_on_a_domain_or_a_cluster_that_it_scores(images):
    labels, owners, clusters = np.array(images).T
    try:
        folds = folds_of(labels, owners, clusters, 0)
    except InputError:
        assert len({*clusters}) < 2 or len({*zip(owners, clusters, strict=True)}) > len({*clusters})
        return
    scored = np.concatenate([fold.scored for fold in folds])
    assert len(folds) <= 5 and len({*scored}) == len(scored)
    for trained, scored in folds:
        assert {*clusters[trained]}.isdisjoint(clusters[scored])
        assert len({*owners}) == 1 or {*owners[trained]}.isdisjoint(owners[scored])


def test_every_fold_gets_its_share_of_a_rare_class():
    labels = np.repeat([0, 1, 2], [450, 40, 10])
    folds = folds_of(labels, np.zeros(500, int), np.arange(500), 0)
    assert [np.bincount(labels[fold.scored]).tolist() for fold in folds] == [[90, 8, 2]] * 5
