"""`hf:` against transformers: CLIP, SigLIP and DINOv2 with registers; shards and revisions."""

import json
import shutil
import socket
import subprocess
from pathlib import Path

import open_clip
import pytest
import torch
import transformers as hf
from huggingface_hub import constants, hf_hub_download
from safetensors.torch import load_file
from support import (
    CLASSES,
    DINO,
    IMAGENET,
    SIGLIP,
    environment,
    new_method,
    randomise,
    read_records,
)
from torch.testing import assert_close
from torchvision.transforms.functional import normalize

from domainbed_csvpt import fit, load
from domainbed_csvpt.backbones import load_backbone, load_text_tower
from domainbed_csvpt.errors import InputError

SIZES = {"hidden_size": 32, "num_hidden_layers": 2, "num_attention_heads": 4}
VISION = SIZES | {"image_size": 32, "patch_size": 8}
TEXTS = ["a photo of a Dog.", "a photo of a alarm clock, at night!."]


def pixels(size):
    return torch.rand(2, 3, size, size, generator=torch.Generator().manual_seed(0))


def save(model, folder, **options):
    randomise(model, scale=0.1).eval().save_pretrained(folder, **options)
    preprocessing = {"size": 32, "image_mean": [0.5] * 3, "image_std": [0.5] * 3}
    (folder / "preprocessor_config.json").write_text(json.dumps(preprocessing))
    return model, f"hf:{folder}"


@pytest.fixture(scope="module")
def clip_tokenizer():
    """CLIP's own vocabulary, which open_clip ships."""
    theirs = open_clip.SimpleTokenizer()
    names = {"<start_of_text>": "<|startoftext|>", "<end_of_text>": "<|endoftext|>"}
    vocabulary = {names.get(token, token): number for token, number in theirs.encoder.items()}
    return hf.CLIPTokenizer(vocab=vocabulary, merges=list(theirs.bpe_ranks))


@torch.no_grad()
def assert_agrees(theirs, name, tokens, size):
    output = theirs(**tokens, pixel_values=2 * pixels(size) - 1)
    features = theirs.get_image_features(pixel_values=2 * pixels(size) - 1).pooler_output
    given = {"templates": ["{}"], "class_words": dict(zip("ab", TEXTS, strict=True))}
    for reference in (True, False):
        model = new_method("ZeroShot", name, "ab", reference=reference, **given).model
        x = normalize(pixels(size), *IMAGENET)
        assert_close(model.features(x), features, atol=1e-4, rtol=0)
        assert_close(model.head.weight, output.text_embeds, atol=1e-5, rtol=0)
        assert_close(model(x), output.logits_per_image, atol=1e-4, rtol=0)


@pytest.mark.parametrize(
    ("name", "repository", "padding"),
    [("siglip-b16", SIGLIP, "</s>"), ("siglip2-b16", "google/siglip2-base-patch16-224", "<pad>")],
)
def test_siglips_real_weights_give_transformers_features_and_logits(name, repository, padding):
    tokenizer = hf.PreTrainedTokenizerFast(
        tokenizer_file=hf_hub_download(repository, "tokenizer.json"), pad_token=padding
    )
    lower = [text.lower() for text in TEXTS]  # as transformers' guide to SigLIP 2 asks
    tokens = tokenizer(lower, padding="max_length", max_length=64, return_tensors="pt")
    theirs = hf.AutoModel.from_pretrained(repository).eval()
    assert_agrees(theirs, name, {"input_ids": tokens["input_ids"]}, 224)
    with torch.no_grad():
        expected = theirs.vision_model(pixels(64), interpolate_pos_encoding=True).pooler_output
        assert_close(load_backbone(name, 64).model(pixels(64)), expected, atol=1e-4, rtol=0)
    tower = load_text_tower(name)
    context = tower.vectors("a blurry photo of")
    prompted = tower.embed(tower.tokenize(["dog"], len(context)), context[None])
    assert_close(prompted, tower.encode(["a blurry photo of dog"]), atol=1e-5, rtol=0)
    assert tower.tokenize(["dog"], 60).shape == (1, 64)
    for text, context in (("dog", 64), ("dog", 63), ("dog " * 100, 0)):
        with pytest.raises(InputError, match="too long for the text tower's 64 tokens"):
            tower.tokenize([text], context)


@pytest.mark.parametrize(("act", "end_token"), [("quick_gelu", 2), ("gelu", 49407)])
def test_clip_gives_transformers_features_and_logits(act, end_token, clip_tokenizer, tmp_path):
    shared = {"intermediate_size": 48, "hidden_act": act}
    text = SIZES | shared | {"eos_token_id": end_token}
    config = hf.CLIPConfig(text_config=text, vision_config=VISION | shared, projection_dim=24)
    theirs, name = save(hf.CLIPModel(config), tmp_path, max_shard_size="100KB")
    assert len(list(tmp_path.glob("*.safetensors"))) > 1
    with pytest.raises(InputError, match=r"needs tokenizer\.json"):
        load_text_tower(name)
    clip_tokenizer.save_pretrained(tmp_path)
    assert_agrees(theirs, name, clip_tokenizer(TEXTS, padding=True, return_tensors="pt"), 32)
    with torch.no_grad():
        pooled = theirs.vision_model(pixels(48), interpolate_pos_encoding=True).pooler_output
        assert_close(load_backbone(name, 48).model(pixels(48)), theirs.visual_projection(pooled))
    tower = load_text_tower(name)
    context = tower.vectors("a blurry photo of")
    prompted = tower.embed(tower.tokenize(TEXTS, len(context)), context.expand(2, -1, -1))
    assert_close(prompted, tower.encode([f"a blurry photo of {text}" for text in TEXTS]))


@pytest.mark.parametrize("size", [32, 16, 48])
@torch.no_grad()
def test_dinov2_with_registers_gives_transformers_features(size, tmp_path):
    config = hf.Dinov2WithRegistersConfig(num_register_tokens=3, **VISION)
    theirs, name = save(hf.Dinov2WithRegistersModel(config), tmp_path)
    expected = theirs(pixels(size)).pooler_output
    assert_close(load_backbone(name, size).model(pixels(size)), expected, atol=1e-5, rtol=0)


def test_the_advice_for_bin_weights_works(tmp_path):
    folder = tmp_path / "it's here"
    _, name = save(hf.Dinov2Model(hf.Dinov2Config(**VISION)), folder)
    fingerprint = load_backbone(name).fingerprint
    torch.save(load_file(folder / "model.safetensors"), folder / "pytorch_model.bin")
    (folder / "model.safetensors").unlink()
    with pytest.raises(InputError, match=r"only \.bin weights") as refusal:
        load_backbone(name)
    subprocess.run(str(refusal.value).split("with: ")[1], shell=True, check=True, env=environment())
    assert load_backbone(name).fingerprint == fingerprint


@pytest.fixture
def no_network(monkeypatch):
    """Call it to have every later look-up and connection recorded, and refused."""
    tried = []

    def refuse(*arguments, **_):
        tried.append(arguments)
        raise OSError("no network")

    def cut():
        monkeypatch.setattr(socket, "getaddrinfo", refuse)
        for method in ("connect", "send", "sendall"):
            monkeypatch.setattr(socket.socket, method, refuse)
        monkeypatch.setattr("ssl.SSLSocket.send", refuse)
        return tried

    return cut


@pytest.mark.parametrize("name", [f"hf:{DINO}", "timm:resnet18.a1_in1k"])
def test_loading_a_run_whose_weights_are_cached_asks_the_hub_nothing(
    name, data, no_network, tmp_path
):
    model = fit(data, tmp_path, algorithm="LogisticProbe", steps=1, backbone=name, image_size=28)
    tried = no_network()
    assert torch.equal(load(tmp_path)(pixels(28)), model(pixels(28)))
    assert not tried


def test_a_run_keeps_its_revision_when_the_hubs_main_moves_on(data, tmp_path, monkeypatch):
    repository, old, new = tmp_path / "hub/models--some--vit", "a" * 40, "b" * 40
    for commit in (old, new):
        save(hf.Dinov2Model(hf.Dinov2Config(**VISION)), repository / "snapshots" / commit)
    (repository / "refs").mkdir()
    (repository / "refs/main").write_text(old)
    monkeypatch.setattr(constants, "HF_HUB_CACHE", str(tmp_path / "hub"))
    monkeypatch.setattr(constants, "HF_HUB_OFFLINE", True)
    run = tmp_path / "run"
    model = fit(data, run, algorithm="LogisticProbe", steps=1, backbone="hf:some/vit")
    assert read_records(run)[0]["hparams"]["backbone_revision"] == old
    (repository / "refs/main").write_text(new)
    assert load_backbone("hf:some/vit").fingerprint != model._backbone.fingerprint
    assert load_backbone(f"hf:some/vit@{old}").fingerprint == model._backbone.fingerprint
    assert load(run).classes == CLASSES
    shutil.rmtree(repository / "snapshots" / old)
    with pytest.raises(InputError, match=f"hf:some/vit@{old}"):
        load(run)


def test_the_revision_is_the_commit_that_the_hub_gave():
    commit = Path(hf_hub_download(DINO, "config.json")).parent.name
    assert load_backbone(f"hf:{DINO}", 28).revision == commit and len(commit) == 40
