"""LogisticProbe, against scikit-learn."""

import json

import numpy as np
import pytest
import torch
from sklearn.linear_model import LogisticRegression
from sklearn.preprocessing import normalize
from support import (
    fit_any,
    make_job,
    needs_domainbed,
    new_method,
    read_records,
    splits_of,
    stock_train,
)
from test_features import features

from domainbed_csvpt import load
from domainbed_csvpt.features.logistic import solutions

STRENGTHS = [1e-2, 1e-3, 1e-4, 1e-5]


def scikit(x, y, strength, **options):
    solver = {"solver": "newton-cg", "tol": 1e-10, "max_iter": 1000}
    return LogisticRegression(C=1 / (strength * len(x)), **solver, **options).fit(x, y)


def blobs(n=200):
    """Far from the origin and along few axes, as pretrained features lie."""
    random = np.random.default_rng(0)
    y = random.choice(4, n, p=[0.55, 0.25, 0.15, 0.05])
    x = (random.normal(size=(4, 24))[y] + 2 * random.normal(size=(n, 24))) * np.logspace(0, -2, 24)
    return normalize(x + 1), y


def test_each_solution_is_scikit_learns():
    x, y = blobs()
    shares = torch.full([len(y)], 1 / len(y), dtype=torch.double)
    path = solutions(torch.tensor(x), torch.tensor(y), shares, 4, STRENGTHS)
    for strength, (weight, bias) in zip(STRENGTHS, path, strict=True):
        theirs = scikit(x, y, strength)
        np.testing.assert_allclose(weight, theirs.coef_, atol=1e-3 * np.abs(theirs.coef_).max())
        probabilities = (torch.tensor(x) @ weight.T + bias).softmax(1)
        np.testing.assert_allclose(probabilities, theirs.predict_proba(x), atol=2e-4)


def test_a_class_with_no_training_image_is_never_predicted():
    x, y = map(torch.tensor, blobs())
    *_, (weight, bias) = solutions(x, y, torch.full([len(y)], 1 / len(y)), 5, STRENGTHS)
    assert (x @ weight.T + bias).softmax(1)[:, 4].max() < 1e-2


@pytest.mark.parametrize("balanced", [False, True])
def test_fit_takes_the_strength_that_is_best_on_source_validation(balanced, data, small, tmp_path):
    given = small | {"class_balanced": balanced, "data_augmentation": True}
    model = fit_any(data, tmp_path, algorithm="LogisticProbe", test_domain="art", steps=2, **given)
    rows = features(data, small["backbone"]).reshape(4, 30, -1)
    x, y = normalize(rows.reshape(120, -1).astype(float)).reshape(4, 30, -1), np.arange(30) // 10
    splits = dict(enumerate(splits_of(data, "art")[1:], 1))
    train = [np.concatenate(part) for part in zip(
        *((x[i][s.inner], y[s.inner]) for i, s in splits.items()), strict=True
    )]  # fmt: skip
    fits = {s: scikit(*train, s, class_weight="balanced" if balanced else None) for s in STRENGTHS}
    best = max(
        fits, key=lambda k: sum(fits[k].score(x[i][s.outer], y[s.outer]) for i, s in splits.items())
    )
    assert [record["strength"] for record in read_records(tmp_path)] == [best, best]
    probabilities = model.head(torch.tensor(rows[0])).softmax(1).detach()
    np.testing.assert_allclose(probabilities, fits[best].predict_proba(x[0]), atol=1e-3)


def test_from_minibatches_each_image_counts_once_however_often_it_is_drawn(clip):
    x, y = (torch.tensor(part) for part in blobs(60))
    x, logits = x.float(), []
    for draws in (np.arange(60), np.r_[np.zeros(60, int), np.arange(60)[::-1], np.arange(30)]):
        probe = new_method("LogisticProbe", clip, "abcd")
        for part in np.split(draws.copy(), len(draws) // 30):
            probe.update([(x[part], y[part])])
        logits.append(probe.predict(x).detach())
    assert torch.equal(*logits)
    wanted = [scikit(x.double().numpy(), y, strength).predict_proba(x) for strength in STRENGTHS]
    assert (
        min(np.abs(logits[0].softmax(1).numpy() - probabilities).max() for probabilities in wanted)
        < 1e-3
    )


@needs_domainbed
def test_it_runs_under_stock_train_and_a_report_keeps_the_two_ways_apart(
    csvpt, data, small, tmp_path
):
    from domainbed_csvpt.sweep.execution import run_job

    job, words = make_job(tmp_path / "ours", data, "LogisticProbe", small, steps=30)
    run_job(str(job), False)
    stock_train(*words, "--output_dir", tmp_path / "stock")
    first, last = read_records(tmp_path / "stock")
    assert last["env1_in_acc"] > max(first["env1_in_acc"], 0.7)
    assert load(tmp_path / "stock").head.weight.any()
    lines = map(json.loads, csvpt("report", tmp_path, "--json").out.splitlines())
    assert {line["conditions"]["fitted_on"] for line in lines} == {"all images", "minibatches"}
