"""`check`, `adapt` and `evaluate` give no figure that they can't know."""

import json
import shutil

import numpy as np
import pytest
from PIL import Image, ImageOps
from support import ROOT, read_records

from domainbed_csvpt import auto, fit, load
from domainbed_csvpt.errors import InputError
from domainbed_csvpt.runs import sites


@pytest.fixture(scope="module")
def run(data, clip, tmp_path_factory):
    fit(data, out := tmp_path_factory.mktemp("run"), algorithm="LogisticProbe", backbone=clip)
    return out


@pytest.fixture(scope="module")
def far(fresh, tmp_path_factory):
    """The fresh images, seen through a fence."""
    folder = shutil.copytree(fresh, tmp_path_factory.mktemp("far") / "site")
    for path in folder.rglob("*.png"):
        pixels = np.array(Image.open(path).resize((32, 32))) // 2
        pixels[:, np.arange(32) % 8 < 4] += 127
        Image.fromarray(pixels).resize((96, 96)).save(path)
    return folder


def flagged(model, images):
    return np.mean([answer["unfamiliar"] for answer in model.classify(images)])


def test_a_site_like_the_sources_gets_the_held_out_accuracy(csvpt, run, fresh):
    found = json.loads(csvpt("check", run, fresh, "--json").out)
    held_out = np.mean([read_records(run)[0][f"env{i}_out_acc"] for i in range(4)])
    assert found["trusted"] and found["expected_accuracy"] == pytest.approx(held_out)
    assert f"Expected accuracy: {held_out:.0%}" in csvpt("check", run, fresh).out


def test_auto_holds_images_out_for_it_too(data, fresh, clip, tmp_path, monkeypatch):
    monkeypatch.setattr("domainbed_csvpt.automl.search._GOOD_ENOUGH", 0)
    model = auto(data, tmp_path, backbone=clip)
    truth = np.mean([a["label"] == a["path"].split("/")[-2] for a in model.classify(fresh)])
    assert model.check(fresh)["expected_accuracy"] == pytest.approx(truth, abs=0.1)


@pytest.mark.parametrize("option", ["--unlabelled", "--labelled"])
def test_a_drifted_site_gets_no_figure_before_or_after_adapting(option, csvpt, run, far, tmp_path):
    said = csvpt("adapt", run, "--out", tmp_path / "new", option, far / "art").err
    stored = json.loads((tmp_path / "new/adapt.json").read_text())
    assert (
        not any(map(str.isdigit, said))
        and stored["expected_gain"] is stored["expected_accuracy"] is None
    )
    for folder in (run, tmp_path / "new"):
        found = json.loads(csvpt("check", folder, far, "--json").out)
        assert found["drifted"] and not found["trusted"]
        assert found["expected_accuracy"] is found["expected_range"] is None
        assert "Label some images" in csvpt("check", folder, far).out
    assert "promised" not in csvpt("evaluate", tmp_path / "new", far).out


def test_an_earlier_releases_estimate_is_not_repeated(csvpt, run, far, tmp_path):
    load(run).adapt(far / "art").save(tmp_path / "new")
    (tmp_path / "new/adapt.json").write_text(
        '{"expected_accuracy": 0.73, "expected_range": [0.6, 0.8]}'
    )
    assert "promised" not in csvpt("evaluate", tmp_path / "new", far).out


def test_an_earlier_releases_statistics_give_centres_and_its_recorded_accuracy(
    fresh, far, monkeypatch
):
    monkeypatch.chdir(ROOT / "tests/fixtures/format-1")
    model = load(folder := "runs-c5fc606/CSVPTShallow/finished")
    records = read_records(ROOT / "tests/fixtures/format-1" / folder)
    sources = [i for i in range(4) if i not in records[0]["args"]["test_envs"]]
    best = max(np.mean([record[f"env{i}_out_acc"] for i in sources]) for record in records)
    assert model.check(fresh)["expected_accuracy"] == pytest.approx(best)
    assert model.check(far)["drifted"] and 0 < flagged(model, fresh) < 0.15


def test_copies_count_once(run, far, fresh, tmp_path):
    model, site = load(run), shutil.copytree(far / "art", tmp_path / "site")
    for path in [*site.rglob("*.png")]:
        for quality in (70, 80, 85, 90, 95):
            Image.open(path).save(path.with_suffix(f".{quality}.jpg"), quality=quality)
    assert [model.check(site)[key] for key in ("images", "images_used")] == [180, 30]
    assert flagged(model.adapt(site), far / "photo") < 0.25 < 0.9 < flagged(model, far / "photo")
    one = Image.open(fresh / "art/red/0.png")
    for method in (model.check, model.adapt):
        with pytest.raises(InputError, match="it has 1 once copies count as one"):
            method([one] * 200)


def test_black_frames_stay_unfamiliar_and_the_sources_and_earlier_sites_familiar(run, far, fresh):
    frames = list(np.random.default_rng(0).integers(0, 5, (8, 40, 40, 3), np.uint8))
    model = load(run)
    first = model.adapt([far / "art", far / "photo", *frames])
    second = first.adapt([Image.open(path).convert("L") for path in fresh.glob("art/*/*")])
    assert flagged(first, frames) == flagged(second, np.zeros((40, 40, 3), np.uint8)) == 1
    assert flagged(second, fresh) <= flagged(model, fresh) < 0.15
    assert flagged(second, far / "sketch") <= flagged(first, far / "sketch") < 0.2


def test_positions_are_those_among_all_the_images_in_memory(run, fresh, monkeypatch):
    monkeypatch.setattr(sites, "_MOST_IMAGES", 25)
    files, model = sorted(map(str, fresh.rglob("*.png"))), load(run)
    positions = model.check([np.asarray(Image.open(path)) for path in files])["to_label"]
    assert [files[i] for i in positions] == model.check(files)["to_label"] and max(positions) > 25


def test_evaluate_leaves_out_what_was_trained_or_adapted_on(csvpt, run, data, fresh, far, tmp_path):
    site = shutil.copytree(fresh / "art", tmp_path / "site")
    expected = csvpt("evaluate", run, site, "--json").out
    shutil.copy(data / "photo/red/0.png", site / "red/same.png")
    Image.open(data / "photo/red/1.png").resize((99, 99)).save(site / "red/larger.jpg", quality=90)
    ImageOps.mirror(Image.open(data / "art/blue/2.png")).save(site / "blue/mirrored.png")
    result = csvpt("evaluate", run, site, "--json")
    assert result.out == expected and "3 images are left out" in result.err
    assert "trained or adapted on all" in csvpt("evaluate", run, data / "art", status=2).err

    load(run).adapt(far / "photo", far / "art").save(tmp_path / "new")
    lines = csvpt("evaluate", tmp_path / "new", far, "--json").out.splitlines()
    assert [json.loads(line)["domain"] for line in lines] == ["cartoon", "photo", "sketch", "all"]
    csvpt("evaluate", tmp_path / "new", data, status=2)


def test_evaluate_and_adapt_match_class_names_alike(csvpt, run, fresh, tmp_path):
    site = shutil.copytree(fresh / "art", tmp_path / "site")
    (site / "red").rename(site / "Red_")
    adapting = "adapt", run, "--out", tmp_path / "new", "--add-classes", "--labelled", site
    scoring = "evaluate", run, site, "--allow-unknown-classes"
    assert csvpt(*adapting, status=2).err == csvpt(*scoring, status=2).err
    (site / "Red_").rename(site / "_unlabeled")
    assert "have no label" in csvpt(*adapting, status=2).err


def test_fit_leaves_an_adapted_run_alone(csvpt, run, data, far, clip, tmp_path):
    load(run).adapt(far).save(tmp_path)
    refusal = csvpt("fit", data, "--out", tmp_path, "--set", f"backbone={clip}", status=2).err
    assert "an adapted or saved model" in refusal and "delete" not in refusal


def test_adapt_writes_into_a_folder_that_it_cannot_replace(csvpt, run, far, tmp_path):
    """As a mount point is: it stays the same folder, and may have a lost+found."""
    (tmp_path / "disk/lost+found").mkdir(parents=True)
    before = (tmp_path / "disk").stat().st_ino
    csvpt("adapt", run, "--out", tmp_path / "disk", "--unlabelled", far)
    assert load(tmp_path / "disk").classes and (tmp_path / "disk").stat().st_ino == before
    words = "adapt", run, "--out", tmp_path / "disk/done/new", "--unlabelled", tmp_path / "gone"
    assert "nothing can be written" in csvpt(*words, status=2).err
