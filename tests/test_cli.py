import json
import re
import shutil
import sys
from pathlib import Path

import pytest
import torch
from PIL import Image
from support import CLASSES, DOMAINBED, IMAGENET, needs_domainbed, python, read_records
from torchvision.transforms import functional as TF

from domainbed_csvpt import fit, load
from domainbed_csvpt.automl import prompts
from domainbed_csvpt.cli import demo
from domainbed_csvpt.cli.commands import app


@pytest.fixture(scope="module")
def run(data, clip, tmp_path_factory):
    folder = tmp_path_factory.mktemp("run")
    fit(data, folder, backbone=clip, steps=10, lr=0.02, precision="fp32")
    return folder


@pytest.mark.parametrize(
    "command", [command.callback.__name__ for command in app.registered_commands]
)
def test_help_has_an_example(command, csvpt):
    assert f"Example: csvpt {command}" in csvpt(command, "--help").out


def test_the_installed_command_gives_help_without_importing_torch():
    result = python("-X", "importtime", Path(sys.executable).with_name("csvpt"), "--help")
    assert "predict" in result.stdout and "typer" in result.stderr and "torch" not in result.stderr


def test_fit_puts_progress_on_stderr_and_results_on_stdout(
    csvpt, data, clip, tmp_path, monkeypatch
):
    monkeypatch.setattr("domainbed_csvpt.display._LOG_SECONDS", 0)  # a log gets a bar a minute
    result = csvpt(
        *("fit", data, "--out", tmp_path, "--test-domain", "sketch", "--algorithm", "VPT"),
        *("--steps", 3, "--set", f"backbone={clip}", "--set", "lr=1e-2"),
        *("--set", "data_augmentation=False", "--set", "compile=false", "--set", "n_prompts = 2"),
    )
    assert "3/3" in result.err and "3/3" not in result.out
    step = json.loads((tmp_path / "model.json").read_text())["step"]
    [record] = [record for record in read_records(tmp_path) if record["step"] == step]
    assert re.search(rf"sketch +{record['env3_in_acc']:.1%}", result.out)
    given = {"lr": 0.01, "data_augmentation": False, "compile": False, "n_prompts": 2}
    assert record["hparams"].items() >= (given | {"batch_size": 16, "total_steps": 3}).items()


@pytest.mark.parametrize(
    ("arguments", "message"),
    [
        (["--set", "n_promts=3"], "did you mean 'n_prompts'"),
        (["--set", "lr=fast"], "setting lr is 'fast'"),
        (["--set", "lr=nan"], "finite"),
        (["--set", "lr=0,001"], "setting lr is '0,001'"),
        (["--set", "lr"], "KEY=VALUE"),
        (["--set", "lr=1", "--set", "lr=2"], "twice"),
        (["--set", "precision=fp8"], "'auto', 'fp32', 'bf16' or 'fp16'"),
        (["--set", "batch_size=25"], "set batch_size to 24 or less"),
        (["--set", "total_steps=9"], "total_steps is 9"),
        (["--set", "reference=true", "--set", "compile=true"], "never compiled"),
        (["--algorithm", "csvpt"], "did you mean 'CSVPT'"),
        (["--test-domain", "moon"], "choose from art, cartoon, photo, sketch"),
        (["--steps", "0"], "steps is 0"),
        (["--steps", "many"], "--steps"),
        (["--seed", "-1"], "seed is -1"),
        (["--epochs", "3"], "--epochs"),
    ],
)
def test_a_mistake_is_one_line_and_status_2(arguments, message, csvpt, data, clip, tmp_path):
    out = tmp_path / "run"
    result = csvpt("fit", data, "--out", out, "--set", f"backbone={clip}", *arguments, status=2)
    [line] = result.err.splitlines()
    assert message in line and not result.out and not out.exists()


def test_a_failed_run_is_status_1(csvpt, data, clip, tmp_path):
    settings = ("--set", f"backbone={clip}", "--set", "lr=1e38")
    assert "not finite" in csvpt("fit", data, "--out", tmp_path, *settings, status=1).err


def test_predict_gives_the_models_probabilities(csvpt, run, data):
    single = data / "photo/red/0.png"
    lines = csvpt("predict", run, single, data, "--json").out.splitlines()
    found = [json.loads(line) for line in lines]
    assert [row["path"] for row in found] == [str(single), *sorted(map(str, data.rglob("*.png")))]
    model = load(run)
    for row in found[::10]:
        image = Image.open(row["path"]).resize((32, 32), Image.Resampling.BILINEAR)
        with torch.no_grad():
            expected = model(TF.normalize(TF.to_tensor(image), *IMAGENET)[None])[0].softmax(0)
        by_class = dict(zip(CLASSES, expected.tolist(), strict=True))
        assert row["probabilities"] == pytest.approx(by_class, abs=1e-5)
        assert row["label"] == CLASSES[expected.argmax()]
    assert csvpt("predict", run, single).out.split("\t")[:2] == [str(single), found[0]["label"]]


def test_predict_names_a_bad_image_and_keeps_the_rest(csvpt, run, data, tmp_path):
    shutil.copy(data / "art/red/0.png", tmp_path / "good.png")
    (tmp_path / "bad.png").write_text("no image")
    result = csvpt("predict", run, tmp_path, status=2)
    assert "good.png" in result.out and "bad.png" in result.err
    assert "no image or folder" in csvpt("predict", run, tmp_path / "absent", status=2).err


@needs_domainbed
def test_doctor_reports_the_hook_domainbed_weights_device_and_data(csvpt, own_data, clip):
    shutil.rmtree(own_data / "art" / "red")
    out = csvpt("doctor", own_data, "--set", f"backbone={clip}", "--set", "precision=fp16").out
    assert re.search(r"^hook +active$", out, re.M)
    assert f"{DOMAINBED}, with CSVPT, " in out
    assert "loads: 3 layers of width 32" in out
    assert re.search(r"^device +(cpu|cuda|mps).*\nprecision +fp16$", out, re.M)
    assert "domain art has no images of red" in out


def test_doctor_reports_what_is_amiss(tmp_path):
    env = {"CSVPT_DISABLE": 1, "PYTHONPATH": "", "DOMAINBED": tmp_path}
    env |= {"HF_HUB_OFFLINE": 1, "HF_HUB_CACHE": tmp_path}
    out = python("-m", "domainbed_csvpt.cli", "doctor", env=env).stdout
    assert re.search(r"not active.*\nDomainBed +not found.*\nweights +PROBLEM.*clip-b16", out)


@pytest.mark.parametrize(("own", "left_out"), [(False, "striped"), (True, "sketch")])
def test_the_demo_prints_both_accuracies(own, left_out, csvpt, data, clip, monkeypatch, tmp_path):
    for name, value in (("_BACKBONE", clip), ("_IMAGE_SIZE", 32), ("_STEPS", 3)):
        monkeypatch.setattr(demo, name, value)
    monkeypatch.setattr(prompts, "_MOST_STEPS", 2)
    out = csvpt("demo", "--card", tmp_path / "card.html", *(["--data", data] if own else [])).out
    assert out.endswith("card.html\n") and "Model card" in (tmp_path / "card.html").read_text()
    assert re.findall(rf"^(\w+) +[\d.]+% on {left_out}", out, re.M) == ["LinearProbe", "CSVPT"]
