"""These run where there is a GPU or Apple's MPS. `make test-gpu` runs them, with no network."""

import copy
import json
import re
import shutil
import sys
from functools import partial
from types import SimpleNamespace

import numpy as np
import pytest
import torch
from support import (
    TRAINED,
    configured,
    make_job,
    needs_domainbed,
    new_method,
    outcomes,
    python,
    randomise,
    sweep_arguments,
    usable,
)
from torch.testing import assert_close

from domainbed_csvpt import auto, fit, load
from domainbed_csvpt.config import EVAL_BATCH_SIZE, STEPS
from domainbed_csvpt.data.feeds import BatchRequest, ImageFeed
from domainbed_csvpt.data.folders import read_domains
from domainbed_csvpt.hardware import default_device, resolve_precision, run_in
from domainbed_csvpt.methods.base import Method
from domainbed_csvpt.model.encoder import _should_compile
from domainbed_csvpt.runs.folder import RunFolder

DEVICE = default_device()
IS_SIMULATED = "pretend_cuda" in sys.modules
pytestmark = pytest.mark.skipif(DEVICE.type == "cpu", reason="there is no accelerator")
needs_cuda = pytest.mark.skipif(DEVICE.type != "cuda", reason="there is no CUDA device")


def build(algorithm, clip, **settings):
    return randomise(new_method(algorithm, clip, **{"precision": "auto"} | settings))


def batch(n):
    return torch.randn(n, 3, 32, 32, device=DEVICE), torch.arange(n, device=DEVICE) % 3


@pytest.mark.parametrize(("precision", "tolerance"), [("fp32", 5e-3), ("auto", 0.1), ("fp16", 0.1)])
@pytest.mark.parametrize("algorithm", TRAINED)
def test_a_method_agrees_with_the_cpu_and_learns(algorithm, precision, tolerance, clip):
    method, (x, y) = build(algorithm, clip, precision=precision).to(DEVICE), batch(6)
    expected = build(algorithm, clip, precision="fp32", reference=True).predict(x.cpu())
    assert_close(method.predict(x).cpu(), expected, atol=tolerance, rtol=0)
    losses = [method.update([(x, y)])["loss"] for _ in range(30)]
    assert losses[-1] < losses[0]
    assert {parameter.dtype for parameter in method.parameters()} == {torch.float32}


def test_augmentation_agrees_with_the_cpu(data):
    request = BatchRequest([(0, np.arange(30))], True, (0,))
    feeds = [ImageFeed(read_domains(data)[0], 32, d) for d in (DEVICE, torch.device("cpu"))]
    here, there = (next(feed.batches([request])) for feed in feeds)
    assert here[0].device.type == DEVICE.type
    assert_close(here, there, atol=2e-3, rtol=0, check_device=False)


@pytest.fixture
def replays(monkeypatch):
    """Counts the CUDA graphs that run. Torch skips graphs that it can't make, and goes on."""
    torch.compiler.reset()
    counted, replay = [], torch.cuda.CUDAGraph.replay
    monkeypatch.setattr(torch.cuda.CUDAGraph, "replay", lambda g: counted.append(0) or replay(g))
    return counted


def gradients(method):
    return torch.cat([parameter.grad.flatten() for parameter in method.model.prompts.parameters()])


@needs_cuda
@pytest.mark.parametrize(
    ("algorithm", "precision"), [("CSVPT", "auto"), ("CSVPTShallow", "auto"), ("CSVPT", "fp32")]
)
def test_compiled_steps_replay_graphs_and_agree_with_the_cpu(algorithm, precision, clip, replays):
    # A run of the default length compiles, and `compile=true` forbids going on without.
    method = build(algorithm, clip, precision=precision, compile=True, lr=1e-2).to(DEVICE)
    reference = build(algorithm, clip, precision="fp32", reference=True)
    tolerance = 2e-3 if precision == "fp32" else 0.1
    for _ in range(3):  # a graph warms up, is recorded, and is then replayed
        for x, y in [batch(12) for _ in range(4)]:
            reference.load_state_dict(method.state_dict())
            replays.clear()
            loss = method.train().update([(x, y)])["loss"]
            expected = reference.train().update([(x.cpu(), y.cpu())])["loss"]
            assert_close(loss.cpu(), expected, atol=tolerance, rtol=0)
            error = (gradients(method).cpu() - gradients(reference)).norm()
            assert error < tolerance * gradients(reference).norm()
        in_a_step, (x, _) = len(replays), batch(EVAL_BATCH_SIZE)
        reference.load_state_dict(method.state_dict())
        with torch.no_grad():
            logits, expected = method.eval().predict(x), reference.eval().predict(x.cpu())
        assert_close(logits.cpu(), expected, atol=tolerance, rtol=0)
    if not IS_SIMULATED:
        assert in_a_step >= 2, "the forward or the backward pass ran without a CUDA graph"
        assert len(replays) > in_a_step, "scoring ran without a CUDA graph"


@needs_cuda
def test_a_run_of_the_default_length_compiles_in_16_bits():
    vit = SimpleNamespace(blocks=range(12), width=768, tokens=197)  # ViT-B/16
    settings = configured(batch_size=16, n_source_domains=3, total_steps=STEPS)
    assert _should_compile(SimpleNamespace(is_vit=True, vit=vit), settings, DEVICE, 0)
    expected = "bf16" if torch.cuda.get_device_capability()[0] >= 8 else "fp16"
    assert resolve_precision(settings.precision, DEVICE) == expected


@needs_cuda
@pytest.mark.parametrize("precision", ["auto", "fp16"])
def test_no_step_waits_for_the_device(precision, clip, data):
    method = build("CSVPT", clip, precision=precision).to(DEVICE)
    requests = [BatchRequest([(0, np.arange(8))], True, (step,)) for step in range(5)]
    batches = ImageFeed(read_domains(data)[0], 32, DEVICE).batches(requests)
    method.update([next(batches)])
    before = copy.deepcopy(method.state_dict())
    torch.cuda.set_sync_debug_mode("error")
    try:
        for minibatch in batches:
            method.update([minibatch])
    finally:
        torch.cuda.set_sync_debug_mode("default")
    assert not torch.equal(before["model.head.bias"], method.model.head.bias)


def test_fit_resumes_with_the_optimisers_state(data, small, tmp_path, monkeypatch):
    options = small | {"steps": 25, "checkpoint_freq": 4, "precision": "auto", "lr": 1e-2}
    options["compile"], write = DEVICE.type == "cuda", RunFolder.write_records

    def losses(name):
        torch.compiler.reset()
        fit(data, tmp_path / name, **options)
        return torch.tensor([record["loss"] for record in outcomes(tmp_path / name)])

    whole = losses("whole")
    with monkeypatch.context() as patch, pytest.raises(ZeroDivisionError):
        patch.setattr(RunFolder, "write_records", lambda r, x: write(r, x) or 1 / (3 - len(x)))
        losses("resumed")
    assert outcomes(tmp_path / "resumed")[-1]["step"] == 8
    shutil.copytree(tmp_path / "resumed", tmp_path / "forgetful")
    resumed = losses("resumed")
    monkeypatch.setattr(torch.optim.Adam, "load_state_dict", lambda *_: None)
    # A GPU's sums are not repeatable, so the limit is a share of what a lost state changes.
    assert (resumed - whole).norm() < 0.2 * (losses("forgetful") - whole).norm()


def test_the_seed_reaches_the_device_and_the_callers_state_is_kept(
    data, small, tmp_path, monkeypatch
):
    draws, update = [], Method.update

    def drawing(*arguments):
        draws.append(torch.rand(1, device=DEVICE).item())
        return update(*arguments)

    monkeypatch.setattr(Method, "update", drawing)
    for number, seed in enumerate([1, 1, 2]):
        torch.manual_seed(number)
        fit(data, tmp_path / str(number), steps=1, seed=seed, **small)
        after = torch.rand(1, device=DEVICE)
        torch.manual_seed(number)
        assert after.item() == torch.rand(1, device=DEVICE).item()
    assert draws[0] == draws[1] != draws[2]


@pytest.mark.parametrize("train", [partial(fit, steps=3), partial(auto, minutes=0.2)])
def test_a_new_model_is_on_the_device_and_takes_images_from_the_cpu(train, data, small, tmp_path):
    model, x = train(data, tmp_path, test_domain="art", **small), torch.randn(2, 3, 32, 32)
    assert_close(model(x), load(tmp_path)(x), atol=5e-3, rtol=0)
    assert model.check(data / "art")["images"] == 30
    adapted = model.adapt(unlabelled=data / "art", labelled=data / "photo")
    assert len(adapted.classify(data / "art")) == 30
    assert {p.device.type for m in (model, adapted) for p in m.parameters()} == {DEVICE.type}


@needs_cuda
@needs_domainbed
def test_stock_train_runs_on_the_gpu_unless_told_otherwise(data, small, tmp_path):
    losses = []
    for name in ("", "cpu"):
        job, words = make_job(tmp_path / f"on-{name}", data, "SVPT", small)
        command = "-m", "domainbed.scripts.train", *words, "--output_dir", job
        assert f"running on {name or 'cuda'}" in python(*command, env={"CSVPT_DEVICE": name}).stdout
        losses.append(outcomes(job)[0]["loss"])
    assert losses[0] == pytest.approx(losses[1], abs=5e-3)


@needs_domainbed
def test_a_stock_sweep_gives_a_table(data, clip, tmp_path):
    hparams, names = {"backbone": clip, "batch_size": 4}, ["CSVPT", "SVPTShallow", "ERM"]
    launch = python(*sweep_arguments(data.parent, tmp_path, "csvpt", names, hparams, 20))
    assert f"running on {DEVICE.type}" in launch.stderr
    devices = [json.loads(path.read_text())["device"] for path in tmp_path.glob("*/run.json")]
    assert [device.partition(":")[0] for device in devices] == [DEVICE.type] * 12
    table = python("-m", "domainbed.scripts.collect_results", "--input_dir", tmp_path).stdout
    for name in names:
        assert re.search(rf"^{name}( +[\d.]+ \+/- 0\.0){{4}} +[\d.]+", table, re.M), table


@needs_cuda
def test_cuda_graphs_allow_two_forward_passes_in_a_step(clip, replays):
    methods = [build("VPT", clip, precision="fp32", compile=c).to(DEVICE) for c in (True, False)]
    for x, y in [batch(12) for _ in range(6)]:
        for method in methods:
            method.optimizer.zero_grad()
            (method.losses(x, y)["loss"] + method.losses(x.flip(3), y)["loss"]).backward()
        assert_close(*(method.model.prompts.common.grad for method in methods), atol=1e-4, rtol=0)
    assert replays or IS_SIMULATED


@needs_cuda
def test_fp32_convolutions_are_not_rounded_to_tf32():
    layer, x = torch.nn.Conv2d(3, 768, 16, 16), torch.randn(64, 3, 224, 224)
    found = run_in("fp32", copy.deepcopy(layer).to(DEVICE), x.to(DEVICE)).cpu()
    assert_close(found, layer(x), atol=2e-5, rtol=0)
    assert torch.backends.cudnn.allow_tf32  # the host program's setting is left as it was


@pytest.mark.parametrize("algorithm", ["CSVPTFast", "LogisticProbe", "CoOp"])
def test_a_run_on_cached_activations_ends_as_on_the_cpu(algorithm, data, small, tmp_path):
    options = usable(algorithm, small | {"prompt_layers": 2})
    options |= {"algorithm": algorithm, "steps": 9, "checkpoint_freq": 4}
    fit(data, tmp_path / "here", **options)
    code = f"from domainbed_csvpt import fit; fit({str(data)!r}, 'cpu', **{options})"
    cpu_only = {"CSVPT_DEVICE": "cpu", "CSVPT_CACHE": tmp_path / "cache"}
    python("-c", code, cwd=tmp_path, env=cpu_only)
    losses = [[record["loss"] for record in outcomes(tmp_path / name)] for name in ("here", "cpu")]
    assert losses[0] == pytest.approx(losses[1], abs=5e-3)
