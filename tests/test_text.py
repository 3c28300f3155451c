"""The text tower, class names as words, and ZeroShot."""

import gc
import json
import os
import weakref
from pathlib import Path

import open_clip
import pytest
import torch
from safetensors.torch import save_file
from support import (
    CLASSES,
    clip_config,
    configured,
    draw_dataset,
    fit_any,
    needs_domainbed,
    new_method,
    read_records,
    save_clip,
    stock_train,
    tiny_clip,
)
from torch.nn import functional as F
from torch.testing import assert_close
from transformers import AutoTokenizer

from domainbed_csvpt import fit, load
from domainbed_csvpt.backbones import load_text_tower
from domainbed_csvpt.errors import InputError
from domainbed_csvpt.methods.settings import typed
from domainbed_csvpt.model import class_text

TEXTS = ["a dog", "an alarm clock on a table, at night!", "x"]


def library(name):
    """open_clip's own encoding, at the full context length."""
    place = name.replace("open_clip:", "local-dir:")
    model, tokenizer = open_clip.create_model(place).eval(), open_clip.get_tokenizer(place)
    return torch.no_grad()(lambda texts: model.encode_text(tokenizer(texts), normalize=True))


@pytest.fixture(scope="module")
def bidirectional(tmp_path_factory):
    """As SigLIP's: padding is attended to, and the last position is read."""
    text = {"no_causal_mask": True, "pool_type": "last"}
    return save_clip(tmp_path_factory.mktemp("bidirectional"), text=text)


@pytest.fixture(scope="module")
def sentence_encoder(tmp_path_factory):
    """open_clip's wrapper of a Hugging Face text model."""
    folder, name = tmp_path_factory.mktemp("minilm"), "sentence-transformers/all-MiniLM-L6-v2"
    text = {"hf_model_name": name, "hf_tokenizer_name": name, "hf_pooler_type": "mean_pooler"}
    config = clip_config() | {"text_cfg": text}
    state = open_clip.CustomTextCLIP(**config).state_dict()
    save_file(state, folder / "open_clip_model.safetensors")
    AutoTokenizer.from_pretrained(name).save_pretrained(folder)
    (folder / "open_clip_config.json").write_text(json.dumps({"model_cfg": config}))
    return f"open_clip:{folder}"


@pytest.mark.parametrize(
    ("name", "cut"), [("clip", True), ("sentence_encoder", True), ("bidirectional", False)]
)
def test_texts_and_prompts_of_real_words_equal_open_clips_own(name, cut, request):
    name = request.getfixturevalue(name)
    tower, expected = load_text_tower(name), library(name)
    assert (tower.tokenize(TEXTS).shape[1] < 16) == cut
    assert_close(tower.encode(TEXTS), expected(TEXTS), atol=2e-6, rtol=0)
    context = tower.vectors("a blurry photo of")
    prompted = tower.embed(tower.tokenize(TEXTS, len(context)), context.expand(3, -1, -1))
    assert_close(prompted, expected([f"a blurry photo of {t}" for t in TEXTS]), atol=2e-6, rtol=0)
    assert not torch.allclose(prompted, tower.encode(TEXTS), atol=1e-3)


@pytest.mark.parametrize(
    ("name", "read"),
    [
        ("Alarm_Clock", "alarm clock"),
        ("AlarmClock", "alarm clock"),
        (" The_Eiffel__Tower", "the eiffel tower"),
        ("t-shirt", "t-shirt"),
        ("TV", "tv"),
        ("cafe\u0301", "caf\u00e9"),
    ],
)
def test_a_folder_name_reads_as_words(name, read):
    assert class_text.as_words(name) == read


def test_zero_shot_is_clips_own_rule_and_the_tower_is_dropped(clip, monkeypatch):
    towers = []

    def watched(name):
        towers.append(weakref.ref(tower := load_text_tower(name)))
        return tower

    monkeypatch.setattr(class_text, "load_text_tower", watched)
    given = {
        "templates": ["a {}", "the {} {x}"],
        "class_words": {"n01": "tench"},
        "precision": "fp32",
    }
    method = new_method("ZeroShot", clip, ["Alarm_Clock", "n01"], **given)
    gc.collect()
    assert [tower() for tower in towers] == [None]

    encode, x = library(clip), torch.randn(4, 3, 32, 32)
    rows = torch.stack(
        [encode([f"a {w}", f"the {w} {{x}}"]).mean(0) for w in ("alarm clock", "tench")]
    )
    cosines = F.cosine_similarity(method.model.features(x)[:, None], rows, dim=2)
    expected = tiny_clip().logit_scale.exp() * cosines
    method.update([(x, torch.tensor([0, 1, 0, 1]))])
    assert_close(method.predict(x), expected, atol=1e-4, rtol=0)


def test_a_stored_model_predicts_without_the_text_tower(data, small, tmp_path, monkeypatch):
    model = fit_any(data, tmp_path, algorithm="ZeroShot", steps=2, **small)
    monkeypatch.setattr(class_text, "load_text_tower", None)
    class_text._text_head.cache_clear()
    x = torch.randn(2, 3, 32, 32)
    assert torch.equal(load(tmp_path)(x), model(x))
    assert_close(
        model.head.weight,
        class_text.sentence_embeddings(
            load_text_tower(small["backbone"]), CLASSES, configured().templates
        ),
    )


@pytest.mark.parametrize(
    ("given", "message"),
    [
        ('class_words={"rde": "x"}', "did you mean 'red'"),
        ('class_words={"red": "Blue"}', "can't tell 'blue' from 'Blue'"),
        ('class_words={"red": " "}', "setting class_words"),
        ("class_words={\u201cred\u201d: 1}", "straight double quotes"),
        ("templates=a photo", "where the class goes"),
        ("templates=" + "very " * 40 + "{}", "too long"),
        ("backbone=TIMM", "has no text tower"),
    ],
)
def test_words_that_cant_be_read_stop_a_run_before_it_begins(
    given, message, csvpt, data, clip, timm_vit, tmp_path
):
    backbone = [] if given.startswith("backbone") else ["--set", f"backbone={clip}"]
    arguments = "--algorithm", "ZeroShot", *backbone, "--set", given.replace("TIMM", timm_vit)
    assert message in csvpt("fit", data, "--out", tmp_path / "run", *arguments, status=2).err
    assert not (tmp_path / "run").exists()


def test_a_command_line_spells_templates_as_one_sentence_or_as_json():
    assert typed({"templates": "a {}, near"}) == {"templates": ["a {}, near"]}
    assert typed({"templates": '["{}", "a {}"]'}) == {"templates": ["{}", "a {}"]}


@needs_domainbed
def test_stock_train_gives_zero_shot_the_class_names_and_one_step(data, clip, tmp_path):
    given = json.dumps({"backbone": clip, "batch_size": 4, "templates": ["a {}"]})
    stock_train(
        *("--algorithm", "ZeroShot", "--dataset", "PACS", "--data_dir", data.parent),
        *("--hparams", given, "--output_dir", tmp_path),
    )
    assert [record["step"] for record in read_records(tmp_path)] == [0]
    assert_close(load(tmp_path).head.weight, library(clip)([f"a {name}" for name in CLASSES]))


@needs_domainbed
def test_zero_shot_refuses_a_dataset_that_does_not_name_its_classes(clip):
    from domainbed import datasets, hparams_registry

    class Unnamed(datasets.Debug28):
        def __init__(self, root, test_envs, hparams):
            datasets.Debug28.__init__(self, root, test_envs, {})

    hparams = hparams_registry.default_hparams("ZeroShot", "PACS") | {"backbone": clip}
    with pytest.raises(InputError, match="does not name its classes"):
        Unnamed("", [0], hparams)
    assert len(Unnamed("", [0], hparams | {"class_names": ["cat", "dog"]})) == 3


@pytest.mark.parametrize(
    ("classes", "codes"),
    [
        (["n01443537", "n02084071"], 2),
        (["cls_07", "Class 8", "label-a", "0003", "c07", "9f86d081a2", "dog"], 6),
        (["defect_1", "defect_2", "defect_10"], 3),
        (["mp3_player", "4x4", "R2D2", "F16", "A320", "001.Black_Tern", "\u732b", "id card"], 0),
        (["speed limit 30", "speed limit 50"], 0),
        (["A", "B", "classroom", "deadbeef"], 0),
    ],
)
def test_codes_are_told_from_words(classes, codes):
    assert class_text.coded_classes(classes, configured()) == classes[:codes]


def test_codes_refuse_a_text_head_that_was_asked_for_and_else_get_another(csvpt, clip, tmp_path):
    data = draw_dataset(tmp_path / "data", domains=["a", "b"])
    for folder in data.glob("*/*"):
        folder.rename(folder.with_name(f"n0{CLASSES.index(folder.name)}443537"))

    def run(command, algorithm, *given, status=0):
        length = "--steps" if command == "fit" else "--rounds"
        given = [word for g in (f"backbone={clip}", *given) for word in ("--set", g)]
        out = tmp_path / str(len(list(tmp_path.iterdir())))
        arguments = command, data, "--out", out, "--algorithm", algorithm, length, 1, *given
        result = csvpt(*arguments, status=status)
        return result.err if status else load(out).state_dict()

    partly = 'class_words={"n00443537": "blue"}'
    for asked in (
        ("fit", "ZeroShot"),
        ("fit", "CSVPTPlus", "head_start=text"),
        ("fit", "CSVPTPlus", partly),
        ("federate", "ZeroShot"),
        ("federate", "PromptFL"),
    ):
        message = run(*asked, status=2)
        assert "n01443537, n02443537 are codes" in message and "class_words" in message
    assert run("fit", "CSVPTPlus")["head.scale"] != tiny_clip().logit_scale.exp()
    assert "head.bias" in run("federate", "CSVPTPlus")
    run("fit", "ZeroShot", partly[:-1] + ', "n01443537": "green", "n02443537": "red"}')


@pytest.mark.skipif("CSVPT_TEST_DATA" not in os.environ, reason="CSVPT_TEST_DATA is not set")
def test_zero_shot_with_siglip_knows_real_photos(tmp_path):
    for folder in Path(os.environ["CSVPT_TEST_DATA"], "PACS/photo").iterdir():
        (tmp_path / "data/photo" / folder.name).mkdir(parents=True)
        for image in sorted(folder.iterdir())[:3]:
            (tmp_path / "data/photo" / folder.name / image.name).symlink_to(image)
    settings = {"backbone": "siglip-b16", "templates": ["a photo of a {}."], "batch_size": 4}
    fit(tmp_path / "data", tmp_path / "run", algorithm="ZeroShot", steps=1, **settings)
    assert read_records(tmp_path / "run")[0]["env0_in_acc"] > 0.9  # chance is 0.14
