import os
import sys
from contextlib import nullcontext
from types import SimpleNamespace

import pytest
import torch
from hypothesis import settings
from support import (
    DOMAINBED,
    HAS_DOMAINBED,
    draw_dataset,
    finished_jobs,
    make_job,
    python,
    save_clip,
    save_timm,
)

from domainbed_csvpt.cli.commands import main
from domainbed_csvpt.model.encoder import Encoder
from domainbed_csvpt.sweep.runner import ENGINES

settings.register_profile("seeded", derandomize=True, deadline=None, max_examples=40, database=None)
settings.load_profile("seeded")

torch.set_num_threads(1)  # each core has a pytest process of its own
os.environ["PYTHONDONTWRITEBYTECODE"] = "1"  # nothing is written into DomainBed's checkout
os.environ["ORT_DISABLE_TELEMETRY"] = "1"  # onnxruntime would report to its makers
sys.dont_write_bytecode = True
if HAS_DOMAINBED:
    sys.path.append(str(DOMAINBED))


@pytest.fixture(scope="session", autouse=True)
def private_cache(tmp_path_factory):
    os.environ["CSVPT_CACHE"] = str(tmp_path_factory.mktemp("cache"))
    os.environ.pop("CSVPT_CACHE_GB", None)


@pytest.fixture(scope="session")
def clip(tmp_path_factory):
    return save_clip(tmp_path_factory.mktemp("clip"))


@pytest.fixture(scope="session")
def timm_vit(tmp_path_factory):
    return save_timm(tmp_path_factory.mktemp("timm") / "vit", reg_tokens=2, init_values=0.5)


@pytest.fixture(scope="session")
def data(tmp_path_factory):
    """Named PACS, so that DomainBed reads it with `--data_dir` set to its parent."""
    return draw_dataset(tmp_path_factory.mktemp("data") / "PACS")


@pytest.fixture(scope="session")
def fresh(tmp_path_factory):
    """Other images of the same kind as `data`."""
    return draw_dataset(tmp_path_factory.mktemp("fresh") / "PACS", seed=1)


@pytest.fixture
def own_data(tmp_path):
    return draw_dataset(tmp_path / "data" / "PACS")


@pytest.fixture
def small(clip):
    """Settings under which a step takes milliseconds."""
    return {"backbone": clip, "batch_size": 4, "n_prompts": 3, "precision": "fp32"}


@pytest.fixture
def encoded(monkeypatch, tmp_path):
    """The sizes of the batches that any backbone is given, from an empty cache on."""

    class Sizes(list):
        stop_after = None

    def counted(encoder, x, *more):
        if len(sizes) == sizes.stop_after:
            raise KeyboardInterrupt
        sizes.append(x.shape[0])
        return encode(encoder, x, *more)

    sizes, encode = Sizes(), Encoder.__call__
    monkeypatch.setattr(Encoder, "__call__", counted)
    monkeypatch.setenv("CSVPT_CACHE", str(tmp_path / "cache"))
    return sizes


@pytest.fixture
def csvpt(monkeypatch, capsys):
    """Runs the command in this process."""

    def run(*arguments, status=0):
        capsys.readouterr()
        monkeypatch.setattr(sys, "argv", ["csvpt", *map(str, arguments)])
        with pytest.raises(SystemExit) as stop:
            main()
        out, err = capsys.readouterr()
        assert (stop.value.code or 0) == status, out + err
        return SimpleNamespace(out=out, err=err)

    return run


@pytest.fixture
def in_process(monkeypatch):
    """Has the `csvpt` launcher run its jobs in this process, to save a worker's start-up."""
    engine = nullcontext(lambda tasks: ([task()] for task in tasks))
    monkeypatch.setitem(ENGINES, "csvpt", lambda: engine)
    monkeypatch.setattr("gc.collect", lambda: 0)  # it takes longer than a tiny job


@pytest.fixture(scope="session")
def unbroken_jobs(data, clip, tmp_path_factory):
    """Jobs to interrupt: a way to lay them out, and their results when left alone."""

    def lay_out(sweep):
        hparams = {"backbone": clip, "batch_size": 4}
        length = {"steps": 30, "checkpoint_freq": 5}
        names = ("CSVPT", "SVPT", "VPT")
        return [make_job(sweep / name, data, name, hparams, **length)[0] for name in names]

    sweep = tmp_path_factory.mktemp("unbroken")
    lay_out(sweep)
    python("-m", "domainbed_csvpt.cli", "resume", sweep)
    results = finished_jobs(sweep)
    assert len(results) == 3
    return SimpleNamespace(lay_out=lay_out, results=results)
