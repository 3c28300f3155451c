"""What devices and compilers do, on a machine that has none of them."""

import os

import pytest
import torch
from support import ROOT, needs_domainbed, new_method, python
from torch.utils.data import Dataset

from domainbed_csvpt import fit
from domainbed_csvpt.data import feeds
from domainbed_csvpt.errors import RunError
from domainbed_csvpt.methods.base import Method
from domainbed_csvpt.model import encoder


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
    monkeypatch.setattr(feeds, "usable_cores", lambda: 2)
    feed, pids = feeds.DatasetFeed([Pids()], torch.device("cpu")), set()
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
    assert compiled == [(2, True)]
