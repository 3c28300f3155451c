"""The heads of the feature layer, `check`, `adapt` and unfamiliar images."""

import json
import shutil
from dataclasses import replace

import numpy as np
import pytest
import torch
from PIL import Image
from support import fit_any, make_job, needs_domainbed, read_records, stock_train
from torch.nn import functional as F

from domainbed_csvpt import fit, load
from domainbed_csvpt.errors import InputError
from domainbed_csvpt.features.adapting import UNLABELLED, adapt, with_classes
from domainbed_csvpt.features.checking import check
from domainbed_csvpt.features.familiar import Familiar
from domainbed_csvpt.features.heads import fit_logistic, fit_text_lda
from domainbed_csvpt.features.sampling import even_order
from domainbed_csvpt.features.sets import FeatureSet
from domainbed_csvpt.features.statistics import Sources, tally
from domainbed_csvpt.runs import sites

WIDTH, CLASSES = 32, 4
MEANS = np.random.default_rng(0).normal(size=(CLASSES + 1, WIDTH))


def draw(domain, counts=(60,) * CLASSES, seed=0, shift=1.0):
    """Gaussian classes. Each domain moves them all, partly towards one class."""
    y = np.repeat(range(len(counts)), counts)
    own = np.random.default_rng((1, domain)).normal(size=WIDTH) * 0.5
    own += 0.4 * (MEANS[domain % CLASSES] - MEANS[(domain + 1) % CLASSES])
    noise = np.random.default_rng((2, domain, seed)).normal(size=(len(y), WIDTH))
    x = torch.tensor(4 + MEANS[y] + shift * own + 1.3 * noise).float()
    return FeatureSet(x, y, np.full(len(y), domain), None, [str(i) for i in range(len(y))])


def unlabelled(features):
    return replace(features, labels=np.full(len(features), UNLABELLED))


def accuracy(head, features):
    return float((head(features.x).argmax(1) == features.y).float().mean())


@pytest.fixture(scope="module")
def trained():
    sources = draw(0) + draw(1) + draw(2)
    return fit_text_lda(sources, CLASSES), Sources.of(sources, CLASSES)


@pytest.fixture(scope="module")
def familiar(trained):
    return Familiar.of(trained[1].sample, torch.zeros(0, WIDTH))


def test_text_lda_is_the_formula():
    features, text = draw(0, (5,) * CLASSES), F.normalize(torch.tensor(MEANS[:CLASSES]).float())
    x, y = features.unit.double().numpy(), features.labels
    means = np.stack([x[y == k].mean(0) for k in range(CLASSES)])
    pooled, a = np.cov((x - means[y]).T, ddof=CLASSES), WIDTH / (WIDTH + 20 - CLASSES)
    inverse = np.linalg.inv((1 - a) * pooled + a * np.trace(pooled) / WIDTH * np.eye(WIDTH))
    parts = x @ inverse @ means.T - np.diag(means @ inverse @ means.T) / 2, x @ text.numpy().T
    image, names = (p / (p - p.mean(0) - p.mean(1)[:, None] + p.mean()).std() for p in parts)
    head = fit_text_lda(features, CLASSES, text, 0.35)
    expected = torch.tensor(0.65 * image + 0.35 * names).float().softmax(1)
    found = (head(features.x) * head.temperature).softmax(1)
    torch.testing.assert_close(found, expected, atol=1e-4, rtol=0)


def test_misleading_names_get_no_weight_and_too_few_images_get_the_default():
    text = F.normalize(torch.tensor(MEANS[:CLASSES]).float()).roll(1, 0)
    for features, weight in (draw(0, shift=0) + draw(1, shift=0), 0), (draw(0, (1,) * 4), 0.2):
        chosen, given = (fit_text_lda(features, CLASSES, text, w) for w in (None, weight))
        torch.testing.assert_close(chosen.weight, given.weight)


@pytest.mark.parametrize("fit_head", [fit_text_lda, fit_logistic])
def test_one_image_a_class_works_and_a_class_with_none_is_not_predicted(fit_head):
    head = fit_head(draw(0, (1,) * CLASSES), CLASSES + 1)
    assert accuracy(head, test := draw(0, seed=1)) > 0.6 and head(test.x).argmax(1).max() < CLASSES


def test_every_prefix_of_the_order_is_even_over_classes_and_domains():
    labels, domains = (
        np.repeat([0, 0, 1, 1], [90, 4, 30, 30]),
        np.repeat([0, 1, 0, 1], [90, 4, 30, 30]),
    )
    order = even_order(labels, domains)
    assert sorted(order) == list(range(154))
    assert np.bincount((2 * labels + domains)[order[:16]]).tolist() == [4] * 4
    assert np.bincount(labels[order[:100]]).tolist() == [50, 50]


def test_adapting_without_labels_undoes_a_shift(trained):
    site = draw(3, shift=2)
    found = adapt(*trained, unlabelled(site), True)
    assert accuracy(found.head, site) > accuracy(trained[0], site) + 0.1


@pytest.mark.parametrize(
    "counts", [(100, 100, 0, 0), (10, 10, 160, 20), *np.eye(4, dtype=int) * 200]
)
def test_adapting_does_no_harm_at_a_lopsided_site(counts, trained):
    site = draw(3, counts, shift=0.6)
    head = adapt(*trained, unlabelled(site), True).head or trained[0]
    assert accuracy(head, site) >= accuracy(trained[0], site) - 0.01


def test_it_declines_at_a_site_that_it_was_trained_on(trained, familiar):
    site = unlabelled(draw(1, (90, 20, 0, 5), seed=1))
    assert adapt(*trained, site, familiar.compare(site.x)[1]).head is None


def test_a_few_labels_of_one_class_change_no_head(trained):
    assert adapt(*trained, draw(3, (0, 5), shift=2), True).head is None


def test_a_few_labels_adapt_and_add_a_class(trained):
    head, statistics = trained
    new = adapt(head, with_classes(statistics, 5), draw(3, (5,) * 5, seed=1, shift=2), True).head
    assert accuracy(new, draw(3, (0, 0, 0, 0, 99), shift=2)) > 0.7
    assert accuracy(new, site := draw(3, shift=2)) > accuracy(head, site) + 0.1


def test_only_a_site_like_the_training_domains_gets_the_held_out_accuracy(trained, familiar):
    head, held = trained[0], draw(0, seed=2) + draw(1, seed=2) + draw(2, seed=2)
    scores = tally(held.labels, held.domains, (head(held.x).argmax(1) == held.y).numpy())
    home, far = draw(1, (90, 90, 0, 0), seed=1), draw(3, shift=2)
    at_home = check(familiar, scores, home, head(home.x))
    assert at_home["trusted"] and not at_home["drifted"] and len({*at_home["to_label"]}) == 10
    assert at_home["expected_accuracy"] == pytest.approx(accuracy(head, held))
    assert at_home["expected_range"][0] < accuracy(head, home) <= at_home["expected_range"][1]
    for known in (familiar, familiar.with_site(far)):
        found = check(known, scores, far, head(far.x))
        assert found["drifted"] and not found["trusted"]
        assert found["expected_accuracy"] is found["expected_range"] is None
    assert not check(familiar, None, home, head(home.x))["trusted"]


def test_the_range_holds_a_site_that_has_only_the_hard_class(trained, familiar):
    held, site = draw(0, seed=2) + draw(1, seed=2) + draw(2, seed=2), draw(1, (99,), seed=1)
    scores = tally(held.labels, held.domains, (held.labels > 0) | (np.arange(len(held)) % 2 == 0))
    found = check(familiar, scores, site, trained[0](site.x))
    assert found["expected_accuracy"] == 0.875 and found["expected_range"][0] < 0.55


def test_adapting_makes_a_site_familiar_and_nothing_unfamiliar(familiar):
    home = draw(0, seed=1) + draw(1, seed=1) + draw(2, seed=1)
    fresh, tight = draw(3, seed=1, shift=5), draw(4, shift=5)
    once = familiar.with_site(draw(3, shift=5))
    twice = once.with_site(replace(tight, x=tight.x.mean(0) + tight.x / 100))
    assert 0.01 < (familiar(home.x) > 1).float().mean() < 0.1
    assert (
        0.01
        < (once(fresh.x) > 1).float().mean()
        < 0.1
        < 0.9
        < (familiar(fresh.x) > 1).float().mean()
    )
    assert (twice(home.x) <= familiar(home.x)).all() and (twice(fresh.x) <= once(fresh.x)).all()


def test_a_blank_frame_among_real_features_is_unfamiliar_unless_training_has_many(
    trained, familiar
):
    blank = F.normalize(draw(0, seed=1).unit[:8].mean(0, keepdim=True))
    assert familiar(blank) < 1 < Familiar.of(trained[1].sample, blank)(blank)
    many = replace(draw(5, (20,)), x=blank.expand(20, -1)) + draw(0)
    assert Familiar.of(many, blank)(blank) < 1


@pytest.mark.parametrize("counts", [(60, 60, 60, 60), (1, 1, 2, 1), (40, 1, 0, 0), (3, 9, 3, 0)])
def test_every_centre_is_the_mean_of_five_images_or_more(counts):
    features = draw(0, counts) + draw(1, counts[:1])
    found = Familiar.of(features, torch.zeros(0, WIDTH))
    assert found.sizes.min() >= 5 and found.sizes.sum() == len(features)
    torch.testing.assert_close(
        found.sizes.float() @ found.centres, features.unit.sum(0), atol=1e-4, rtol=0
    )


@pytest.fixture(scope="module")
def run(data, clip, tmp_path_factory):
    given = {"backbone": clip, "batch_size": 4, "n_prompts": 2, "test_domain": "sketch"}
    fit(data, folder := tmp_path_factory.mktemp("run"), steps=20, lr=0.02, **given)
    return folder


def test_a_prompted_run_is_checked_adapted_and_left_as_it_was(csvpt, run, data, tmp_path):
    before = {path: path.read_bytes() for path in run.iterdir()}
    found = json.loads(csvpt("check", run, data / "sketch", "--json").out)
    assert found == load(run).check(data / "sketch") and found["images"] == 30
    labelled = shutil.copytree(data / "sketch", tmp_path / "labelled")
    for number in range(4):
        (labelled / "blank").mkdir(exist_ok=True)
        Image.new("RGB", (9, 9), (number,) * 3).save(labelled / f"blank/{number}.png")
    words = "adapt", run, "--out", tmp_path / "new", "--labelled", labelled
    assert "--add-classes" in csvpt(*words, status=2).err and not (tmp_path / "new").exists()
    csvpt(*words, "--add-classes", "--unlabelled", data / "sketch")
    new, old = load(tmp_path / "new"), load(run)
    assert new.classes == [*old.classes, "blank"] and "exists" in csvpt(*words, status=2).err
    assert new.classify(Image.new("RGB", (9, 9), (5, 5, 5)))[0]["label"] == "blank"
    torch.testing.assert_close(new.embed(data / "art"), old.embed(data / "art"))
    assert before == {path: path.read_bytes() for path in run.iterdir()}
    assert "accuracy is unknown" in csvpt("check", tmp_path / "new", labelled).out


def test_a_model_adapted_in_python_is_saved_as_it_is(run, data, tmp_path, monkeypatch):
    monkeypatch.setattr(sites, "_MOST_IMAGES", 25)
    files = sorted((data / "sketch").rglob("*.png"))
    model = load(run).adapt(unlabelled=(images := [Image.open(path) for path in files]))
    model.save(tmp_path / "new")
    assert load(tmp_path / "new").classify(files) == model.classify(files)
    torch.testing.assert_close(model.embed(images), model.embed(files), atol=1e-4, rtol=0)
    assert [model.check(files)[key] for key in ("images", "images_used")] == [30, 25]


def test_bad_input_gets_its_cause(run, data, tmp_path):
    (site := tmp_path / "site").mkdir()
    model, copy = load(run), shutil.copytree(run, tmp_path / "copy")
    with pytest.raises(InputError, match="holds no images"):
        model.check(site)
    with pytest.raises(InputError, match="too few"):
        model.adapt(data / "art/red/0.png")
    (site / "cut.png").write_bytes((data / "art/red/0.png").read_bytes()[:80])
    with pytest.raises(InputError, match=r"cut\.png"):
        model.check([site, data / "art"])
    content = (file := copy / "statistics.safetensors").read_bytes()
    file.write_bytes(content[:-1] + bytes([content[-1] ^ 1]))
    with pytest.raises(InputError, match="is damaged"):
        load(copy).check(data / "art")
    file.unlink()
    with pytest.raises(InputError, match=r"has no statistics\.safetensors"):
        load(copy).adapt(data / "art")


@needs_domainbed
def test_text_lda_runs_under_fit_and_stock_train(data, small, tmp_path):
    model = fit_any(
        data, tmp_path / "fit", algorithm="TextLDA", steps=1, test_domain="art", **small
    )
    assert read_records(tmp_path / "fit")[0]["env1_in_acc"] > 0.8 and model.head.weight.any()
    words = make_job(tmp_path / "job", data, "TextLDA", small, steps=30)[1]
    stock_train(*words, "--output_dir", tmp_path / "stock")
    assert read_records(tmp_path / "stock")[-1]["env1_in_acc"] > 0.8
    assert load(tmp_path / "stock").head.weight.any()


def test_a_model_on_the_class_token_is_saved_and_loaded(data, small, tmp_path):
    model = fit(data, tmp_path / "run", steps=2, head_input="class_token", **small)
    model.save(tmp_path / "copy")
    assert load(tmp_path / "copy").check(data / "art") == model.check(data / "art")
