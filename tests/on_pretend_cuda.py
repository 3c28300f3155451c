"""Run by test_devices.py, in a process of its own."""

from contextlib import nullcontext

import pretend_cuda
import pytest
import torch
from pretend_cuda import plugged_in
from support import ALGORITHMS, fit_any, make_job, needs_domainbed, read_records

from domainbed_csvpt import fit
from domainbed_csvpt.methods.registry import methods
from domainbed_csvpt.runs.folder import RunFolder
from domainbed_csvpt.sweep.execution import run_job
from domainbed_csvpt.training.loop import Loop

pretend_cuda.install()
LATE = {"prompt_layers": 2}
RUNS = [(name, LATE if name == "CSVPTFast" else {}) for name in ALGORITHMS]
RUNS += [
    ("CSVPTPlus", {"head_start": "means", "averaging": True, "blend": 0.5, "reference": True}),
    ("CSVPT", LATE | {"views": 1}),
]


def losses(folder):
    return [record["loss"] for record in read_records(folder)]


def test_the_device_refuses_what_cuda_refuses_and_counts_waits():
    with plugged_in() as device:
        x = torch.ones(2, device="cuda", requires_grad=True)
        assert x.device.type == "cuda" and x.cpu().is_cpu and x[0].is_cuda
        for mistake in (
            lambda: x + torch.ones(2),
            lambda: torch.ones(2)[x.long()],
            x.detach().numpy,
        ):
            with pytest.raises((RuntimeError, TypeError), match="cuda:0"):
                mistake()
        before = device.waits
        (x[:1] * torch.tensor(2.0)).sum().backward()
        assert x.grad.is_cuda and device.waits == before
        assert x.sum().item() == 2 and device.waits == before + 1


@pytest.mark.parametrize(("algorithm", "more"), RUNS, ids=str)
def test_a_run_moves_between_the_cpu_and_the_device_and_ends_as_on_the_cpu(
    algorithm, more, data, small, tmp_path, monkeypatch
):
    given = small | more | {"algorithm": algorithm, "steps": 21, "checkpoint_freq": 10}
    fit_any(data, tmp_path / "cpu", **given)
    write = RunFolder.write_records
    # It is stopped after each checkpoint, and goes on on the other side.
    for name, sides in (("a", (nullcontext, plugged_in)), ("b", (plugged_in, nullcontext))):
        monkeypatch.setenv("CSVPT_CACHE", str(tmp_path / f"cache-{name}"))
        with monkeypatch.context() as patch, sides[0](), pytest.raises(ZeroDivisionError):
            patch.setattr(
                RunFolder, "write_records", lambda run, records: write(run, records) or 1 / 0
            )
            fit_any(data, tmp_path / name, **given)
        with sides[1]():
            fit_any(data, tmp_path / name, **given)
        assert losses(tmp_path / name) == pytest.approx(losses(tmp_path / "cpu"), abs=2e-3)


@pytest.mark.parametrize("precision", ["bf16", "fp16"])
@pytest.mark.parametrize("algorithm", ["CSVPT", "CSVPTPlus", "CSVPTFast", "MIRO"])
def test_no_step_between_checkpoints_waits(
    algorithm, precision, data, small, tmp_path, monkeypatch
):
    waits, train = [], Loop.train

    def counting(loop, on_step, on_checkpoint):
        return train(loop, lambda _: waits.append(pretend_cuda.state.waits))

    monkeypatch.setattr(Loop, "train", counting)
    with plugged_in():
        fit_any(
            data, tmp_path, algorithm=algorithm, steps=6, **small | LATE | {"precision": precision}
        )
    assert waits[0] > 0 and waits[1] == waits[4] < waits[5]


@pytest.mark.parametrize(
    "algorithm", [n for n in methods(federated=True) if n[:3] not in "VPT SVP"]
)
def test_federated_methods_and_predict_run(algorithm, csvpt, data, clip, tmp_path):
    given = [f"--set={text}" for text in (f"backbone={clip}", "n_clients=4")]
    with plugged_in():
        csvpt("federate", data, "--out", tmp_path, "--rounds", 1, "--algorithm", algorithm, *given)
        assert csvpt("predict", tmp_path, data / "art/red").out.count("\n") == 10


@needs_domainbed
@pytest.mark.parametrize("algorithm", ["ERM", "DANN", "GroupDRO"])
def test_a_stock_job_goes_on_on_the_device(algorithm, data, small, tmp_path):
    job, _ = make_job(tmp_path, data, algorithm, small, steps=5, checkpoint_freq=2)
    assert run_job(str(job), False, 2).state == "paused"
    with plugged_in():
        assert run_job(str(job), False).state == "done", (job / "err.txt").read_text()


def test_the_seed_reaches_the_device_and_csvpt_device_can_refuse_it(
    data, small, tmp_path, monkeypatch, capsys
):
    with plugged_in() as device:
        assert next(fit(data, tmp_path / "a", steps=1, seed=7, **small).parameters()).is_cuda
        assert device.seed == 7 and "running on cuda: pretend, in fp32" in capsys.readouterr().err
        monkeypatch.setenv("CSVPT_DEVICE", "cpu")
        assert next(fit(data, tmp_path / "b", steps=1, seed=8, **small).parameters()).is_cpu
        assert device.seed == 7 and "running on cpu" in capsys.readouterr().err
