"""The text tower, class names as words, and ZeroShot."""

import gc
import json
import os
import weakref
from pathlib import Path

import open_clip
import pytest
import torch
from huggingface_hub import hf_hub_download
from safetensors.torch import load_file
from support import (
    CLASSES,
    needs_domainbed,
    read_records,
    save_clip,
    stock_train,
    tiny_clip,
)
from torch.nn import functional as F
from torch.testing import assert_close

from domainbed_csvpt import fit, load, words
from domainbed_csvpt.backbones import load_backbone, load_text_tower
from domainbed_csvpt.config import Settings, parse_settings
from domainbed_csvpt.errors import InputError
from domainbed_csvpt.methods import begin_method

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


@pytest.mark.parametrize(
    ("name", "cut"), [("clip", True), ("stand_in", True), ("bidirectional", False)]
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
    assert words.as_words(name) == read


def test_zero_shot_is_clips_own_rule_and_the_tower_is_dropped(clip, monkeypatch):
    towers = []

    def watched(name):
        towers.append(weakref.ref(tower := load_text_tower(name)))
        return tower

    monkeypatch.setattr(words, "load_text_tower", watched)
    given = {
        "templates": ["a {}", "the {} {x}"],
        "class_words": {"n01": "tench"},
        "precision": "fp32",
    }
    settings = Settings(backbone=clip, **given).for_algorithm("ZeroShot")
    method = begin_method("ZeroShot", load_backbone(clip), ["Alarm_Clock", "n01"], settings)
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
    model = fit(data, tmp_path, algorithm="ZeroShot", steps=2, **small)
    monkeypatch.setattr(words, "load_text_tower", None)
    words._text_head.cache_clear()
    x = torch.randn(2, 3, 32, 32)
    assert torch.equal(load(tmp_path)(x), model(x))
    assert_close(
        model.head.weight,
        words.sentence_embeddings(
            load_text_tower(small["backbone"]), CLASSES, Settings().templates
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
    assert parse_settings({"templates": "a {}, near"}, from_text=True).templates == ["a {}, near"]
    assert parse_settings({"templates": '["{}", "a {}"]'}, from_text=True).templates == [
        "{}",
        "a {}",
    ]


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


def test_the_stand_in_pairs_words_point_at_the_classifiers_own_rows(stand_in):
    rows = load_file(hf_hub_download("google/vit-base-patch16-224", "model.safetensors"))
    rows = F.normalize(rows["classifier.weight"], dim=1)
    tower = load_text_tower(stand_in)
    nearest = (tower.encode(["a photo of an elephant", "a photo of a guitar"]) @ rows.T).argmax(1)
    assert nearest[0] in (101, 385, 386) and nearest[1] in (402, 546)  # ImageNet's numbers
    with pytest.raises(InputError, match="can't tell"):
        words.check_distinct(tower, ["\U0001f415", "\U0001f408"])


@pytest.mark.skipif("CSVPT_TEST_DATA" not in os.environ, reason="CSVPT_TEST_DATA is not set")
def test_zero_shot_with_the_stand_in_pair_knows_real_photos(stand_in, tmp_path):
    for folder in Path(os.environ["CSVPT_TEST_DATA"], "PACS/photo").iterdir():
        (tmp_path / "data/photo" / folder.name).mkdir(parents=True)
        for image in sorted(folder.iterdir())[:3]:
            (tmp_path / "data/photo" / folder.name / image.name).symlink_to(image)
    settings = {"backbone": stand_in, "image_size": 128, "batch_size": 4}
    fit(tmp_path / "data", tmp_path / "run", algorithm="ZeroShot", steps=1, **settings)
    assert read_records(tmp_path / "run")[0]["env0_in_acc"] > 0.4  # chance is 0.14
