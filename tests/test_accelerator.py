"""These run where there is a GPU or Apple's MPS."""

import copy

import numpy as np
import pytest
import torch
from support import TRAINED, new_method, outcomes, python, randomise
from torch.testing import assert_close

from domainbed_csvpt import fit
from domainbed_csvpt.config import EVAL_BATCH_SIZE
from domainbed_csvpt.data.feeds import BatchRequest, ImageFeed
from domainbed_csvpt.data.folders import read_domains
from domainbed_csvpt.hardware import default_device, run_in

DEVICE = default_device()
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


@needs_cuda
def test_cuda_graphs_train_and_evaluate_as_eager_code_does(clip):
    methods = [build("CSVPT", clip, precision="fp32", compile=c).to(DEVICE) for c in (True, False)]
    for _ in range(3):
        for minibatch in [batch(12) for _ in range(4)]:
            losses = [method.train().update([minibatch]) for method in methods]
            assert_close(*losses, atol=5e-3, rtol=0)
        x, _ = batch(EVAL_BATCH_SIZE)
        with torch.no_grad():
            assert_close(*(method.eval().predict(x) for method in methods), atol=2e-2, rtol=0)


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


def test_fit_resumes(data, small, tmp_path, monkeypatch):
    options = small | {"steps": 9, "checkpoint_freq": 4, "precision": "auto"}
    fit(data, tmp_path / "a", **options)
    with monkeypatch.context() as patch, pytest.raises(TypeError):
        patch.setattr("domainbed_csvpt.runs.folder.RunFolder.write_records", None)
        fit(data, tmp_path / "b", **options)
    fit(data, tmp_path / "b", **options)
    losses = [[record["loss"] for record in outcomes(tmp_path / name)] for name in "ab"]
    assert losses[0] == pytest.approx(losses[1], abs=1e-2)


@needs_cuda
def test_cuda_graphs_allow_two_forward_passes_in_a_step(clip):
    methods = [build("VPT", clip, precision="fp32", compile=c).to(DEVICE) for c in (True, False)]
    for x, y in [batch(12) for _ in range(6)]:
        for method in methods:
            method.optimizer.zero_grad()
            (method.losses(x, y)["loss"] + method.losses(x.flip(3), y)["loss"]).backward()
        assert_close(*(method.model.prompts.common.grad for method in methods), atol=1e-4, rtol=0)


@needs_cuda
def test_fp32_convolutions_are_not_rounded_to_tf32():
    layer, x = torch.nn.Conv2d(3, 768, 16, 16), torch.randn(64, 3, 224, 224)
    found = run_in("fp32", copy.deepcopy(layer).to(DEVICE), x.to(DEVICE)).cpu()
    assert_close(found, layer(x), atol=2e-5, rtol=0)
    assert torch.backends.cudnn.allow_tf32  # the host program's setting is left as it was


@pytest.mark.parametrize("algorithm", ["CSVPTFast", "LogisticProbe", "CoOp"])
def test_a_run_on_cached_activations_ends_as_on_the_cpu(algorithm, data, small, tmp_path):
    options = small | {"algorithm": algorithm, "steps": 9, "checkpoint_freq": 4, "prompt_layers": 2}
    fit(data, tmp_path / "here", **options)
    code = f"from domainbed_csvpt import fit; fit({str(data)!r}, 'cpu', **{options})"
    cpu_only = {"CUDA_VISIBLE_DEVICES": "", "CSVPT_CACHE": tmp_path / "cache"}
    python("-c", code, cwd=tmp_path, env=cpu_only)
    losses = [[record["loss"] for record in outcomes(tmp_path / name)] for name in ("here", "cpu")]
    assert losses[0] == pytest.approx(losses[1], abs=5e-3)
