"""What comes after training: `fit`'s summary, `predict` at scale, and `export`."""

import csv
import io
import json
import os
import re
import shutil
import sys
from unicodedata import normalize
from xml.etree import ElementTree

import numpy as np
import onnxruntime
import pytest
import torch
from hypothesis import given
from hypothesis import strategies as st
from support import IMAGENET, configured, draw_dataset, outcomes
from torchvision.transforms import functional as TF

from domainbed_csvpt import fit
from domainbed_csvpt.errors import InputError
from domainbed_csvpt.methods.registry import find_method
from domainbed_csvpt.methods.settings import typed
from domainbed_csvpt.model import predicting

NAMES = ["<b>", "=1+1", "a_b&c \u72ac"]


@pytest.fixture(scope="module")
def odd(clip, tmp_path_factory):
    """A run on two domains, with names that other programs would act on."""
    folder = tmp_path_factory.mktemp("odd")
    data = draw_dataset(folder / "data", domains=[normalize("NFD", "\u00e9t\u00e9"), "x; y"])
    for domain in data.iterdir():
        for old, new in zip(sorted(domain.iterdir()), NAMES, strict=True):
            old.rename(domain / new)
    fit(data, folder / "run", backbone=clip, steps=9, lr=0.05, test_domain="\u00e9t\u00e9")
    return folder


def test_fit_ends_with_accuracy_by_class_and_a_confusion_matrix(odd, csvpt, clip):
    out = csvpt(
        *("fit", odd / "data", "--out", odd / "run", "--test-domain", "\u00e9t\u00e9"),
        *("--steps", 9, "--set", f"backbone={clip}", "--set", "lr=0.05"),
    ).out
    test, _ = json.loads((odd / "run/confusion.json").read_text()).values()
    for i, name in enumerate(NAMES):
        assert re.search(rf"^{re.escape(name)} +{test[i][i] / sum(test[i]):.0%} of", out, re.M)
    shown = [element.text for element in ElementTree.parse(odd / "run/confusion.svg").iter()]
    assert [shown.count(name) for name in NAMES] == [4, 4, 4]  # two axes of two matrices


def test_report_reads_a_run_of_fit(odd, csvpt):
    line = json.loads(csvpt("report", odd / "run", "--json").out.splitlines()[0])
    test, _ = json.loads((odd / "run/confusion.json").read_text()).values()
    assert line["accuracy"] == pytest.approx(np.trace(test) / np.sum(test))
    assert line["chosen"][0]["step"] == line["chosen"][0]["stored_step"]


def test_a_csv_trains_the_model_that_its_folder_does(data, small, tmp_path):
    rows = [f"{path},{path.parent.name},{path.parent.parent.name}" for path in data.rglob("*.png")]
    (tmp_path / "list.csv").write_text("\n".join(["path,label,domain", *rows]))
    for source, run in ((data, "a"), (tmp_path / "list.csv", "b")):
        fit(source, tmp_path / run, steps=3, **small)
    assert [r["loss"] for r in outcomes(tmp_path / "a")] == [
        r["loss"] for r in outcomes(tmp_path / "b")
    ]


def test_fit_says_what_is_lacking(own_data, small, tmp_path, capsys):
    shutil.rmtree(own_data / "art/red")
    fit(own_data, tmp_path / "run", steps=1, **small)
    assert "art has no images of red" in capsys.readouterr().err


def test_predicts_csv_holds_no_formula_and_loses_no_file(odd, csvpt, tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    names = ['+a,\n"b.png', os.fsdecode(b"caf\xe9.png")]
    for name in names:
        shutil.copy(odd / "data/x; y/=1+1/0.png", name)
    (tmp_path / "bad.png").touch()
    result = csvpt("predict", odd / "run", ".", *names, odd / "data", "--csv", status=2)
    header, *rows = csv.reader(io.StringIO(result.out))
    assert header == ["path", "label", "probability", *(f"p({name})" for name in NAMES)]
    assert len(rows) == 64 and rows[2][0] == "'" + names[0]
    assert {row[1] for row in rows} == {"<b>", "'=1+1", NAMES[2]}
    assert all(sum(map(float, row[3:])) == pytest.approx(1, abs=1e-5) for row in rows)
    assert "bad.png" in result.err and "1 of 65 images" in result.err


def test_predict_prints_as_it_reads(odd, csvpt, monkeypatch):
    listed, at_each_line = [], []
    image = str(odd / "data/x; y/<b>/0.png")
    monkeypatch.setattr(
        predicting, "find_images", lambda _: (listed.append(n) or image for n in range(300))
    )
    monkeypatch.setattr(
        "domainbed_csvpt.cli.predict._writer",
        lambda *_: lambda *_: at_each_line.append(len(listed)),
    )
    csvpt("predict", odd / "run", odd)
    assert len(at_each_line) == 300
    assert max(count - line for line, count in enumerate(at_each_line)) == 64


@pytest.mark.parametrize(
    ("algorithm", "source"), [("CSVPT", "clip"), ("SVPTShallow", "timm_vit"), ("MIRO", "clip")]
)
def test_onnxruntime_agrees_with_pytorch_at_any_batch_size(
    algorithm, source, odd, csvpt, request, tmp_path
):
    given = {"backbone": request.getfixturevalue(source), "image_size": 24, "precision": "fp32"}
    model = fit(odd / "data", tmp_path / "run", algorithm=algorithm, steps=9, lr=0.02, **given)
    csvpt("export", tmp_path / "run", "--out", tmp_path / "model.onnx")
    assert sorted(path.name for path in tmp_path.iterdir()) == ["model.onnx", "run"]
    assert b"site-packages" not in (tmp_path / "model.onnx").read_bytes()
    session = onnxruntime.InferenceSession(tmp_path / "model.onnx")
    assert json.loads(session.get_modelmeta().custom_metadata_map["classes"]) == NAMES
    for batch in (1, 7):
        images = torch.rand(batch, 3, 24, 24) * torch.rand(batch, 3, 1, 1)
        expected = model(TF.normalize(images, *IMAGENET)).detach().numpy()
        [logits] = session.run(["logits"], {"images": images.numpy()})
        np.testing.assert_allclose(logits, expected, atol=1e-4, rtol=0)
    assert np.ptp(expected, axis=0).max() > 1e-2


def test_export_refuses_at_once_what_it_could_not_finish(odd, csvpt, tmp_path, monkeypatch):
    for out, message in ((odd / "run/model.json", "end in .onnx"), (odd / "a/b.onnx", "no folder")):
        assert message in csvpt("export", odd / "run", "--out", out, status=2).err
    monkeypatch.setitem(sys.modules, "onnxscript", None)
    result = csvpt("export", odd / "run", "--out", tmp_path / "a.onnx", status=2)
    assert 'pip install ".[onnx]"' in result.err


@given(
    key=st.sampled_from([*find_method("CSVPT").Settings.model_fields, "rl", ""]),
    value=st.none() | st.booleans() | st.integers() | st.floats() | st.text() | st.lists(st.none()),
)
def test_a_setting_is_kept_as_given_or_refused_by_name(key, value):
    try:
        kept = getattr(configured(**{key: value}), key)
    except InputError as error:
        assert f"setting {key} " in str(error) or f"setting {key!r}" in str(error)
    else:
        assert kept == pytest.approx(value) and isinstance(kept, bool) == isinstance(value, bool)
        if value is not None:
            assert getattr(configured(**typed({key: str(value)})), key) == kept
