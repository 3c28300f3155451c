"""What earlier releases stored still opens. Never make these fixtures again: add new ones.

fixtures/format-1 is a sweep of two like jobs: one finished, and one stopped after step 2 of 6.
"""

import shutil

import pytest
import torch
from safetensors.torch import load_file
from support import CLASSES, ROOT, draw_dataset, needs_domainbed, read_records

from domainbed_csvpt import load


@pytest.fixture(autouse=True)
def stored(tmp_path, monkeypatch):
    monkeypatch.chdir(shutil.copytree(ROOT / "tests/fixtures/format-1", tmp_path / "copy"))
    draw_dataset(tmp_path / "copy/data/PACS", suffix="bmp")


@pytest.mark.parametrize("file", ["model.safetensors", "model.pkl"])
def test_a_format_1_model_gives_the_logits_that_it_gave(file):
    model, expected = load(f"sweep/finished/{file}"), load_file("logits.safetensors")
    assert model.classes == CLASSES
    torch.testing.assert_close(model(expected["images"]), expected[file], atol=1e-4, rtol=0)


@needs_domainbed
def test_a_format_1_job_goes_on_from_its_checkpoint(tmp_path):
    from domainbed_csvpt.bridge.job import run_job

    stopped, finished = (tmp_path / "copy/sweep" / name for name in ("stopped", "finished"))
    before = read_records(stopped)
    assert run_job(str(stopped), False).state == "done"
    assert read_records(stopped)[:2] == before
    losses = [[record["loss"] for record in read_records(job)] for job in (stopped, finished)]
    assert losses[0] == pytest.approx(losses[1], abs=1e-3)
