"""Each family of ViTs against its own library, and the backbones that take no prompts."""

import copy
import json

import open_clip
import pytest
import timm
import torch
from safetensors.torch import save_file
from support import (
    IMAGENET,
    clip_config,
    new_method,
    randomise,
    save_clip,
    save_timm,
    tiny_timm,
)
from test_equations import assert_same_with_gradients, images
from torch.testing import assert_close
from torchvision.transforms.functional import normalize

from domainbed_csvpt import add_prompts, fit, load
from domainbed_csvpt.backbones import load_backbone
from domainbed_csvpt.errors import InputError
from domainbed_csvpt.explain.attention import attention_of

FAMILIES = {
    "pooling head": {"class_token": False, "global_pool": "map"},
    "mean of patches": {"class_token": False, "global_pool": "avg"},
    "query and key norms": {"qk_norm": True, "scale_attn_norm": True},
    "DINOv3": {"architecture": "vit_small_patch16_dinov3_qkvb", "global_pool": "token"},
    "EVA-02 joined": {"architecture": "eva02_tiny_patch14_224"},
    "EVA-02 apart": {"architecture": "eva02_base_patch16_clip_224", "qk_norm": True},
    "Perception Encoder": {"architecture": "vit_pe_core_base_patch16_224"},
    "a table a layer": {"architecture": "vit_small_patch16_rope_mixed_224"},
}


@pytest.fixture(scope="module", params=FAMILIES)
def family(request, tmp_path_factory):
    arguments = FAMILIES[request.param]
    name = save_timm(tmp_path_factory.mktemp("family") / "vit", **arguments)
    return name, lambda: tiny_timm(**arguments)


def as_registers(model, x, prompts):
    """The library's own blocks, told that the prompts are registers, which stand in front."""
    count = prompts.n_prompts

    def insert(layer, _, args):
        tokens = args[0]
        if layer < prompts.layers:
            context = tokens[:, count:] if layer else tokens
            own = prompts.generator[layer] @ context + prompts.common[layer]
            tokens = torch.cat([own, context], dim=1)
        return (tokens,)

    for layer, block in enumerate(model.blocks):
        block.register_forward_pre_hook(lambda *a, layer=layer: insert(layer, *a))
        block.attn.num_prefix_tokens = model.num_prefix_tokens + count
    model.blocks[-1].register_forward_hook(lambda _, __, tokens: tokens[:, count:])
    return model(x)


def build(algorithm, name, **given):
    return randomise(new_method(algorithm, name, n_prompts=3, **given).model)


def own_normalisation():
    return normalize(images(), (0.4, 0.5, 0.6), (0.2, 0.3, 0.4))


@pytest.mark.parametrize("reference", [True, False], ids=["reference", "fast"])
@pytest.mark.parametrize("algorithm", ["CSVPT", "CSVPTShallow"])
def test_prompts_act_as_the_librarys_own_registers(algorithm, reference, family):
    name, library = family
    model = build(algorithm, name, reference=reference)
    expected = as_registers(library(), own_normalisation(), model.prompts)
    found = model.features(normalize(images(), *IMAGENET))
    assert_same_with_gradients(found, expected, list(model.prompts.parameters()), 5e-5)


def test_without_prompts_the_fast_path_is_the_library(family):
    name, library = family
    found = build("LinearProbe", name).features(normalize(images(), *IMAGENET))
    assert_close(found, library()(own_normalisation()), atol=2e-5, rtol=1e-5)


def test_add_prompts_takes_the_librarys_model(family):
    model = family[1]()
    prompts = randomise(add_prompts(model, n_prompts=3).prompts)
    expected = as_registers(family[1](), images(), prompts)
    assert_close(model(images()), expected, atol=2e-5, rtol=1e-5)


@pytest.mark.parametrize("algorithm", ["CSVPT", "CSVPTShallow"])
def test_the_gate_and_the_updates_agree_on_both_paths_and_merged(algorithm, family):
    results = []
    for reference in (True, False):
        model = build(algorithm, family[0], gate=True, lora_rank=2, reference=reference)
        logits = model.train()(images())
        gradients = torch.autograd.grad(logits.square().sum(), [*model.parameters()])
        results.append((logits, gradients, model.eval()(images()), model._merged()(images())))
    assert_close(results[1], results[0], atol=2e-4, rtol=2e-4)
    assert_close(results[1][2:], (results[0][0],) * 2, atol=5e-5, rtol=1e-4)


def test_bf16_stays_near(family):
    exact = build("CSVPT", family[0])
    rough = copy.copy(exact)
    rough._settings = exact._settings.model_copy(update={"precision": "bf16"})
    assert 0 < (rough.features(images()) - exact.features(images())).abs().max() < 0.2


def test_rollout_starts_from_what_the_pooling_head_reads(tmp_path):
    backbone = load_backbone(save_timm(tmp_path / "vit", **FAMILIES["pooling head"]))
    library, seen = tiny_timm(**FAMILIES["pooling head"]), []
    library.attn_pool.fused_attn = False
    softmax = torch.Tensor.softmax
    with pytest.MonkeyPatch.context() as patch:
        patch.setattr(
            torch.Tensor, "softmax", lambda *a, **k: seen.append(softmax(*a, **k)) or seen[-1]
        )
        library(own_normalisation()[:1])
    attention = attention_of(backbone, None, normalize(images(), *IMAGENET)[0])
    assert_close(attention.pooling, seen[-1][0, :, 0].mean(0))
    assert attention.rollout().sum() == pytest.approx(1)


@pytest.mark.parametrize("kind", ["pooling head", "EVA-02 apart"])
def test_every_command_takes_the_new_families(kind, csvpt, data, tmp_path):
    given = {"backbone": save_timm(tmp_path / "vit", **FAMILIES[kind]), "batch_size": 4}
    runs = [tmp_path / name for name in ("MIRO", "CSVPTPlus")]
    for run in runs:
        fit(data, run, algorithm=run.name, steps=3, **given)
    csvpt("explain", *runs, "--image", data / "art/red/0.png", "--out", tmp_path / "a.png")
    assert "agrees" in csvpt("export", runs[1], "--out", tmp_path / "model.onnx").out
    federate = "federate", data, "--out", tmp_path / "f", "--rounds", 1, "--algorithm", "CSVPTPlus"
    csvpt(*federate, "--set", f"backbone={given['backbone']}")
    assert "head.bias" in load(tmp_path / "f").state_dict()  # there is no text to start from


def test_open_clips_siglip_is_prompted_and_keeps_its_logit_bias(tmp_path):
    config = clip_config({"no_causal_mask": True, "pool_type": "last"})
    tower = {"timm_model_name": "test_vit3", "timm_pool": "map", "timm_proj": "linear"}
    config |= {"vision_cfg": tower | {"image_size": 160}, "init_logit_bias": -7.0}
    (tmp_path / "open_clip_config.json").write_text(json.dumps({"model_cfg": config}))
    save_file(open_clip.CLIP(**config).state_dict(), tmp_path / "open_clip_model.safetensors")
    name = f"open_clip:{tmp_path}"
    assert load_backbone(name).logit_shift == -7
    assert_close(*(build("CSVPT", name, reference=r)(images()) for r in (True, False)))


@pytest.fixture(scope="module")
def resnet(tmp_path_factory):
    shape = {"layers": [1, 1, 1, 1], "width": 8, "head_width": 64, "patch_size": None}
    return save_clip(tmp_path_factory.mktemp("resnet"), **shape)


@pytest.mark.parametrize("size", [32, 64])
@pytest.mark.parametrize("algorithm", ["ZeroShot", "LinearProbe", "LogisticProbe"])
def test_methods_without_prompts_take_a_convolutional_network(
    algorithm, size, resnet, data, tmp_path
):
    given = {"backbone": resnet, "image_size": size, "precision": "fp32", "batch_size": 4}
    model = fit(data, tmp_path, algorithm=algorithm, steps=2, **given)
    place = resnet.replace("open_clip", "local-dir")
    library, x = open_clip.create_model(place).eval().visual, images()
    mean, std = open_clip.OPENAI_DATASET_MEAN, open_clip.OPENAI_DATASET_STD
    found = model.train().features(normalize(x, *IMAGENET))
    assert found.shape == (3, 24)
    if size == 32:
        assert_close(found, library(normalize(x, mean, std)), atol=1e-5, rtol=1e-5)


def test_a_real_resnet_is_probed_and_exported_and_its_statistics_are_in_the_fingerprint(
    csvpt, data, tmp_path
):
    given = {"backbone": "timm:resnet18.a1_in1k", "image_size": 32, "precision": "fp32"}
    model = fit(data, tmp_path / "run", algorithm="LogisticProbe", steps=1, **given)
    library = timm.create_model("resnet18.a1_in1k", pretrained=True, num_classes=0).eval()
    assert_close(model.features(images()), library(images()), atol=1e-4, rtol=1e-4)
    assert "agrees" in csvpt("export", tmp_path / "run", "--out", tmp_path / "model.onnx").out
    figure = "--image", data / "art/red/0.png", "--out", tmp_path / "a.png"
    message = csvpt("explain", tmp_path / "run", *figure, status=2).err
    assert "resnet18 is not a plain ViT" in message
    library.bn1.running_mean += 1
    timm.models._hub.save_for_hf(library, tmp_path / "moved", safe_serialization=True)
    assert load_backbone(f"timm:{tmp_path}/moved").fingerprint != model._backbone.fingerprint


@pytest.mark.parametrize("algorithm", ["CSVPT", "MIRO"])
def test_methods_that_need_a_vit_say_so_before_they_begin(algorithm, resnet, data, tmp_path):
    with pytest.raises(InputError, match=r"ModifiedResNet is not a plain ViT.*LogisticProbe"):
        fit(data, tmp_path / "run", algorithm=algorithm, backbone=resnet)
    assert not (tmp_path / "run").exists()
