"""`evaluate`, and the ways to ship and use a stored model."""

import json
import shutil
from collections import Counter

import numpy as np
import pytest
import torch
from PIL import Image
from sklearn import metrics
from support import CLASSES, DOMAINS, ROOT, read_records, save_clip, save_timm

import domainbed_csvpt
from domainbed_csvpt.data import augment


@pytest.fixture(scope="module")
def run(data, clip, tmp_path_factory):
    out, length = tmp_path_factory.mktemp("run"), {"steps": 8, "batch_size": 4, "lr": 0.01}
    domainbed_csvpt.fit(data, out, test_domain="sketch", backbone=clip, precision="fp32", **length)
    return out


def lines_of(result):
    return [json.loads(line) for line in result.out.splitlines()]


def test_its_scores_are_scikit_learns_of_what_predict_says(csvpt, run, fresh):
    scores = lines_of(csvpt("evaluate", run, data := fresh, "--json"))
    assert [line["domain"] for line in scores] == [*DOMAINS, "all"]
    for line, folder in zip(scores, [*(data / name for name in DOMAINS), data], strict=True):
        answers = lines_of(csvpt("predict", run, folder, "--json"))
        pair = [a["path"].split("/")[-2] for a in answers], [a["label"] for a in answers]
        assert line["images"] == len(answers) and line["accuracy"] == metrics.accuracy_score(*pair)
        assert line["balanced_accuracy"] == pytest.approx(metrics.balanced_accuracy_score(*pair))
        assert line["macro_f1"] == pytest.approx(metrics.f1_score(*pair, average="macro"))
        recalls = [line["by_class"][name]["accuracy"] for name in CLASSES]
        assert recalls == pytest.approx(metrics.recall_score(*pair, average=None))
    assert 0.4 < scores[-1]["accuracy"] < 1
    assert f"{scores[-1]['accuracy']:.1%}" in csvpt("evaluate", run, data).out


def test_classes_go_by_name_and_absent_ones_can_be_masked(csvpt, run, data, tmp_path):
    whole = lines_of(csvpt("evaluate", run, data / "sketch", "--json"))[-1]["by_class"]
    worst = min(whole, key=lambda name: whole[name]["accuracy"])
    shutil.copytree(data / "sketch" / worst, tmp_path / worst)
    (plain,) = lines_of(csvpt("evaluate", run, tmp_path, "--json"))
    (masked,) = lines_of(csvpt("evaluate", run, tmp_path, "--json", "--only-present-classes"))
    assert plain["accuracy"] == whole[worst]["accuracy"] < masked["accuracy"] == 1
    shutil.copytree(data / "art/red", tmp_path / "reed")
    assert "did you mean 'red'" in csvpt("evaluate", run, tmp_path, status=2).err


def test_confusions_are_those_of_what_predict_says(csvpt, run, fresh):
    answers = domainbed_csvpt.load(run).classify(data := fresh)
    wrong = Counter((a["path"].split("/")[-2], a["label"]) for a in answers)
    wrong = {pair: count for pair, count in wrong.items() if pair[0] != pair[1]}
    confusions = lines_of(csvpt("evaluate", run, data, "--json"))[-1]["confusions"]
    assert [c["images"] for c in confusions] == sorted(wrong.values(), reverse=True)[:5] != []
    assert all(wrong[c["label"], c["predicted"]] == c["images"] for c in confusions)
    assert f"{confusions[0]['images']} of 40" in csvpt("evaluate", run, data).out


def test_the_score_stands_beside_what_the_model_promised(csvpt, run, data, monkeypatch):
    best = max(np.mean([r[f"env{i}_out_acc"] for i in range(3)]) for r in read_records(run))
    assert f"promised {best:.1%} on held-out" in csvpt("evaluate", run, data / "sketch").out
    monkeypatch.chdir(ROOT / "tests/fixtures/format-1")
    of_auto = "runs-98c3f22/auto/finished", data / "sketch"
    assert "promised 88.9% (68.4% to 95.9%) on a new domain" in csvpt("evaluate", *of_auto).out
    assert lines_of(csvpt("evaluate", *of_auto, "--json"))[-1]["expected_accuracy"] > 0.888
    assert "90 images are left out" in csvpt("evaluate", of_auto[0], data).err


def test_a_score_below_the_commonest_class_gets_a_warning(csvpt, run, data, tmp_path):
    for answer in domainbed_csvpt.load(run).classify(data / "sketch"):
        for name, shift in (("right", 0), ("wrong", 1)):
            folder = tmp_path / name / CLASSES[CLASSES.index(answer["label"]) - shift]
            folder.mkdir(parents=True, exist_ok=True)
            shutil.copy(answer["path"], folder / "-".join(answer["path"].split("/")[-2:]))
    result = csvpt("evaluate", run, tmp_path, "--json")
    share = max(len(list(folder.iterdir())) for folder in (tmp_path / "wrong").iterdir()) / 30
    assert lines_of(result)[1]["majority_accuracy"] == share
    assert result.err.count("warning") == 1 and "wrong scored 0.0%" in result.err
    assert f"commonest class would score {share:.1%}" in result.err


def test_unknown_classes_are_reported_apart_on_request(csvpt, run, data, fresh, tmp_path):
    site = shutil.copytree(data / "sketch", tmp_path / "site")
    (expected,) = lines_of(csvpt("evaluate", run, site, "--json"))
    shutil.copytree(fresh / "art/red", site / "grey")
    refusal = csvpt("evaluate", run, site, status=2).err
    assert "grey: rename them, or pass --allow-unknown" in refusal and "did you mean" not in refusal
    (found,) = lines_of(csvpt("evaluate", run, site, "--json", "--allow-unknown-classes"))
    assert (found["images"], found["accuracy"]) == (30, expected["accuracy"])
    labels = Counter(a["label"] for a in domainbed_csvpt.load(run).classify(site / "grey"))
    (grey,) = found["unknown_classes"]
    assert grey["images"] == labels[grey["predicted"]] == max(labels.values())
    assert (grey["label"], grey["class_images"]) == ("grey", 10)
    for name in CLASSES:
        shutil.rmtree(site / name)
    assert (
        "knows only blue" in csvpt("evaluate", run, site, "--allow-unknown-classes", status=2).err
    )


def test_a_domain_named_all_is_not_taken_for_the_total(csvpt, run, fresh, tmp_path):
    for old, new in (("art", "all"), ("sketch", "other")):
        shutil.copytree(fresh / old, tmp_path / new)
    scores = lines_of(csvpt("evaluate", run, tmp_path, "--json"))
    assert {s["domain"]: s["images"] for s in scores} == {"all": 30, "other": 30, "(all)": 60}


def test_of_a_split_dataset_only_the_test_split_is_scored(csvpt, run, data, tmp_path):
    for old, new in (("art", "train"), ("photo", "valid"), ("sketch", "test")):
        shutil.copytree(data / old, tmp_path / new)
    result = csvpt("evaluate", run, tmp_path, "--json")
    (expected,) = lines_of(csvpt("evaluate", run, data / "sketch", "--json"))
    assert lines_of(result)[-1] == expected and "only the test split" in result.err


def test_groups_widen_the_interval(csvpt, run, data, tmp_path):
    rows = [f"{path},{path.parent.name},{path.stem}" for path in (data / "sketch").rglob("*.png")]
    (tmp_path / "a.csv").write_text("\n".join(["file,label,animal", *rows]))
    apart, tied = (
        lines_of(csvpt("evaluate", run, tmp_path / "a.csv", "--json", "--columns", columns))[0]
        for columns in ("path=file", "path=file,group=animal")
    )
    assert apart["accuracy"] == tied["accuracy"] and tied["interval"][0] < apart["interval"][0]


def test_classify_gives_what_predict_does_whatever_holds_the_image(csvpt, run, data):
    path, model = data / "art/red/0.png", domainbed_csvpt.load(run)
    (expected,) = lines_of(csvpt("predict", run, path, "--json"))
    assert model.classify(path) == [expected]
    for answer in model.classify([Image.open(path), np.asarray(Image.open(path))]):
        assert answer["probabilities"] == pytest.approx(expected["probabilities"], abs=1e-5)
    assert len(model.classify(data / "art")) == 30


def test_predict_abstains_below_a_confidence(csvpt, run, data):
    tops = [max(a["probabilities"].values()) for a in domainbed_csvpt.load(run).classify(data)]
    least = sum(sorted(tops)[59:61]) / 2
    result = csvpt("predict", run, data, "--json", "--min-confidence", least)
    assert [a["label"] is None for a in lines_of(result)] == [top < least for top in tops]
    assert "60 of 120" in result.err


@pytest.mark.parametrize("save", [save_clip, save_timm])
def test_an_exported_folder_needs_nothing_else(save, csvpt, data, tmp_path):
    settings = {"backbone": save(tmp_path / "weights"), "batch_size": 4, "steps": 3}
    expected = domainbed_csvpt.fit(data, tmp_path / "run", **settings).classify(data / "art")
    csvpt("export", tmp_path / "run", "--out", tmp_path / "out")
    assert "exists" in csvpt("export", tmp_path / "run", "--out", tmp_path / "out", status=2).err
    for gone in ("weights", "run"):
        shutil.rmtree(tmp_path / gone)
    moved = (tmp_path / "out").rename(tmp_path / "moved")
    assert domainbed_csvpt.load(moved).classify(data / "art") == expected


def test_an_onnx_file_is_named_for_what_it_is(csvpt, data, tmp_path):
    (tmp_path / "model.onnx").write_bytes(b"\x08\x09")
    assert "is an ONNX file" in csvpt("predict", tmp_path / "model.onnx", data, status=2).err


def test_fit_says_how_long_it_will_take(csvpt, clip, data, tmp_path, monkeypatch):
    monkeypatch.setattr("domainbed_csvpt.training.timing.seconds_of", lambda *_: 4 * 3600)
    settings = "--set", f"backbone={clip}", "--set", "batch_size=3", "--steps", 2
    err = csvpt("fit", data, "--out", tmp_path / "run", *settings).err
    # An hour an image: 2 steps of 12, and 120 at each of 2 checkpoints.
    assert "about 11 days on this CPU. csvpt auto" in err


def test_doctor_lists_near_copies_and_their_labels(csvpt, clip, own_data):
    Image.open(own_data / "art/red/0.png").save(own_data / "art/red/again.bmp")
    Image.open(own_data / "art/red/1.png").save(own_data / "art/blue/other.bmp")
    out = csvpt("doctor", own_data / "art", "--set", f"backbone={clip}").out
    assert "no domains" in out
    assert any(line.startswith("copies") and "again.bmp" in line for line in out.splitlines())
    assert any(
        line.startswith("conflict") and "other.bmp (blue)" in line for line in out.splitlines()
    )


@pytest.mark.parametrize("kinds", [[], ["crop"], ["flip"], ["colour"], ["grey"]])
def test_each_augmentation_has_its_own_switch(kinds):
    images = torch.rand(1, 3, 16, 16, generator=torch.Generator().manual_seed(0)).repeat(
        80, 1, 1, 1
    )
    draws = augment.draw(np.random.default_rng(0), np.full((80, 2), 16), kinds)
    out = augment.apply(images, augment.Draws(*draws), 16)
    same, flipped = ((out - x).abs().amax((1, 2, 3)) < 1e-4 for x in (images, images.flip(3)))
    grey = out.std(1).amax((1, 2)) < 1e-4
    assert bool(same.all()) == (not kinds)
    assert bool(flipped.any()) == (kinds == ["flip"]) and bool(grey.any()) == (kinds == ["grey"])
