"""What devices and compilers do, on a machine that has none of them."""

import os
import re

import pytest
import torch
from functorch.compile import nop
from support import (
    ROOT,
    fit_any,
    make_job,
    needs_domainbed,
    new_method,
    outcomes,
    python,
    randomise,
)
from torch._dynamo.backends.common import aot_autograd
from torch.utils.data import Dataset

from domainbed_csvpt import fit, hardware
from domainbed_csvpt.backbones.block import Block
from domainbed_csvpt.bridge import dataset_feed
from domainbed_csvpt.data import feeds
from domainbed_csvpt.errors import RunError
from domainbed_csvpt.methods.base import Method
from domainbed_csvpt.model import encoder
from domainbed_csvpt.overrides import overridden
from domainbed_csvpt.sweep.engines import local


def test_every_algorithm_runs_and_resumes_on_a_pretend_gpu(tmp_path):
    arguments = "-q", "--tb=short", "-p", "no:cacheprovider", "--basetemp", tmp_path / "runs"
    python(
        "-m",
        "pytest",
        *arguments,
        ROOT / "tests/on_pretend_cuda.py",
        env={"CUDA_VISIBLE_DEVICES": ""},
    )


@needs_domainbed
def test_stock_algorithms_that_know_only_cuda_get_no_mps(monkeypatch):
    from domainbed import algorithms

    from domainbed_csvpt.bridge import baselines

    monkeypatch.setattr(baselines, "default_device", lambda: torch.device("mps"))
    names = ["DANN", "CDANN", "SagNet", "RSC", "Transfer", "ERM", "CSVPT"]
    found = [baselines.device_for(vars(algorithms)[name]).type for name in names]
    assert found == ["cpu"] * 5 + ["mps"] * 2


@pytest.mark.parametrize("setting", ["auto", True])
def test_a_compiler_that_cant_build_stops_only_a_run_that_insists(
    setting, clip, monkeypatch, capsys
):
    def no_headers(*_, **__):
        raise OSError("Python.h: No such file or directory")

    compile_ = torch.compile
    monkeypatch.setattr(torch, "compile", lambda code, **_: compile_(code, backend=no_headers))
    monkeypatch.setattr(encoder, "_should_compile", lambda *_: True)
    method, batch = (
        new_method("VPT", clip, compile=setting),
        (torch.ones(2, 3, 32, 32), torch.arange(2)),
    )
    if setting is True:
        with pytest.raises(RunError, match=r"Python\.h.*compile=false"):
            method.update([batch])
    else:
        first, second = (method.update([batch])["loss"] for _ in range(2))
        assert second < first and capsys.readouterr().err.count("goes on uncompiled") == 1


def test_doctor_launches_a_kernel(csvpt, clip, monkeypatch):
    def no_kernels(*_):
        raise RuntimeError("CUDA error: no kernel image is available for execution on the device")

    for slow in ("_hook", "_domainbed"):
        monkeypatch.setattr(f"domainbed_csvpt.cli.doctor_setup.{slow}", str)
    monkeypatch.setattr(torch.Tensor, "softmax", no_kernels)
    hardware.check_device.cache_clear()
    assert "device     PROBLEM" in csvpt("doctor", "--set", f"backbone={clip}").out


def out_of_gpu_memory(*_):
    raise torch.OutOfMemoryError("CUDA out of memory. Tried to allocate 2.00 GiB")


@pytest.mark.parametrize(
    "update",
    [
        lambda *_: torch.empty(2**60, dtype=torch.uint8),
        lambda *_: bytearray(2**60),
        out_of_gpu_memory,
    ],
)
def test_running_out_of_memory_is_one_line_that_names_what_to_lower(
    update, csvpt, data, clip, tmp_path, monkeypatch
):
    monkeypatch.setattr(Method, "update", update)
    message = "out of memory: lower batch_size"
    with pytest.raises(RunError, match=message):
        fit(data, tmp_path / "a", backbone=clip)
    federate = (
        "federate",
        data,
        "--out",
        tmp_path / "b",
        "--algorithm",
        "VPT",
        "--set",
        f"backbone={clip}",
    )
    assert message in csvpt(*federate, status=1).err.splitlines()[-1]


class Pids(Dataset):
    def __len__(self):
        return 4

    def __getitem__(self, number):
        return torch.tensor(number), os.getpid()


def test_scored_splits_share_their_workers(monkeypatch):
    monkeypatch.setattr(dataset_feed, "usable_cores", lambda: 2)
    feed, pids = dataset_feed.DatasetFeed([Pids()], torch.device("cpu")), set()
    for images in ([0, 1], [2], [3, 0]):
        [(x, pid)] = feed.batches(feeds.plain_requests(0, torch.tensor(images).numpy()))
        assert x.tolist() == images
        pids |= set(pid.tolist())
    assert len(pids) == 1 and os.getpid() not in pids


def test_passes_of_many_shapes_leave_the_compiler_for_the_training_step(clip, monkeypatch):
    compiled = []

    def spy(code, **_):
        return lambda self, x: compiled.append((len(x), torch.is_grad_enabled())) or code(self, x)

    monkeypatch.setattr(torch, "compile", spy)
    method = new_method("VPT", clip, compile=True)
    with torch.no_grad():
        for size in range(1, 10):
            method.predict(torch.ones(size, 3, 32, 32))
    method.update([(torch.ones(2, 3, 32, 32), torch.arange(2))])
    assert set(compiled) == {(2, True)}


@pytest.mark.parametrize("setting", ["auto", True])
def test_a_backward_pass_that_cant_be_compiled_falls_back_too(setting, clip, monkeypatch, capsys):
    def no_kernel(*_):
        raise OSError("no backward kernel")

    backend, compile_ = aot_autograd(fw_compiler=nop, bw_compiler=no_kernel), torch.compile
    torch.compiler.reset()
    monkeypatch.setattr(torch, "compile", lambda code, **_: compile_(code, backend=backend))
    eager = randomise(new_method("VPT", clip, compile=False))
    batch = torch.randn(2, 3, 32, 32), torch.arange(2)
    expected = [eager.update([batch]) for _ in range(2)]
    monkeypatch.setattr(encoder, "_should_compile", lambda *_: True)
    method = randomise(new_method("VPT", clip, compile=setting))
    if setting is True:
        with pytest.raises(RunError, match=r"no backward kernel.*compile=false"):
            method.update([batch])
    else:
        assert [method.update([batch]) for _ in range(2)] == expected
        assert capsys.readouterr().err.count("goes on uncompiled") == 1


@pytest.mark.skipif(not hasattr(torch.backends.cudnn, "conv"), reason="this torch lacks the flag")
@pytest.mark.parametrize("asked", ["tf32", "ieee"])
def test_the_host_programs_convolution_precision_is_set_aside_and_restored(asked):
    with overridden(conv := torch.backends.cudnn.conv, "fp32_precision", asked):
        with hardware.without_tf32(torch.device("cuda")):
            assert conv.fp32_precision == "ieee"
        assert conv.fp32_precision == asked


@pytest.fixture
def two_gpus(monkeypatch):
    """Torch finds two GPUs, but has no kernels for them."""

    def ones(*shape, device=None, ones=torch.ones):
        if str(device).startswith("cuda"):
            raise RuntimeError("CUDA error: no kernel image is available")
        return ones(*shape, device=device)

    monkeypatch.setattr(torch, "ones", ones)
    monkeypatch.setattr(torch.accelerator, "is_available", lambda: True)
    monkeypatch.setattr(torch.accelerator, "current_accelerator", lambda: torch.device("cuda"))
    monkeypatch.setattr(torch.cuda, "device_count", lambda: 2)
    monkeypatch.setattr(torch.cuda, "set_device", lambda _: None)
    hardware.check_device.cache_clear()


@pytest.mark.parametrize(
    ("name", "message"),
    [
        ("", "cuda can't run torch .*no kernel image.*CSVPT_DEVICE=cpu"),
        (" CUDA:1 ", "cuda:1 can't run torch"),
        ("cuda:2", "the last GPU is cuda:1"),
        ("mps", "finds no such device"),
        ("gpu", "should be cpu, mps, cuda or cuda:N"),
        ("cuda:-1", "should be cpu"),
    ],
)
def test_a_device_that_cant_be_used_is_one_line_before_any_work(
    name, message, two_gpus, csvpt, data, tmp_path, monkeypatch
):
    monkeypatch.setenv("CSVPT_DEVICE", name)
    for command in ("fit", "auto"):
        [line] = csvpt(command, data, "--out", tmp_path / "run", status=2).err.splitlines()
        assert re.search(message, line) and not (tmp_path / "run").exists()


@pytest.mark.parametrize(
    ("name", "expected"), [("cuda", ["4", "7"]), ("cuda:1", ["7"]), ("cpu", [""])]
)
def test_a_sweep_has_workers_on_the_named_device_alone(name, expected, two_gpus, monkeypatch):
    monkeypatch.setenv("CSVPT_DEVICE", name)
    monkeypatch.setenv("CUDA_VISIBLE_DEVICES", "4,7")
    found = [(e["CUDA_VISIBLE_DEVICES"], e["CSVPT_DEVICE"]) for e in local.worker_environments()]
    assert found == [(gpu, name.partition(":")[0]) for gpu in expected]


FAULTY = """
from domainbed_csvpt import Method

faults = []

class Faulty(Method):
    def update(self, *arguments):
        if faults or self.settings.lr == 0.5:  # as on CUDA, a fault lasts as long as its process
            faults.append(RuntimeError("CUDA error: an illegal memory access was encountered"))
            raise faults[0]
        return super().update(*arguments)
"""


@needs_domainbed
def test_the_job_after_a_cuda_fault_gets_a_new_worker(data, clip, tmp_path):
    (tmp_path / "faulty.py").write_text(FAULTY)
    for lr in (0.5, 0.6):  # jobs run in the order of their settings
        make_job(tmp_path / f"sweep/{lr}", data, "Faulty", {"backbone": clip, "lr": lr}, steps=1)
    command = "-m", "domainbed_csvpt.cli", "resume", tmp_path / "sweep"
    err = python(*command, status=1, env={"CSVPT_METHODS": tmp_path / "faulty.py"}).stderr
    assert "csvpt: running on " in err and "1 of 2 jobs failed" in err and "illegal memory" in err
    assert (tmp_path / "sweep/0.6/done").exists()


@pytest.mark.parametrize("algorithm", ["CSVPT", "LinearProbe", "MIRO"])
def test_scoring_halves_a_batch_that_does_not_fit(algorithm, data, small, tmp_path, monkeypatch):
    def run(name):
        monkeypatch.setenv("CSVPT_CACHE", str(tmp_path / f"cache-{name}"))
        model = fit_any(data, tmp_path / name, algorithm=algorithm, steps=3, **options)
        scores = [[*answer["probabilities"].values()] for answer in model.classify(data / "art")]
        last = outcomes(tmp_path / name)[-1]
        return torch.tensor(scores), {key: last[key] for key in last if key.endswith("_acc")}

    def fits_three(adapter, images, forward=encoder.InputAdapter.forward):
        return out_of_gpu_memory() if len(images) > 3 else forward(adapter, images)

    options = small | {"batch_size": 1, "test_domain": "art"}
    expected = run("whole")
    monkeypatch.setattr(encoder.InputAdapter, "forward", fits_three)
    torch.testing.assert_close(run("halved"), expected)


def test_attention_on_mps_gets_contiguous_tensors(clip, monkeypatch):
    class OnMps(torch.Tensor):
        device = torch.device("mps")

    def attention(*parts):
        assert all(part.is_contiguous() for part in parts)
        return parts[2]

    vit = new_method("VPT", clip).backbone.vit
    block, x = Block(vit.parts(vit.blocks[0]), torch.float32), torch.randn(2, 5, 2, 16)
    monkeypatch.setattr(torch.nn.functional, "scaled_dot_product_attention", attention)
    assert torch.equal(block._attend(*[x.transpose(1, 2).as_subclass(OnMps)] * 3), x.flatten(2))
