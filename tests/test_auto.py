import csv
import json
import os
import shutil
from collections import Counter
from html.parser import HTMLParser
from http.server import BaseHTTPRequestHandler, ThreadingHTTPServer
from threading import Thread
from types import SimpleNamespace

import numpy as np
import onnxruntime
import pytest
import torch
from PIL import Image, ImageOps
from support import CLASSES, DOMAINS, draw_dataset, python

import domainbed_csvpt
from domainbed_csvpt.automl import backbone_choice, heads, prompts, search
from domainbed_csvpt.automl.card import card_without_pictures
from domainbed_csvpt.automl.options import AutoOptions
from domainbed_csvpt.data import pixels
from domainbed_csvpt.data.images import Plane, to_floats
from domainbed_csvpt.errors import InputError, RunError
from domainbed_csvpt.features.embedding import Embedder
from domainbed_csvpt.methods.csvpt_plus import CSVPTPlus


@pytest.fixture(autouse=True)
def few_steps(monkeypatch):
    """With an hour to spend, no test depends on the machine's speed."""
    monkeypatch.setattr(prompts, "_MOST_STEPS", 12)
    monkeypatch.setattr(search, "_GOOD_ENOUGH", 0)  # prompts are tried only where a test asks


@pytest.fixture
def prompts_win(monkeypatch):
    monkeypatch.setattr(search, "_GOOD_ENOUGH", 2)
    monkeypatch.setattr(search, "clear_gain", lambda *arguments: float(arguments[-1] < 2))


@pytest.fixture
def auto(clip, tmp_path):
    def run(data, out="run", **arguments):
        arguments = {"backbone": clip, "precision": "fp32", "minutes": 60} | arguments
        domainbed_csvpt.auto(data, tmp_path / out, **arguments)
        return json.loads((tmp_path / out / "auto.json").read_text())

    return run


@pytest.fixture
def splits(monkeypatch):
    """The files that each fold of the last sample trained on, and those that it scored."""

    def spy(features, seed):
        folds = heads.folds_of(features, seed)
        if features.domains.any():  # and not the folds that give `check` its held-out accuracy
            seen[:] = [[{features.paths[i] for i in images} for images in fold] for fold in folds]
        return folds

    seen = []
    monkeypatch.setattr(search, "folds_of", spy)
    return seen


def assert_same_model(one, other):
    states = (domainbed_csvpt.load(run).state_dict() for run in (one, other))
    torch.testing.assert_close(*states, atol=1e-4, rtol=1e-4)


def test_it_leaves_domains_out_and_writes_an_ordinary_run(csvpt, clip, data, tmp_path, splits):
    run = tmp_path / "run"
    command = "auto", data, "--out", run, "--test-domain", "sketch", "--set", f"backbone={clip}"
    printed = csvpt(*command)
    found = json.loads((run / "auto.json").read_text())
    assert {trial["name"] for trial in found["tried"] if not trial["skipped"]} == {
        *("ZeroShot", "TextLDA", "LogisticProbe", "TextLDA with LogisticProbe")
    }
    assert list(found["by_domain"]) == DOMAINS[:3]
    assert found["expected_accuracy"] == pytest.approx(np.mean([*found["by_domain"].values()]))
    assert found["expected_range"][0] <= found["expected_accuracy"] <= found["expected_range"][1]
    assert printed.out.index("The test domain sketch") < printed.out.index("Expect")
    assert "90 of the 90 training images" in " ".join(printed.out.split())
    domains = [[{path.split("/")[-3] for path in part} for part in split] for split in splits]
    assert sorted(scored.pop() for _, scored in domains) == DOMAINS[:3]
    assert all(len(trained) == 2 and "sketch" not in trained for trained, _ in domains)
    assert {path.name for path in run.iterdir()} - {".lock"} == {
        *("auto.json", "card.html", "done", "model.json", "model.safetensors", "results.jsonl"),
        *("statistics.safetensors", "seen.safetensors"),
    }

    evaluated = csvpt("evaluate", run, data, "--json")
    sketch, _ = map(json.loads, evaluated.out.splitlines())
    assert sketch["accuracy"] == found["test"]["sketch"]["accuracy"]
    assert sketch["ece"] == pytest.approx(found["test"]["sketch"]["ece"], abs=0.02)
    assert "90 images are left out" in evaluated.err
    splits.clear()
    assert csvpt(*command).out == printed.out and not splits
    assert "seed is 0 there and 1 here" in csvpt(*command, "--seed", 1, status=2).err
    assert "auto" in csvpt("report", run, status=2).err


def test_the_test_domain_changes_neither_the_folds_nor_the_model(auto, own_data, tmp_path):
    first = auto(own_data, "first", test_domain="sketch")
    for one, other in ("red", "x"), ("blue", "red"), ("green", "blue"), ("x", "amber"):
        (own_data / "sketch" / one).rename(own_data / "sketch" / other)
    second = auto(own_data, "second", test_domain="sketch")
    assert first["by_domain"] == second["by_domain"]
    assert_same_model(tmp_path / "first", tmp_path / "second")
    assert second["test"]["sketch"]["images"] == 20 and "lacks amber" in " ".join(second["notes"])
    assert not first["warnings"] and "well below" in second["warnings"][0]


@pytest.mark.parametrize("winner", ["TextLDA", "CSVPTPlus"])
def test_the_stored_model_is_calibrated(winner, auto, csvpt, data, tmp_path, monkeypatch, request):
    if winner == "CSVPTPlus":
        request.getfixturevalue("prompts_win")
    images = sorted((data / "art").rglob("0.png"))
    monkeypatch.setattr(search, "top1_temperature", lambda *_: 3.0)
    found = auto(data, test_domain="sketch")
    assert found["chosen"] == winner and found["temperature"] == 3
    monkeypatch.setattr(search, "top1_temperature", lambda *_: 1.0)
    auto(data, "raw", test_domain="sketch")
    models = [domainbed_csvpt.load(tmp_path / name) for name in ("run", "raw")]
    calibrated, raw = (
        torch.tensor([[*a["probabilities"].values()] for a in model.classify(images)])
        for model in models
    )
    torch.testing.assert_close(calibrated, (raw.log() / 3).softmax(1), atol=1e-2, rtol=0)
    assert models[0]._statistics.sources.counts.tolist() == [30, 30, 30]
    if winner == "CSVPTPlus":
        assert models[0].prompts.common.shape[0] == len(models[0]._backbone.vit.blocks)
        assert models[0].attention.up.abs().max() > 0
        assert models[0]._settings.augmentations == ["crop"]
        *_, sketch, _ = csvpt("evaluate", tmp_path / "run", data, "--json").out.splitlines()
        assert json.loads(sketch)["accuracy"] == found["test"]["sketch"]["accuracy"]
        csvpt("export", tmp_path / "run", "--out", tmp_path / "model.onnx")
        pixels = np.stack([Plane(32).of(Image.open(path))["pixels"] for path in images])
        session = onnxruntime.InferenceSession(tmp_path / "model.onnx")
        logits = session.run(None, {"images": to_floats(torch.from_numpy(pixels)).numpy()})[0]
        torch.testing.assert_close(torch.tensor(logits).softmax(1), calibrated, atol=1e-3, rtol=0)


def test_ctrl_c_keeps_a_model_and_a_rerun_finishes_it(auto, own_data, tmp_path, encoded):
    encoded.stop_after = 12
    with pytest.raises(KeyboardInterrupt):
        auto(own_data)
    assert 0 < json.loads((tmp_path / "run/auto.json").read_text())["images_used"] < 120
    encoded.stop_after = None
    with pytest.raises(InputError, match="holds another run"):
        auto(own_data, lr=0.1)
    assert domainbed_csvpt.load(tmp_path / "run").classes == CLASSES
    assert auto(own_data)["by_domain"] == auto(own_data, "whole")["by_domain"]
    assert_same_model(tmp_path / "run", tmp_path / "whole")
    shutil.copy(own_data / "art/red/0.png", own_data / "art/blue/0.png")
    with pytest.raises(InputError, match="images have changed"):
        auto(own_data)


def test_prompts_go_on_from_their_checkpoint(auto, data, tmp_path, prompts_win, monkeypatch):
    def counted(method, batches):
        steps.append(None)
        if len(steps) == 48 + 45:
            raise KeyboardInterrupt
        return update(method, batches)

    steps, update = [], CSVPTPlus.update
    monkeypatch.setattr(CSVPTPlus, "update", counted)
    monkeypatch.setattr(prompts, "_CHECKPOINT_SECONDS", 0)
    auto(data, "whole", test_domain="sketch")
    with pytest.raises(KeyboardInterrupt):
        auto(data, test_domain="sketch")
    auto(data, test_domain="sketch")
    assert len(steps) == 2 * 48 + 1  # three folds and all the images, with one step done twice
    assert_same_model(tmp_path / "run", tmp_path / "whole")


@pytest.mark.parametrize("fault", ["memory", "loss"])
def test_a_candidate_that_fails_is_passed_over(fault, auto, data, prompts_win, monkeypatch):
    def update(*_):
        if fault == "memory":
            raise torch.OutOfMemoryError("CUDA out of memory")
        return {"loss": torch.tensor(torch.nan)}

    monkeypatch.setattr(CSVPTPlus, "update", update)
    found = auto(data)
    assert found["chosen"] == "TextLDA" and fault in found["tried"][-1]["skipped"]


def test_after_an_error_the_advised_setting_is_accepted(auto, data, monkeypatch):
    def fail(*_):
        raise RunError("set precision to fp32")

    with monkeypatch.context() as patch, pytest.raises(RunError):
        patch.setattr(Embedder, "embed", fail)
        auto(data, precision="bf16")
    assert auto(data)["images_used"] == 120


def test_names_alone_give_the_zero_shot_model(csvpt, clip, data, tmp_path):
    backbone = "--set", f"backbone={clip}"
    out = csvpt("auto", "--classes", "red, green,blue", "--out", tmp_path / "flag", *backbone).out
    assert "can't be estimated" in out and "names alone" in " ".join(out.split())
    for name in CLASSES:
        (tmp_path / "empty" / name).mkdir(parents=True)
    csvpt("auto", tmp_path / "empty", "--out", tmp_path / "folders", *backbone)
    assert_same_model(tmp_path / "flag", tmp_path / "folders")
    fitted = domainbed_csvpt.fit(
        data, tmp_path / "fit", algorithm="ZeroShot", steps=1, backbone=clip
    )
    images = torch.randn(4, 3, 32, 32, generator=torch.Generator().manual_seed(0))
    logits = domainbed_csvpt.load(tmp_path / "flag")(images)
    torch.testing.assert_close(logits.softmax(1), fitted(images).softmax(1), atol=1e-4, rtol=0)


def test_one_image_a_class_works_beside_a_name(auto, tmp_path):
    data = draw_dataset(tmp_path / "data", 1, domains=["art"]) / "art"
    found = auto(data)
    assert found["images_used"] == 3 and found["left_out"] is None
    answers = domainbed_csvpt.load(tmp_path / "run").classify(data)
    assert [answer["label"] for answer in answers] == CLASSES
    assert "by name alone" in auto(data, "more", classes=["dog"])["warnings"][0]
    assert domainbed_csvpt.load(tmp_path / "more").classes == sorted([*CLASSES, "dog"])


def test_the_splits_of_one_source_give_no_estimate(csvpt, clip, tmp_path):
    data = draw_dataset(tmp_path / "data", domains=["train", "valid", "test"])
    out = csvpt("auto", data, "--out", tmp_path / "run", "--set", f"backbone={clip}").out
    found = json.loads((tmp_path / "run/auto.json").read_text())
    assert found["expected_accuracy"] is found["expected_range"] is None and not found["by_domain"]
    assert found["images_used"] == 60 and found["test"]["test"]["images"] == 30
    assert "test split" in out and "No estimate" in (tmp_path / "run/card.html").read_text()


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
    found = json.loads((tmp_path / "run/auto.json").read_text())
    assert len(lines := printed.out.splitlines()) < 40 and max(map(len, lines[:-1])) <= 100
    camera = dict(zip(map(str, files), sites, strict=True))
    for trained, scored in splits:
        for owner in (camera, animals):
            assert scored and {owner[p] for p in trained}.isdisjoint(owner[p] for p in scored)
    counts = Counter(f"c{camera[path]}" for _, scored in splits for path in scored)
    assert found["folds"] == 5 and found["scored"] == counts and counts.total() < len(files)


def test_the_sample_is_even_and_no_other_file_is_touched(auto, tmp_path, monkeypatch):
    def spy(path, *more, **keywords):
        touched.add(str(path))
        return stat(path, *more, **keywords)

    data = draw_dataset(tmp_path / "data", 40, domains=DOMAINS[:2])
    for path in data.glob("*/red/[123]?.png"):
        path.unlink()
    touched, stat = set(), os.stat
    monkeypatch.setattr(os, "stat", spy)
    monkeypatch.setattr("domainbed_csvpt.automl.running._MOST_IMAGES", 36)
    found = auto(data)
    cells = Counter(tuple(path.split("/")[-3:-1]) for path in touched if path.endswith(".png"))
    assert found["images_used"] == 36 and [*cells.values()] == [6] * 6


def test_it_stops_adding_images_when_the_time_is_used(auto, data, encoded, monkeypatch):
    left = property(lambda _: 3600 if sum(encoded) < 60 else 0)
    monkeypatch.setattr(AutoOptions, "seconds_left", left)
    monkeypatch.setattr(search, "_GOOD_ENOUGH", 2)
    found = auto(data)
    assert found["images_used"] == 64 and "it needs" in found["tried"][-1]["skipped"]


@pytest.mark.parametrize("copy", ["burst", "mirrored"])
def test_copies_with_arbitrary_labels_score_as_chance(copy, auto, tmp_path):
    random = np.random.default_rng(0)
    for number in range(40):
        scene = Image.fromarray(random.integers(0, 256, (6, 6, 3), np.uint8)).resize((60, 60))
        (folder := tmp_path / "data" / ["cat", "dog"][number % 2]).mkdir(
            parents=True, exist_ok=True
        )
        for shot in range(3):
            scene = ImageOps.mirror(scene).rotate(90 * shot) if copy == "mirrored" else scene
            pixels = (np.asarray(scene) + random.normal(0, 3, (60, 60, 3))).clip(0, 255)
            Image.fromarray(pixels.astype(np.uint8)).save(folder / f"{number}-{shot}.png")
    found = auto(tmp_path / "data")
    assert found["left_out"]["accuracy"] < 0.7 and "120 images have a copy" in found["notes"][0]


def test_copies_of_training_images_are_not_scored_in_the_test_domain(auto, own_data):
    Image.open(own_data / "art/red/0.png").save(own_data / "sketch/red/copy.bmp")
    found = auto(own_data, test_domain="sketch")
    assert found["images"]["sketch"] == 31 and found["test"]["sketch"]["images"] < 31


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
    bare = card_without_pictures(json.loads((tmp_path / "run/auto.json").read_text())).decode()
    assert "<img" not in bare and "wrong.png" not in bare and "may not hold at another site" in bare


def test_it_steps_down_to_a_backbone_that_loads_and_fits(
    clip, timm_vit, data, tmp_path, monkeypatch
):
    ladder = [(clip, 8, 640), ("timm:/nowhere", 8, 64), (timm_vit, 8, 64), (clip + "/", 8, 32)]
    monkeypatch.setattr(
        backbone_choice, "BACKBONES", [backbone_choice.Candidate(*c) for c in ladder]
    )
    monkeypatch.setattr(backbone_choice, "seconds_without_weights", lambda _, width, __: width)
    domainbed_csvpt.auto(data, tmp_path / "run", minutes=60)
    found = json.loads((tmp_path / "run/auto.json").read_text())
    assert found["backbone"] == timm_vit and "no text tower" in found["tried"][0]["skipped"]
    monkeypatch.setattr(backbone_choice, "seconds_to_encode", lambda _: 600)
    with pytest.raises(InputError, match=r"needs --minutes 4\d"):
        domainbed_csvpt.auto(data, tmp_path / "short", minutes=5)


@pytest.mark.parametrize(
    ("arguments", "message"),
    [
        (["--minutes", "nan"], "should be above 0"),
        (["--set", "patience=2"], "auto takes no setting patience"),
        (["--set", "lrr=2"], "did you mean 'lr'"),
        (["--set", 'class_words={"rde": "red"}'], "did you mean 'red'"),
        (["--set", "prompt_layers=9"], "prompt_layers"),
        (["--classes", "cat,,dog"], "each should be a name"),
        (["--classes", "Red"], "Red"),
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


def test_slow_files_are_read_only_when_their_turn_comes(auto, tmp_path, encoded, monkeypatch):
    """Each file takes a second of a pretend clock, and the run has two minutes."""
    data, decoded, decode = draw_dataset(tmp_path / "data", 50), [], pixels.open_image
    monkeypatch.setattr(pixels, "open_image", lambda *a: decoded.append(a[0]) or decode(*a))
    monkeypatch.setattr(backbone_choice, "_seconds_to_decode", lambda _: 1.0)
    monkeypatch.setattr(AutoOptions, "seconds_left", property(lambda _: 120 - len(decoded)))
    for module in (search, pixels):
        monkeypatch.setattr(module, "time", SimpleNamespace(monotonic=lambda: len(decoded)))
    found = auto(data, minutes=2)
    assert 60 <= found["images_used"] <= len(decoded) <= 120 and len({*decoded}) == len(decoded)


def test_a_bad_file_that_is_met_late_is_named_or_skipped(auto, own_data, monkeypatch):
    monkeypatch.setattr("domainbed_csvpt.automl.running._CHECKING_SHARE", 0)
    (own_data / "photo/red/bad.png").touch()
    with pytest.raises(InputError, match=r"bad\.png.*skip_unreadable"):
        auto(own_data)
    found = auto(own_data, skip_unreadable=True)
    assert found["images_used"] == 120 and "bad.png" in found["notes"][0]
    assert auto(own_data, skip_unreadable=True) == found


def test_with_the_hub_down_no_file_is_asked_for(data, tmp_path):
    class Down(BaseHTTPRequestHandler):
        def do_HEAD(self):
            asked.append(self.path)
            self.send_error(503)

        do_GET = do_HEAD

    asked = []
    with ThreadingHTTPServer(("127.0.0.1", 0), Down) as server:
        Thread(target=server.serve_forever, daemon=True).start()
        env = {"HF_ENDPOINT": f"http://127.0.0.1:{server.server_port}", "HF_HOME": tmp_path}
        env |= {"HF_HUB_CACHE": tmp_path, "HF_HUB_OFFLINE": 0}
        result = python(
            "-m", "domainbed_csvpt.cli", "auto", data, "--out", tmp_path / "run", env=env, status=2
        )
        server.shutdown()
    assert set(asked) == {"/"} and "the connection to huggingface.co" in result.stderr
