import csv
import json
import shutil
from collections import Counter
from html.parser import HTMLParser

import numpy as np
import onnxruntime
import pytest
import torch
from PIL import Image
from support import CLASSES, DOMAINS, draw_dataset, python

import domainbed_csvpt
from domainbed_csvpt.automl import climbing, running, sizing, trials
from domainbed_csvpt.data.images import plain_pixels, to_floats
from domainbed_csvpt.errors import InputError


@pytest.fixture(autouse=True)
def few_steps(monkeypatch):
    """With an hour to spend, no test depends on the machine's speed."""
    monkeypatch.setattr(climbing, "_MOST_STEPS", 6)
    monkeypatch.setattr(trials, "_CHECKPOINT_FREQ", 2)


@pytest.fixture
def auto(clip, tmp_path):
    def run(data, out="run", **arguments):
        arguments = {"backbone": clip, "precision": "fp32", "minutes": 60} | arguments
        domainbed_csvpt.auto(data, tmp_path / out, **arguments)
        return json.loads((tmp_path / out / "auto.json").read_text())

    return run


@pytest.fixture
def splits(monkeypatch):
    """The files that each trial trained on, and those that it scored."""

    def spy(shop, recipe, part, trained, scored, on_step):
        seen.append([{shop.pool.paths[i] for i in images} for images in (trained, scored)])
        return trial(shop, recipe, part, trained, scored, on_step)

    seen, trial = [], trials.Workshop.trial
    monkeypatch.setattr(trials.Workshop, "trial", spy)
    return seen


def only(monkeypatch, name):
    """Has that method win."""
    monkeypatch.setattr(
        climbing.Climb,
        "best",
        property(
            lambda climb: max(
                (o for o in climb.outcomes if not o.skipped),
                key=lambda o: o.recipe.kind.__name__ == name,
            )
        ),
    )


def test_it_leaves_domains_out_and_ships_an_ordinary_run(csvpt, clip, data, tmp_path, splits):
    run = tmp_path / "run"
    command = "auto", data, "--out", run, "--test-domain", "sketch", "--set", f"backbone={clip}"
    printed = csvpt(*command)
    found = json.loads((run / "auto.json").read_text())
    assert [trial["name"].split()[0] for trial in found["tried"] if not trial["skipped"]] == [
        *("ZeroShot", *["LogisticProbe"] * 4, "CSVPTFast", "CSVPTPlus")
    ]
    assert found["recipe"] == max(found["tried"], key=lambda t: t["balanced_accuracy"])["name"]
    assert list(found["by_domain"]) == DOMAINS[:3]
    assert found["expected_accuracy"] == pytest.approx(np.mean([*found["by_domain"].values()]))
    assert found["expected_range"][0] < found["expected_accuracy"] < found["expected_range"][1]
    assert (
        f"Expect {found['expected_accuracy']:.1%}" in printed.out and "as it was set" in printed.err
    )
    domains = [[{path.split("/")[-3] for path in part} for part in split] for split in splits]
    assert all(
        trained.isdisjoint(scored) and "sketch" not in trained for trained, scored in domains
    )
    assert len(splits[-1][0]) == 90
    assert {path.name for path in run.iterdir()} - {".lock"} == {
        *("auto.json", "card.html", "done", "model.json", "model.safetensors", "results.jsonl")
    }

    *_, sketch, _ = map(json.loads, csvpt("evaluate", run, data, "--json").out.splitlines())
    assert sketch["accuracy"] == found["test"]["sketch"]["accuracy"]
    assert sketch["ece"] == pytest.approx(found["test"]["sketch"]["ece"], abs=0.02)
    splits.clear()
    assert csvpt(*command).out == printed.out and not splits
    assert "seed is 0 there and 1 here" in csvpt(*command, "--seed", 1, status=2).err
    assert "csvpt auto made it" in csvpt("report", run, status=2).err


def test_the_test_domain_has_no_say(auto, own_data, tmp_path):
    first = auto(own_data, "first", test_domain="sketch")
    for one, other in ("red", "x"), ("blue", "red"), ("x", "blue"):
        (own_data / "sketch" / one).rename(own_data / "sketch" / other)
    second = auto(own_data, "second", test_domain="sketch")
    assert first["test"] != second["test"] and first["by_domain"] == second["by_domain"]
    one, other = (
        domainbed_csvpt.load(tmp_path / name).state_dict() for name in ("first", "second")
    )
    torch.testing.assert_close(one, other, atol=0, rtol=0)


@pytest.mark.parametrize("winner", ["ZeroShot", "LogisticProbe", "CSVPTFast", "CSVPTPlus"])
def test_every_way_out_is_calibrated(winner, auto, csvpt, data, tmp_path, monkeypatch):
    only(monkeypatch, winner)
    monkeypatch.setattr(climbing, "_STRENGTHS", [1e-3])
    images = sorted((data / "art").rglob("0.png"))
    found = auto(data)
    assert found["chosen"] == winner and abs(np.log(found["temperature"])) > 0.05

    monkeypatch.setattr(running, "temperature_for", lambda *_: 1.0)
    auto(data, "raw")
    calibrated, raw = (
        torch.tensor([[*a["probabilities"].values()] for a in model.classify(images)])
        for model in map(domainbed_csvpt.load, (tmp_path / "run", tmp_path / "raw"))
    )
    expected = (raw.log() / found["temperature"]).softmax(1)
    torch.testing.assert_close(calibrated, expected, atol=1e-3, rtol=0)
    if winner == "CSVPTFast":
        csvpt("export", tmp_path / "run", "--out", tmp_path / "model.onnx")
        pixels = np.stack([plain_pixels(Image.open(path), 32) for path in images])
        session = onnxruntime.InferenceSession(tmp_path / "model.onnx")
        logits = session.run(None, {"images": to_floats(torch.from_numpy(pixels)).numpy()})[0]
        torch.testing.assert_close(torch.from_numpy(logits).softmax(1), expected, atol=1e-3, rtol=0)


def test_it_resumes_to_the_same_model(auto, data, tmp_path, encoded, monkeypatch):
    only(monkeypatch, "CSVPTPlus")
    whole = auto(data, "whole")
    encoded.clear()
    auto(data, "warm")
    calls = len(encoded)
    encoded.clear()
    encoded.stop_after = calls - 3  # in the last training
    with pytest.raises(KeyboardInterrupt):
        auto(data)
    with pytest.raises(InputError, match="holds another run"):
        auto(data, lr=0.1)
    encoded.clear()
    encoded.stop_after = None
    assert auto(data)["by_domain"] == whole["by_domain"] and len(encoded) < 10
    one, other = (domainbed_csvpt.load(tmp_path / name).state_dict() for name in ("whole", "run"))
    torch.testing.assert_close(one, other, atol=0, rtol=0)


def test_without_domains_it_trains_and_promises_nothing(csvpt, clip, data, tmp_path):
    out = csvpt("auto", data / "art", "--out", tmp_path / "run", "--set", f"backbone={clip}").out
    found = json.loads((tmp_path / "run/auto.json").read_text())
    assert found["expected_accuracy"] is found["expected_range"] is None
    assert found["by_domain"] == {} and "can't be estimated" in out
    assert "No estimate" in (tmp_path / "run/card.html").read_text()
    assert domainbed_csvpt.load(tmp_path / "run").classes == CLASSES


def test_thirty_small_sites_with_their_own_columns_and_groups(csvpt, clip, tmp_path, splits):
    files = sorted(draw_dataset(tmp_path / "images", 60, domains=["all"]).rglob("*.png"))
    random = np.random.default_rng(0)
    sites = random.permutation([*range(30)] * 3 + [*random.integers(0, 12, 90)])
    animals = {str(path): number // 3 for number, path in enumerate(files)}
    with (tmp_path / "list.csv").open("w") as file:
        csv.writer(file).writerows(
            [["file", "species, as seen", "camera", "group"]]
            + [
                [p, p.parent.name, f"c{s}", animals[str(p)]]
                for p, s in zip(files, sites, strict=True)
            ]
        )
    printed = csvpt(
        *("auto", tmp_path / "list.csv", "--out", tmp_path / "run", "--set", f"backbone={clip}"),
        *("--columns", "path=file,label=species, as seen,domain=camera"),
    )
    assert json.loads((tmp_path / "run/auto.json").read_text())["folds"] == 5
    assert len(lines := printed.out.splitlines()) < 40 and max(map(len, lines[:-1])) <= 100
    camera = dict(zip(map(str, files), sites, strict=True))
    for trained, scored in splits[:-1]:
        for owner in (camera, animals):
            assert scored and {owner[p] for p in trained}.isdisjoint(owner[p] for p in scored)


def test_rare_classes_are_learnt(auto, tmp_path):
    data = draw_dataset(tmp_path / "data", 45, domains=DOMAINS[:3])
    for name, kept in ("green", 4), ("red", 2):
        for path in data.glob(f"*/{name}/*"):
            if int(path.stem) >= kept:
                path.unlink()
    found = auto(data)
    assert min(found["by_class"].values()) > 0.3 and "commonest class, blue" in found["warnings"][0]


def test_bursts_with_arbitrary_labels_score_as_chance(auto, tmp_path):
    random = np.random.default_rng(0)
    for burst in range(40):
        scene = Image.fromarray(random.integers(0, 256, (4, 4, 3), np.uint8)).resize((40, 40))
        (folder := tmp_path / "data" / ["cat", "dog"][burst % 2]).mkdir(parents=True, exist_ok=True)
        for shot in range(5):
            pixels = (np.asarray(scene) + random.normal(0, 3, (40, 40, 3))).clip(0, 255)
            Image.fromarray(pixels.astype(np.uint8)).save(folder / f"{burst}-{shot}.png")
    found = auto(tmp_path / "data")
    assert found["left_out"]["accuracy"] < 0.7 and found["warnings"]
    assert "200 images have a copy" in found["notes"][0]


def test_copies_of_training_images_are_not_scored_in_the_test_domain(auto, own_data):
    Image.open(own_data / "art/red/0.png").save(own_data / "sketch/red/copy.bmp")
    found = auto(own_data, test_domain="sketch")
    assert found["images"]["sketch"] == 31 and found["test"]["sketch"]["images"] < 31


def test_it_never_flips_unless_told(auto, data, tmp_path, monkeypatch):
    only(monkeypatch, "CSVPTPlus")
    for out, given in ("run", {}), ("told", {"augmentations": ["flip"]}):
        auto(data, out, **given)
        stored = json.loads((tmp_path / out / "model.json").read_text())["hparams"]
        assert stored["augmentations"] == given.get("augmentations", ["crop"])


def test_the_card_is_one_file_and_keeps_names_as_text(auto, own_data, tmp_path):
    name = '<img src=x onerror="alert(1)">{{7}}'
    for domain in DOMAINS:
        (own_data / domain / "red").rename(own_data / domain / name)
    shutil.move(own_data / "art/blue/0.png", own_data / "art" / name / "wrong.png")
    (own_data / "art").rename(own_data / "<script>")
    auto(own_data)

    class Page(HTMLParser):
        tags, sources, text = Counter(), [], []

        def handle_starttag(self, tag, attributes):
            self.tags[tag] += 1
            self.sources += [
                value for key, value in attributes if key in ("src", "href", "onerror")
            ]

        def handle_data(self, data):
            self.text.append(data)

    (page := Page()).feed((tmp_path / "run/card.html").read_text())
    assert page.tags["svg"] == 2 and not page.tags["script"] and name in page.text
    assert page.sources and all(source.startswith("data:image/jpeg") for source in page.sources)
    assert any(text.endswith("wrong.png") for text in page.text)


def test_it_steps_down_to_a_backbone_that_loads_and_fits(
    clip, timm_vit, data, tmp_path, monkeypatch
):
    rungs = [(clip, 64), ("timm:/nowhere", 32), (timm_vit, 32), (clip, 16)]
    monkeypatch.setattr(sizing, "LADDER", [sizing.Rung(*rung, 8, 64) for rung in rungs])
    monkeypatch.setattr(sizing, "_predicted", lambda rung, _: rung.size / 3)
    domainbed_csvpt.auto(data, tmp_path / "run", minutes=60)
    found = json.loads((tmp_path / "run/auto.json").read_text())
    assert (found["backbone"], found["image_size"]) == (timm_vit, 32)
    assert found["tried"][0]["skipped"] == "the backbone reads no text"
    with pytest.raises(InputError, match=r"at 16 px needs --minutes 2\d"):
        domainbed_csvpt.auto(data, tmp_path / "short", minutes=5)


def test_a_recipe_that_overruns_is_given_up(auto, data, monkeypatch):
    def slow(shop, recipe, *more):
        used[0] += 1300 * (recipe.name == "CSVPTFast")
        return trial(shop, recipe, *more)

    used, trial = [0], trials.Workshop.trial
    monkeypatch.setattr(trials.Workshop, "trial", slow)
    monkeypatch.setattr(sizing.Clock, "used", property(lambda _: used[0]))
    found = auto(data)
    assert [t["skipped"] for t in found["tried"][-2:]] == ["ran out of time", "no time was left"]


@pytest.mark.parametrize(
    ("arguments", "message"),
    [
        (["--minutes", "nan"], "should be above 0"),
        (["--set", "patience=2"], "auto takes no setting patience"),
        (["--set", "lrr=2"], "did you mean 'lr'"),
        (["--set", 'class_words={"rde": "red"}'], "did you mean 'red'"),
        (["--set", "prompt_layers=9"], "prompt_layers"),
        (["--columns", "path=file"], "is a folder"),
        (["--test-domain", "scetch"], "did you mean 'sketch'"),
    ],
)
def test_mistakes_are_refused_before_any_work(
    arguments, message, csvpt, clip, data, tmp_path, splits
):
    command = "auto", data, "--out", tmp_path / "run", "--set", f"backbone={clip}"
    assert message in csvpt(*command, *arguments, status=2).err and not splits


def test_it_leaves_another_runs_folder_alone(auto, data, small, tmp_path):
    domainbed_csvpt.fit(data, tmp_path / "run", steps=1, **small)
    with pytest.raises(InputError, match="another run's"):
        auto(data)


def test_the_function_outlasts_the_import_of_its_folder():
    python(
        "-c", "import domainbed_csvpt.automl.card, domainbed_csvpt as p; assert callable(p.auto)"
    )
