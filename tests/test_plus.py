"""The parts of CSVPTPlus."""

import copy
import json

import numpy as np
import pytest
import torch
from naive import naive_features
from safetensors.torch import load_file
from scipy.stats import beta
from support import (
    VARIANTS,
    make_job,
    needs_domainbed,
    new_method,
    outcomes,
    randomise,
    read_records,
    stock_train,
    stop_after_two_checkpoints,
)
from torch.nn import functional as F
from torch.testing import assert_close

from domainbed_csvpt import fit
from domainbed_csvpt.backbones.block import Block
from domainbed_csvpt.explain.attention import attention_of

PARTS = {"head": "cosine", "gate": True, "averaging": True, "lora_rank": 2}


def build(backbone, algorithm="CSVPTPlus", classes=("ant", "bee", "cat"), **given):
    return new_method(algorithm, backbone, classes, n_prompts=3, **given)


def batch(seed=0, n=12):
    generator = torch.Generator().manual_seed(seed)
    y = torch.arange(n) % 3
    return torch.randn(n, 3, 32, 32, generator=generator) + y[:, None, None, None] - 1, y


@pytest.fixture(params=["clip", "timm_vit"])
def backbone(request):
    return request.getfixturevalue(request.param)


@pytest.mark.parametrize("reference", [False, True])
@pytest.mark.parametrize("algorithm", VARIANTS)
def test_every_variant_starts_as_zero_shot(algorithm, reference, clip):
    method = build(clip, algorithm, **PARTS, reference=reference, prompt_init="paper")
    ungated = build(clip, algorithm, **PARTS | {"gate": False}, prompt_init="paper")
    x, expected = batch()[0], build(clip, "ZeroShot").predict(batch()[0])
    for mode in (True, False):
        assert_close(method.train(mode).predict(x), expected, atol=1e-4, rtol=0)
    assert not torch.allclose(ungated.predict(x), expected, atol=1e-3)


@pytest.mark.parametrize("algorithm", ["CSVPT", "CSVPTShallow"])
def test_the_fast_path_equals_the_hooked_library_in_outputs_and_gradients(algorithm, backbone):
    results = []
    for reference in (True, False):
        model = randomise(
            build(backbone, algorithm, gate=True, lora_rank=2, reference=reference)
        ).model
        logits = model.train()(batch()[0])
        gradients = torch.autograd.grad(F.cross_entropy(logits, batch()[1]), [*model.parameters()])
        assert all(gradient.abs().max() > 0 for gradient in gradients)
        results.append((logits, gradients, model.eval()(batch()[0]), model._merged()(batch()[0])))
    assert_close(results[1], results[0], atol=1e-5, rtol=1e-4)
    assert_close(results[1][2:], (results[0][0],) * 2, atol=1e-5, rtol=1e-4)


@pytest.mark.parametrize("gate", [False, True])
@pytest.mark.parametrize("algorithm", ["CSVPT", "CSVPTShallow"])
def test_unfused_attention_in_bf16_has_the_references_gradients(algorithm, gate, clip, monkeypatch):
    def gradients(**given):
        model = randomise(build(clip, algorithm, gate=gate, lora_rank=2, **given)).model.train()
        loss = F.cross_entropy(model(batch()[0]), batch()[1])
        return torch.autograd.grad(loss, [*model.parameters()])

    expected = gradients(reference=True, precision="fp32")
    monkeypatch.setattr("domainbed_csvpt.backbones.block.cpu_has", lambda feature: False)
    monkeypatch.delattr(Block, "_attend")
    for found, wanted in zip(gradients(precision="bf16"), expected, strict=True):
        assert (found - wanted).norm() < 0.1 * wanted.norm()


def test_an_open_gate_gives_the_papers_equations(backbone):
    model = randomise(build(backbone, "CSVPT", gate=True)).model
    model.attention.gate.data.fill_(1)
    x = batch(n=2)[0]
    features = model.features(x)
    own, prompts = model._encoder._adapt(x), model.prompts
    expected = naive_features(model._backbone.model, own, prompts.common, prompts.generator)
    assert_close(features, expected, atol=1e-5, rtol=0)


def test_the_shown_attention_follows_the_gate(clip):
    model = randomise(build(clip, "CSVPT", gate=True)).model
    model.attention.gate.data = torch.tensor([0.25, 0, 1])
    shares = [
        1 - attention_of(model._backbone, model.prompts, batch()[0][0], changes).context_share()
        for changes in (model.attention, None)
    ]
    assert_close(shares[0][:2], torch.stack([shares[1][0] / 4, 0 * shares[1][1]]))


def test_low_rank_updates_equal_pefts(timm_vit):
    import peft

    model = randomise(build(timm_vit, "VPT", gate=True, lora_rank=2)).model
    model.attention.gate.data.zero_()
    config = peft.LoraConfig(r=2, lora_alpha=2, target_modules=["qkv"])
    theirs = peft.inject_adapter_in_model(config, copy.deepcopy(model._backbone.model))
    for block, down, up in zip(
        theirs.blocks, model.attention.down, model.attention.up, strict=True
    ):
        block.attn.qkv.lora_A.default.weight.data = down.data
        block.attn.qkv.lora_B.default.weight.data = up.data
    features = model.features(batch()[0])
    assert_close(features, theirs(model._encoder._adapt(batch()[0])), atol=1e-5, rtol=0)


@pytest.mark.parametrize("reference", [False, True])
def test_in_bf16_an_update_is_added_before_the_weights_are_rounded(reference, timm_vit):
    model = build(timm_vit, precision="bf16", reference=reference).model.eval()
    before = model.features(batch()[0])
    model.attention.down.data.fill_(1)
    # Under half of the last bit of nearly every weight: after rounding, it would change nothing.
    model.attention.up.data.fill_(2e-5)
    found = model.features(batch()[0])
    assert not torch.equal(found, before)
    assert torch.equal(found, model._merged().features(batch()[0]))


@pytest.mark.parametrize(
    ("total", "delay", "first"), [(8, 0, 0), (8, 2, 2), (8, 100, 4), (None, 100, 0)]
)
def test_what_is_predicted_with_and_stored_is_the_average(total, delay, first, clip):
    averaged = build(clip, averaging=True, total_steps=total, averaging_delay=delay, lr=0.01)
    plain = build(clip, lr=0.01)
    path = [copy.deepcopy(plain.state_dict())]
    for step in range(8):
        assert averaged.update([batch(step)]) == plain.update([batch(step)])
        path.append(copy.deepcopy(plain.state_dict()))
    path = path[first:]
    weights = beta(0.5, 0.5).pdf((np.arange(len(path)) + 0.5) / len(path))
    if total is None:  # step t takes 9 / (9 + t) from the earlier ones
        weights = [9 / (9 + t) * np.prod([s / (9 + s) for s in range(t + 1, 9)]) for t in range(9)]
    mean = {
        k: sum(w * p[k] for w, p in zip(weights, path, strict=True)) / sum(weights) for k in path[0]
    }
    assert_close(dict(averaged.state_dict()), mean, atol=1e-5, rtol=1e-5)
    plain.load_state_dict(mean)
    assert_close(averaged.predict(batch()[0]), plain.predict(batch()[0]), atol=1e-4, rtol=0)


def test_without_text_the_head_starts_from_the_first_batches_class_means(timm_vit):
    method, frozen = build(timm_vit), build(timm_vit, "LinearProbe").model
    start = copy.deepcopy(method.model.prompts.state_dict())
    batches = [batch(seed) for seed in range(4)]  # 16 images a class
    for part in batches:
        method.update([part])
    x, y = (torch.cat(parts) for parts in zip(*batches, strict=True))
    units = F.normalize(frozen.features(x), dim=1)
    means = F.normalize(torch.stack([units[y == c].mean(0) for c in range(3)]), dim=1)
    assert_close(method.predict(x), method.model.head.scale * units @ means.T, atol=1e-3, rtol=0)
    assert_close(method.model.prompts.state_dict(), start, atol=0, rtol=0)
    method.update([batch(5)])
    assert method.model.attention.up.any()


def test_numbers_are_not_taken_for_names(clip):
    assert build(clip, classes="012").means.gathering
    assert not build(clip, classes="012", head_start="text").means.gathering
    assert not build(clip).means.gathering


@pytest.mark.parametrize("algorithm", ["CSVPT", "LinearProbe", "MIRO"])
def test_the_papers_algorithms_store_no_part(algorithm, clip):
    method = build(clip, algorithm, **{} if algorithm == "CSVPT" else PARTS)
    assert method.model.attention is None and "head.bias" in method.model.state_dict()
    assert method.settings.recorded().items() >= {"lora_rank": 0, "averaging": False}.items()


def test_it_is_one_graph_for_the_compiler(clip):
    model = randomise(build(clip)).model
    for mode in (True, False):
        expected = model.train(mode).features(batch()[0])
        encode = torch.compile(model._encoder._encode, backend="eager", fullgraph=True)
        assert_close(encode(model._encoder._adapt(batch()[0])), expected)


def test_export_merges_the_updates(csvpt, data, small, tmp_path):
    import onnx
    import onnxruntime

    model = fit(data, tmp_path, algorithm="CSVPTPlus", steps=6, lr=0.05, **small)
    assert load_file(tmp_path / "model.safetensors")["attention.up"].any()
    csvpt("export", tmp_path, "--out", tmp_path / "model.onnx")
    assert not any(".up" in x.name for x in onnx.load(tmp_path / "model.onnx").graph.initializer)
    x = torch.rand(5, 3, 32, 32)
    [logits] = onnxruntime.InferenceSession(tmp_path / "model.onnx").run(
        ["logits"], {"images": x.numpy()}
    )
    mean, std = torch.tensor([[0.485, 0.456, 0.406], [0.229, 0.224, 0.225]])[..., None, None]
    assert_close(torch.from_numpy(logits), model((x - mean) / std), atol=1e-4, rtol=1e-4)


@needs_domainbed
@pytest.mark.parametrize("steps", [3, 6, 40])  # stopped at the end, midway, and in the class means
def test_a_resumed_job_ends_as_an_unbroken_one(steps, data, timm_vit, tmp_path):
    from domainbed_csvpt.sweep.execution import run_job

    hparams, length = (
        {"backbone": timm_vit, "batch_size": 4, "averaging": True},
        {"steps": steps, "checkpoint_freq": 2},
    )
    jobs = [make_job(tmp_path / n, data, "CSVPTPlus", hparams, **length)[0] for n in "ab"]
    stop_after_two_checkpoints(jobs[0])
    assert [run_job(str(job), False).state for job in jobs] == ["done", "done"]
    assert outcomes(jobs[0]) == outcomes(jobs[1])
    assert_close(*(torch.load(job / "model.pkl")["model_dict"] for job in jobs), atol=0, rtol=0)


@needs_domainbed
def test_stock_train_averages_over_the_runs_length_as_our_loop_does(csvpt, data, small, tmp_path):
    from domainbed_csvpt.sweep.execution import run_job

    job, words = make_job(tmp_path / "ours", data, "CSVPTPlus", small | {"averaging": True})
    run_job(str(job), False)
    stock_train(*words, "--output_dir", tmp_path / "stock")
    lines = map(json.loads, csvpt("report", tmp_path, "--json").out.splitlines())
    assert {line["conditions"]["averaging"] for line in lines} == {True}
    assert read_records(tmp_path / "stock")[0]["hparams"]["total_steps"] == 4
