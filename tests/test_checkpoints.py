"""Checkpoints as people save and edit them, and how a backbone is recognised later."""

import json
import shutil

import open_clip
import pytest
import timm
import torch
import transformers as hf
from PIL import Image
from safetensors.torch import load_file, save_file
from support import configured, new_method, randomise, save_clip, save_timm
from test_hugging_face import SIZES, VISION, pixels, save
from torch.testing import assert_close
from torchvision.transforms.functional import normalize, pil_to_tensor

from domainbed_csvpt.backbones import load_backbone, save_backbone, stored_backbone
from domainbed_csvpt.errors import InputError
from domainbed_csvpt.model import class_text

TOWER = VISION | {"intermediate_size": 48}
TOWERS = {"vision_config": TOWER, "text_config": SIZES | {"intermediate_size": 48}}


def edit(file, change):
    content = json.loads(file.read_text())
    change(content)
    file.write_text(json.dumps(content))


def assert_prompts_agree_with_the_reference(name):
    one, other = (new_method("CSVPT", name, reference=flag) for flag in (True, False))
    assert_close(randomise(one).predict(pixels(32)), randomise(other).predict(pixels(32)))


@pytest.mark.parametrize("nested", [False, True])
@pytest.mark.parametrize(
    ("kind", "given"),
    [
        ("ViT", {}),
        ("CLIP", {"image_mean": None}),
        ("Bit", {"image_mean": 0.3, "image_std": 0.2}),
        ("ViT", {"do_rescale": False, "image_mean": [120, 110, 100], "image_std": [60, 50, 40]}),
        ("Siglip", {"rescale_factor": 1 / 127.5, "do_normalize": False}),
    ],
)
def test_pixels_are_scaled_as_transformers_scales_them(kind, given, nested, tmp_path):
    _, name = save(hf.ViTModel(hf.ViTConfig(**TOWER)), tmp_path)
    settings = given | {"image_processor_type": f"{kind}ImageProcessor", "size": 32}
    (tmp_path / "preprocessor_config.json").write_text(json.dumps(settings))
    if nested:
        (tmp_path / "preprocessor_config.json").unlink()
        (tmp_path / "processor_config.json").write_text(json.dumps({"image_processor": settings}))
    options = {key: value for key, value in given.items() if value is not None}
    theirs = getattr(hf, f"{kind}ImageProcessor")(do_resize=False, do_center_crop=False, **options)
    image = Image.fromarray((255 * pixels(32)[0]).byte().permute(1, 2, 0).numpy())
    backbone = load_backbone(name)
    ours = normalize(pil_to_tensor(image) / 255, backbone.mean, backbone.std)
    assert_close(ours, theirs(image, return_tensors="pt").pixel_values[0], atol=1e-5, rtol=0)
    save_backbone(backbone, tmp_path / "copy")
    assert load_backbone(f"hf:{tmp_path}/copy").output == backbone.output
    # A model from before `output` was recorded was trained with pixels from 0 to 1.
    if "do_rescale" in given:
        assert stored_backbone(name, 32, backbone.fingerprint, None).mean == (120, 110, 100)


@pytest.mark.parametrize(
    ("make", "head"),
    [
        (lambda: hf.CLIPForImageClassification(hf.CLIPConfig(**TOWERS)), "classifier"),
        (lambda: hf.SiglipForImageClassification(hf.SiglipConfig(**TOWERS)), "classifier"),
        (
            lambda: hf.DeiTForImageClassificationWithTeacher(hf.DeiTConfig(**TOWER)),
            "cls_classifier",
        ),
    ],
)
@torch.no_grad()
def test_a_classifier_gives_the_features_that_its_head_was_trained_on(make, head, tmp_path):
    theirs, name = save(make(), tmp_path)
    seen = []
    getattr(theirs, head).register_forward_pre_hook(lambda _, inputs: seen.extend(inputs))
    for size in (32, 48):
        theirs(pixel_values=pixels(size), interpolate_pos_encoding=True)
        assert_close(load_backbone(name, size).model(pixels(size)), seen.pop(), atol=1e-5, rtol=0)
    assert_prompts_agree_with_the_reference(name)
    with pytest.raises(InputError, match="has no text tower"):
        class_text.check_words(load_backbone(name), "ab", configured("ZeroShot"))


@pytest.mark.parametrize("size", [32, 48])
def test_timms_distilled_deit_gives_timms_features(size, tmp_path):
    name = save_timm(tmp_path / "deit", "deit_tiny_distilled_patch16_224")
    theirs = timm.create_model(f"local-dir:{tmp_path}/deit", pretrained=True, img_size=size).eval()
    assert_close(load_backbone(name, size).model(pixels(size)), theirs(pixels(size)))
    assert_prompts_agree_with_the_reference(name)


def test_quickgelu_weights_are_refused_under_any_name_but_old_models_open(tmp_path, monkeypatch):
    name = save_timm(tmp_path / "clip", "vit_base_patch16_clip_224")
    fingerprint = load_backbone(name).fingerprint
    edit(tmp_path / "clip/config.json", lambda c: c["pretrained_cfg"].update(tag="openai"))
    local = f"local-dir:{tmp_path}/clip"
    create = timm.create_model
    monkeypatch.setattr(timm, "create_model", lambda _, **given: create(local, **given))
    for refused in (name, "timm:hf-hub:timm/vit_base_patch16_clip_224.openai"):
        with pytest.raises(InputError, match="need QuickGELU"):
            load_backbone(refused)
    assert stored_backbone(name, 32, fingerprint, None).name == name
    edit(tmp_path / "clip/config.json", lambda c: c["model_args"].update(act_layer="quick_gelu"))
    assert load_backbone(name).fingerprint == fingerprint

    save_clip(tmp_path / "open")
    open_local, build = f"local-dir:{tmp_path}/open", open_clip.create_model
    monkeypatch.setattr(open_clip, "create_model", lambda *_, **given: build(open_local, **given))
    hub = "open_clip:hf-hub:timm/vit_base_patch16_clip_224.openai"
    assert load_backbone(hub).english_only
    edit(tmp_path / "open/open_clip_config.json", lambda c: c["model_cfg"].pop("quick_gelu"))
    with pytest.raises(InputError, match="use open_clip:ViT-B-16-quickgelu/openai"):
        load_backbone(hub)


def swap_blocks(folder):
    tensors = load_file(folder / "model.safetensors")
    other = {"blocks.0": "blocks.1", "blocks.1": "blocks.0"}
    swapped = {other.get(key[:8], key[:8]) + key[8:]: t.clone() for key, t in tensors.items()}
    save_file(swapped, folder / "model.safetensors")


@pytest.mark.parametrize(
    "change",
    [
        lambda config: config["pretrained_cfg"].update(mean=[0.41, 0.5, 0.6]),
        lambda config: config["pretrained_cfg"].update(std=[0.2, 0.3, 0.42]),
        lambda config: config["model_args"].update(global_pool="avg", fc_norm=False),
        lambda config: config["model_args"].update(num_heads=4),
        None,
    ],
)
def test_a_backbone_that_computes_something_else_is_told_apart(change, tmp_path):
    name = save_timm(folder := tmp_path / "vit")
    before = load_backbone(name)
    rounded = " ".join(str(float(word) * 1.0001) for word in before.output.split())
    moved = f"timm:{shutil.copytree(folder, tmp_path / 'moved')}"
    assert stored_backbone(moved, 32, before.fingerprint, None, rounded).name == moved
    edit(folder / "config.json", change) if change else swap_blocks(folder)
    after = stored_backbone(name, 32, before.fingerprint, None)
    assert after.function_digest != before.function_digest
    with pytest.raises(InputError, match="gives other features"):
        stored_backbone(name, 32, before.fingerprint, None, before.output)


def test_only_a_failed_download_blames_the_connection(tmp_path):
    name = save_timm(tmp_path / "vit")
    (tmp_path / "vit/config.json").write_text("{")
    for broken in (name, "timm:nonesuch"):
        with pytest.raises(InputError, match="can't load backbone") as refusal:
            load_backbone(broken)
        assert "connection to" not in str(refusal.value)


@pytest.mark.parametrize(
    ("names", "words"),
    [
        (["001.Dog", "102.Black_Tern"], ["dog", "black tern"]),
        (["n02085620-Chihuahua", "2) Pug"], ["chihuahua", "pug"]),
        (["01_cat", "10_dog"], ["cat", "dog"]),
        (["0_fingers", "2_fingers"], ["0 fingers", "2 fingers"]),
        (["7-eleven", "1.5 litres", "30_km"], ["7-eleven", "1.5 litres", "30 km"]),
    ],
)
def test_a_number_that_only_orders_the_classes_is_not_read(names, words):
    assert class_text.class_words(names, configured()) == words


def test_clip_does_not_read_other_languages_silently(clip, capsys):
    backbone, russian = load_backbone(clip), ["\u043a\u043e\u0442", "\u043f\u0451\u0441"]
    with pytest.raises(InputError, match="reads only English: set backbone=siglip2-b16"):
        class_text.check_words(backbone, russian, configured("ZeroShot"))
    assert not class_text.starts_from_text(backbone, russian, configured("CSVPTPlus"))
    translated = configured("ZeroShot", class_words=dict(zip(russian, ["cat", "dog"], strict=True)))
    class_text.check_words(backbone, russian, translated)
    class_text.check_words(backbone, ["elephant", "giraffe", "Alarm_Clock"], configured("ZeroShot"))
    assert "English" not in capsys.readouterr().err
    class_text.check_words(backbone, ["Pferd", "Katze", "Gitarre"], configured("ZeroShot"))
    assert "not common English words" in capsys.readouterr().err
