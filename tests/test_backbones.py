import json
import shutil

import open_clip
import pytest
import timm
import torch
import transformers
from huggingface_hub import hf_hub_download
from safetensors.torch import load_file, save_file
from support import (
    DINO,
    IMAGENET,
    clip_config,
    new_method,
    python,
    randomise,
    save_clip,
    tiny_clip,
    tiny_timm,
)
from timm.layers import Attention
from torch.testing import assert_close
from torchvision.transforms import functional as TF

from domainbed_csvpt import add_prompts
from domainbed_csvpt.backbones import load_backbone
from domainbed_csvpt.errors import InputError


def images(size):
    return torch.randn(2, 3, size, size, generator=torch.Generator().manual_seed(0))


@pytest.mark.parametrize(
    ("name", "size", "mean"),
    [
        (DINO, None, 0.485),
        (DINO, 112, 0.485),
        ("google/vit-base-patch16-224", None, 0.5),
        ("google/vit-base-patch16-224", 96, 0.5),
    ],
)
@torch.no_grad()
def test_hugging_face_weights_give_what_transformers_gives(name, size, mean):
    backbone = load_backbone(f"hf:{name}", size)
    assert (backbone.image_size, backbone.mean[0]) == (size or 224, mean)
    x = images(backbone.image_size)
    options = {} if name == DINO else {"interpolate_pos_encoding": True}
    expected = transformers.AutoModel.from_pretrained(name)(x, **options).last_hidden_state[:, 0]
    assert_close(backbone.model(x), expected, atol=2e-4, rtol=1e-4)


def test_cached_and_local_hugging_face_weights_load_offline(tmp_path):
    for file in ("config.json", "preprocessor_config.json", "model.safetensors"):
        shutil.copy(hf_hub_download(DINO, file), tmp_path)
    code = (
        "import sys; from domainbed_csvpt.backbones import load_backbone\n"
        "for name in sys.argv[1:]: print(load_backbone(name).fingerprint)"
    )
    result = python("-c", code, f"hf:{DINO}", f"hf:{tmp_path}", env={"HF_HUB_OFFLINE": 1})
    assert result.stdout.split() == [load_backbone(f"hf:{DINO}", 112).fingerprint] * 2


@pytest.mark.parametrize("size", [16, 32, 48])
def test_image_size_resizes_the_position_table_as_open_clip_does(size, clip):
    library = open_clip.create_model(clip.replace("open_clip", "local-dir"), force_image_size=size)
    assert_close(load_backbone(clip, size).model(images(size)), library.eval().visual(images(size)))


def test_image_size_resizes_the_position_table_as_timm_does(timm_vit):
    name = timm_vit.replace("timm", "local-dir", 1)
    library = timm.create_model(name, pretrained=True, img_size=48).eval()
    assert_close(load_backbone(timm_vit, 48).model(images(48)), library(images(48)))


def test_an_open_clip_model_with_a_timm_tower_is_prompted_too(tmp_path):
    config = clip_config()
    config["vision_cfg"] = {
        "timm_model_name": "test_vit",
        "timm_pool": "token",
        "timm_proj": "linear",
        "image_size": 160,
    }
    (tmp_path / "open_clip_config.json").write_text(json.dumps({"model_cfg": config}))
    save_file(open_clip.CLIP(**config).state_dict(), tmp_path / "open_clip_model.safetensors")
    outputs = []
    for reference in (True, False):
        method = new_method("CSVPT", f"open_clip:{tmp_path}", image_size=32, reference=reference)
        outputs.append(randomise(method).predict(images(32)))
    assert_close(*outputs)


@pytest.mark.parametrize(
    ("short", "architecture"), [("clip-b16", "ViT-B-16"), ("clip-l14", "ViT-L-14")]
)
def test_short_forms_are_openais_weights_with_quickgelu_and_clips_normalisation(
    short, architecture, clip, monkeypatch
):
    """Only the download and the sizes of the towers are replaced."""
    asked = []

    def download(published, **_):
        asked.append(published)
        return clip.removeprefix("open_clip:") + "/open_clip_model.safetensors"

    towers = {key: value for key, value in clip_config().items() if key != "quick_gelu"}
    configs = open_clip.factory._MODEL_CONFIGS
    for name in (architecture, f"{architecture}-quickgelu"):
        monkeypatch.setitem(configs, name, configs[name] | towers)
    monkeypatch.setattr(open_clip.factory, "download_pretrained", download)
    backbone = load_backbone(short)
    assert asked == [open_clip.get_pretrained_cfg(architecture, "openai")]
    assert type(backbone.vit.blocks[0].mlp.gelu).__name__ == "QuickGELU"
    assert backbone.mean == (0.48145466, 0.4578275, 0.40821073)
    assert backbone.std == (0.26862954, 0.26130258, 0.27577711)


def test_clip_l14s_real_weights_give_open_clips_features_and_logits():
    theirs, _, prepare = open_clip.create_model_and_transforms("ViT-L-14-quickgelu", "openai")
    picture = TF.to_pil_image(TF.resize(torch.rand(3, 8, 8), [224, 224]))
    with torch.no_grad():
        features = theirs.eval().encode_image(prepare(picture)[None])
        texts = theirs.encode_text(open_clip.tokenize(["a dog", "a house"]), normalize=True)
        logits = theirs.logit_scale.exp() * (features / features.norm()) @ texts.T
        del theirs
        model = new_method("ZeroShot", "clip-l14", ["dog", "house"], templates=["a {}"]).model
        x = TF.normalize(TF.to_tensor(picture), *IMAGENET)[None]
        assert_close(model.features(x), features, atol=2e-4, rtol=0)
        assert_close(model(x), logits, atol=1e-3, rtol=0)


def test_weights_that_cant_be_had_are_an_error_that_says_how_to_get_them(monkeypatch):
    def refuse(*_, **__):
        raise ConnectionError("no route")

    monkeypatch.setattr(open_clip.factory, "download_pretrained", refuse)
    with pytest.raises(InputError, match=r"clip-b16.*no route.*backbone=open_clip:FOLDER"):
        load_backbone("clip-b16")


@pytest.mark.parametrize("damage", ["no file", "a missing tensor", "cut short"])
def test_a_damaged_folder_never_gives_random_weights(damage, tmp_path):
    name, file = save_clip(tmp_path), tmp_path / "open_clip_model.safetensors"
    tensors, content = load_file(file), file.read_bytes()
    file.unlink()
    if damage == "a missing tensor":
        save_file({k: v for k, v in tensors.items() if k != "visual.proj"}, file)
    elif damage == "cut short":
        file.write_bytes(content[:-100])
    with pytest.raises(InputError, match="can't load backbone"):
        load_backbone(name)


@pytest.mark.parametrize(
    ("name", "message"),
    [
        ("clip-b64", "unknown backbone"),
        ("facebook/dinov2-small", "unknown backbone"),
        ("hf:/no/such/folder", "no folder /no/such/folder"),
        ("open_clip:ViT-B-16/openai", "use open_clip:ViT-B-16-quickgelu/openai"),
        ("open_clip:ViT-B-16-quickgelu", "unknown weights"),
        ("open_clip:ViT-Z/openai", "no such architecture"),
        ("timm:vit_base_patch16_clip_224.openai", "QuickGELU"),
        ("hf:facebook/dinov2-small@", "should follow the @"),
    ],
)
def test_a_wrong_name_is_refused_with_its_cause(name, message):
    with pytest.raises(InputError, match=message):
        load_backbone(name)


def test_an_image_size_that_would_cut_off_pixels_is_refused(clip):
    with pytest.raises(InputError, match="use 32 or 40"):
        load_backbone(clip, 36)


def with_attention(**arguments):
    model = tiny_timm()
    model.blocks[1].attn = Attention(32, 2, **arguments)
    return model


@pytest.mark.parametrize(
    ("make", "message"),
    [
        (lambda: timm.create_model("resnet10t"), "resnet10t is not a plain ViT"),
        (lambda: tiny_timm("eva02_tiny_patch14_224", use_post_norm=True), "eva02_tiny.*PostNorm"),
        (lambda: with_attention(gated=True), "has a gate"),
        (lambda: with_attention(attn_head_dim=8), "as wide as"),
        (lambda: tiny_timm(attn_layer="diff"), "its attention is DiffAttention"),
        (lambda: tiny_clip(qk_norm=True).visual, "CustomResidualAttentionBlock"),
        (tiny_clip, r"pass its \.visual"),
    ],
)
def test_what_is_no_plain_vit_is_refused_by_name(make, message):
    with pytest.raises(InputError, match=message):
        add_prompts(make())


def test_the_fingerprint_follows_the_weights_alone(clip, tmp_path):
    fingerprint = load_backbone(clip).fingerprint
    assert load_backbone(save_clip(tmp_path / "same"), 16).fingerprint == fingerprint
    assert load_backbone(save_clip(tmp_path / "other", seed=1)).fingerprint != fingerprint
