"""Unfamiliar images in `predict` and ONNX, 8-bit files, and what an exported folder holds."""

import json
import shutil
import signal
from importlib.util import find_spec

import numpy as np
import onnx
import onnxruntime
import pytest
import torch
import transformers
from PIL import Image
from safetensors.numpy import load_file
from support import ROOT, draw_dataset, python, save_timm
from torch.nn.functional import normalize

from domainbed_csvpt import auto, backbones, fit, load
from domainbed_csvpt.runs import export_int8
from domainbed_csvpt.runs.export_onnx import load_for_onnx, to_onnx


@pytest.fixture(scope="module")
def run(data, clip, tmp_path_factory):
    out = tmp_path_factory.mktemp("run")
    fit(data, out, algorithm="LogisticProbe", steps=1, backbone=clip, precision="fp32")
    return out


@pytest.fixture(scope="module")
def mixed(data, tmp_path_factory):
    """30 training images, and a black and a white frame."""
    folder = shutil.copytree(data / "art", tmp_path_factory.mktemp("mixed") / "images")
    for colour in ("black", "white"):
        Image.new("RGB", (40, 40), colour).save(folder / f"frame-{colour}.png")
    return folder


@pytest.fixture(scope="module")
def exported(run):
    return to_onnx(*load_for_onnx(run))


@pytest.fixture
def traced_once(exported, monkeypatch):
    """Saves the seconds that tracing the same model again would take."""
    fresh = onnx.load_from_string(exported[0].SerializeToString()), exported[1]
    monkeypatch.setattr("domainbed_csvpt.runs.export_onnx.to_onnx", lambda *_: fresh)


def run_onnx(model, paths):
    images = [Image.open(path).resize((32, 32), Image.Resampling.BILINEAR) for path in paths]
    pixels = np.stack(images).transpose(0, 3, 1, 2).astype(np.float32) / 255
    return onnxruntime.InferenceSession(model).run(["logits", "unfamiliarity"], {"images": pixels})


def test_unfamiliar_images_are_marked_and_on_request_get_no_label(csvpt, run, mixed):
    plain = [json.loads(line) for line in csvpt("predict", run, mixed, "--json").out.splitlines()]
    result = csvpt("predict", run, mixed, "--json", "--reject-unfamiliar")
    marked = [answer["path"] for answer in plain if answer["unfamiliar"]]
    assert any("frame-" in path for path in marked) and len(marked) < 8
    assert all(answer["label"] for answer in plain)
    expected = [answer | ({"label": None} if answer["unfamiliar"] else {}) for answer in plain]
    assert [json.loads(line) for line in result.out.splitlines()] == expected
    assert f"{len(marked)} of 32 images are unfamiliar" in result.err
    assert load(run).classify(mixed, reject_unfamiliar=True) == expected


def test_without_sound_statistics_nothing_is_rejected_or_exported(csvpt, run, mixed, tmp_path):
    copy = shutil.copytree(run, tmp_path / "run")
    (copy / "statistics.safetensors").write_bytes(b"damaged")
    for out in ("model.onnx", "folder"):
        assert "is damaged" in csvpt("export", copy, "--out", tmp_path / out, status=2).err
    assert list(tmp_path.iterdir()) == [copy]
    (copy / "statistics.safetensors").unlink()
    refusal = csvpt("predict", copy, mixed, "--csv", "--reject-unfamiliar", status=2)
    assert "no statistics.safetensors" in refusal.err and not refusal.out
    assert {answer["unfamiliar"] for answer in load(copy).classify(mixed)} == {None}


def test_the_onnx_file_gives_the_score_that_predict_does(run, mixed, exported):
    answers = load(run).classify(mixed)
    _, scores = run_onnx(exported[0].SerializeToString(), [answer["path"] for answer in answers])
    assert scores == pytest.approx(
        [answer["unfamiliarity"] for answer in answers], rel=1e-2, abs=1e-3
    )
    metadata = {entry.key: entry.value for entry in exported[0].metadata_props}
    flags = scores > float(metadata["unfamiliar_above"])
    assert flags.tolist() == [answer["unfamiliar"] for answer in answers]


def test_an_8_bit_file_keeps_the_labels(csvpt, run, data, tmp_path, exported, traced_once):
    out = csvpt("export", run, "--out", tmp_path / "small.onnx", "--int8", data).out
    model = load(run)
    answers = model.classify(data)
    paths = [answer["path"] for answer in answers]
    batches = [run_onnx(tmp_path / "small.onnx", paths[i : i + 16]) for i in range(0, 120, 16)]
    labels = np.concatenate([logits.argmax(1) for logits, _ in batches])
    share = np.mean([model.classes[i] == a["label"] for i, a in zip(labels, answers, strict=True)])
    assert share >= 0.98 and f"agreement  {share:.1%} of labels" in out and "120 images" in out
    assert (tmp_path / "small.onnx").stat().st_size < 0.8 * exported[0].ByteSize()
    metadata = onnxruntime.InferenceSession(tmp_path / "small.onnx").get_modelmeta()
    assert json.loads(metadata.custom_metadata_map["classes"]) == model.classes
    assert list(tmp_path.iterdir()) == [tmp_path / "small.onnx"]


def test_each_8_bit_scheme_is_close_to_the_float_model(data, exported):
    proto, paths = onnx.load_from_string(exported[0].SerializeToString()), [*data.glob("art/*/*")]
    expected, _ = run_onnx(proto.SerializeToString(), paths)
    errors = {
        scheme: np.abs(run_onnx(model.SerializeToString(), paths)[0] - expected).mean()
        for scheme, model in export_int8._candidates(proto, export_int8._token_layers(proto))
    }
    assert (
        0 < errors["weights-only"] < errors["blockwise"] < errors["dynamic"] < expected.std() / 10
    )


def test_too_little_agreement_is_refused(csvpt, run, data, tmp_path, monkeypatch, traced_once):
    def with_negated_head(proto, _):
        for tensor in proto.graph.initializer:
            if tensor.name.endswith("head.weight"):
                values = -onnx.numpy_helper.to_array(tensor)
                tensor.CopyFrom(onnx.numpy_helper.from_array(values, tensor.name))
        yield "wrong", proto

    monkeypatch.setattr(export_int8, "_candidates", with_negated_head)
    refusal = csvpt("export", run, "--out", tmp_path / "a.onnx", "--int8", data, status=2).err
    assert "under 98%" in refusal and not any(tmp_path.iterdir())


def test_images_that_cannot_check_an_8_bit_file_are_refused(csvpt, run, own_data, tmp_path):
    (tmp_path / "empty").mkdir()
    (own_data / "art/red/bad.png").touch()
    for images, out, cause in (
        (tmp_path / "empty", "a.onnx", "holds no images"),
        (own_data / "photo/red", "a.onnx", "at least 20 images"),
        (own_data, "a.onnx", "bad.png"),
        (own_data / "photo", "folder", "should end in .onnx"),
    ):
        refusal = csvpt("export", run, "--out", tmp_path / out, "--int8", images, status=2).err
        assert cause in refusal and refusal.count("\n") == 1 and not (tmp_path / out).exists()


def test_an_exported_folder_has_no_picture_and_no_path(csvpt, tmp_path):
    home = tmp_path / "my secret home"
    data, backbone = draw_dataset(home / "photos"), save_timm(home / "weights")
    (data / "art/red/secret.png").touch()
    config = json.loads((home / "weights/config.json").read_text())
    (home / "weights/config.json").write_text(json.dumps(config | {"origin": str(home)}))
    expected = auto(data, home / "run", minutes=0.05, backbone=backbone, skip_unreadable=True)
    assert all(
        b"secret" in (home / "run" / name).read_bytes() for name in ("auto.json", "card.html")
    )
    csvpt("export", home / "run", "--out", out := tmp_path / "out")
    for path in filter(lambda path: path.is_file(), out.rglob("*")):
        for trace in (b"secret", str(tmp_path).encode(), b"data:image"):
            assert trace not in path.read_bytes(), path
    assert "Model card" in (out / "card.html").read_text()
    images = data / "photo"
    assert load(out).classify(images, reject_unfamiliar=True) == expected.classify(
        images, reject_unfamiliar=True
    )
    fresh = draw_dataset(tmp_path / "fresh", seed=1)
    assert (
        csvpt("evaluate", out, fresh / "art").out
        == csvpt("evaluate", home / "run", fresh / "art").out
    )
    shutil.rmtree(data / "art")
    assert "trained or adapted on all" in csvpt("evaluate", out, data, status=2).err


def test_the_card_of_an_older_run_loses_its_pictures(csvpt, tmp_path, monkeypatch):
    monkeypatch.chdir(ROOT / "tests/fixtures/format-1")
    csvpt("export", "runs-98c3f22/auto/finished", "--out", tmp_path / "out")
    card = (tmp_path / "out/card.html").read_text()
    assert "88.9%" in card and "data:image" not in card and ".bmp" not in card


def test_by_default_no_export_holds_the_features_of_an_image(
    csvpt, run, data, fresh, exported, tmp_path
):
    load(run).adapt(fresh / "art").save(adapted := tmp_path / "adapted")
    own = normalize(load(run).embed([data, fresh / "art"])).numpy()

    def nearest(arrays):
        rows = [
            a.astype(float) for x in arrays if x.ndim == 2 for a in (x, x.T) if a.shape[1] == 24
        ]
        return (own @ normalize(torch.tensor(np.vstack(rows))).numpy().T).max()

    def stored(folder):
        return [x for path in folder.glob("*.safetensors") for x in load_file(path).values()]

    csvpt("export", adapted, "--out", plain := tmp_path / "plain")
    csvpt("export", adapted, "--out", whole := tmp_path / "whole", "--with-features")
    weights = map(onnx.numpy_helper.to_array, exported[0].graph.initializer)
    assert max(nearest(stored(plain)), nearest(weights)) < 0.99999 < nearest(stored(whole))
    assert not (plain / "seen.safetensors").exists()
    assert load(plain).classify(fresh) == load(adapted).classify(fresh)
    assert load(plain).check(fresh) == load(adapted).check(fresh)
    words = "--out", tmp_path / "again", "--unlabelled", fresh
    assert "--with-features" in csvpt("adapt", plain, *words, status=2).err
    csvpt("adapt", whole, *words)


@pytest.mark.parametrize("name", ["clip-b32", "siglip-b16", "hf:folder", "timm:folder"])
def test_every_kind_of_backbone_name_is_exported(
    name, csvpt, data, clip, timm_vit, tmp_path, monkeypatch
):
    """A short name stands for a tiny local model here."""
    tiny = {"clip-b32": clip, "timm:folder": timm_vit}.get(name) or save_vit(tmp_path / "vit")
    monkeypatch.setitem(backbones._SHORT_FORMS, name, tiny)
    given = {"backbone": tiny if "folder" in name else name, "algorithm": "LogisticProbe"}
    model = fit(data, tmp_path / "run", **given)
    csvpt("export", tmp_path / "run", "--out", tmp_path / "out")
    monkeypatch.undo()
    assert load(tmp_path / "out").classify(data / "art") == model.classify(data / "art")


def save_vit(folder):
    sizes = {"hidden_size": 32, "num_hidden_layers": 2, "num_attention_heads": 2}
    config = transformers.ViTConfig(image_size=32, patch_size=8, intermediate_size=64, **sizes)
    transformers.ViTModel(config).save_pretrained(folder)
    (folder / "preprocessor_config.json").write_text(
        json.dumps({"image_mean": [0.5] * 3, "image_std": [0.5] * 3, "size": 32})
    )
    return f"hf:{folder}"


def test_export_overwrites_nothing_and_ships_no_unfinished_run(csvpt, run, tmp_path, monkeypatch):
    (tmp_path / "a.onnx").write_text("mine")
    assert "exists already" in csvpt("export", run, "--out", tmp_path / "a.onnx", status=2).err
    assert (tmp_path / "a.onnx").read_text() == "mine"
    monkeypatch.chdir(ROOT / "tests/fixtures/format-1")
    (shutil.copytree("runs-98c3f22/auto/finished", tmp_path / "run") / "done").unlink()
    for out in ("b.onnx", "folder"):
        assert (
            "unfinished" in csvpt("export", tmp_path / "run", "--out", tmp_path / out, status=2).err
        )


def test_sigterm_leaves_nothing_behind(csvpt, run, tmp_path, monkeypatch):
    target = "domainbed_csvpt.runs.export_folder.write_model"
    monkeypatch.setattr(target, lambda *_, **__: signal.raise_signal(signal.SIGTERM))
    csvpt("export", run, "--out", tmp_path / "out", status=128 + signal.SIGTERM)
    assert not any(tmp_path.iterdir()) and signal.getsignal(signal.SIGTERM) == signal.SIG_DFL


def test_8_bits_are_not_checked_on_copies_blank_frames_or_one_label(
    csvpt, run, data, tmp_path, traced_once
):
    (site := tmp_path / "site").mkdir()
    for number, pixels in enumerate(
        np.random.default_rng(0).integers(0, 5, (25, 40, 40, 3), np.uint8)
    ):
        Image.fromarray(pixels).save(site / f"black-{number}.png")
        Image.open(data / "art/red/0.png").save(site / f"again-{number}.jpg", quality=75 + number)
    words = "export", run, "--out", tmp_path / "a.onnx", "--int8"
    assert "without copies and blank frames" in csvpt(*words, site, status=2).err
    (site := tmp_path / "red").mkdir()
    for number, answer in enumerate(load(run).classify(data)):
        if answer["label"] == "red":
            shutil.copy(answer["path"], site / f"red-{number}.png")
    assert "one label" in csvpt(*words, site, status=2).err


def test_opencv_runs_the_file_and_predict_gives_its_answers(csvpt, data, timm_vit, tmp_path):
    """The backbone has the exact GELU, and was trained in 16 bits."""
    fit(data, run := tmp_path / "run", backbone=timm_vit, steps=2, precision="bf16")
    csvpt("export", run, "--out", file := tmp_path / "a.onnx")
    answers = [*map(json.loads, csvpt("predict", run, data / "art", "--json").out.splitlines())]
    logits, _ = run_onnx(file, [answer["path"] for answer in answers])
    ours = np.log([[*answer["probabilities"].values()] for answer in answers])
    np.testing.assert_allclose(ours - ours[:, :1], logits - logits[:, :1], atol=2e-6)
    if not find_spec("cv2"):
        pytest.skip("it needs opencv-python-headless 5.1 or later")
    code = """
import sys, cv2, numpy, onnxruntime
x = numpy.random.default_rng(0).random((2, 3, 32, 32), "f4")
(net := cv2.dnn.readNetFromONNX(sys.argv[1])).setInput(x)
[expected] = onnxruntime.InferenceSession(sys.argv[1]).run(["logits"], {"images": x})
assert abs(net.forward("logits") - expected).max() < 1e-5 < abs(expected).max()
"""
    python("-c", code, file)
