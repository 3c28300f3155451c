"""What earlier releases stored still opens. Never make these fixtures again: add new ones.

fixtures/format-1 was written at 6f8b9cf. `sweep` has two like jobs, one finished and one stopped
after step 2 of 6. `runs` has each of its `commands.json` finished, and killed in mid-course. `grid`
is `grid.toml` killed in its second job, and `grid-records.json` what it gave when left alone.

`runs-98c3f22` was written at 98c3f22, with its absolute paths made relative. It has each of its
`commands.json` finished, all but `LogisticProbe` also killed, and `CSVPTFast` exported.

`runs-c5fc606` was written at c5fc606 in the same way. Its `sweep` is `sweep.toml` killed in its
first job, and `sweep-records.json` is what that gave when left alone.
"""

import json
import shutil
from pathlib import Path
from unittest.mock import ANY

import pytest
import torch
from safetensors.torch import load_file
from support import CLASSES, ROOT, draw_dataset, needs_domainbed, outcomes, read_records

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
    from domainbed_csvpt.sweep.execution import run_job

    stopped, finished = (tmp_path / "copy/sweep" / name for name in ("stopped", "finished"))
    before = read_records(stopped)
    assert run_job(str(stopped), False).state == "done"
    assert read_records(stopped)[:2] == before
    losses = [[record["loss"] for record in read_records(job)] for job in (stopped, finished)]
    assert losses[0] == pytest.approx(losses[1], abs=1e-3)


def assert_same_records(found, expected):
    """Sums round otherwise on another processor or torch, and later releases may record more."""
    for ours, theirs in zip(found, expected, strict=True):
        assert ours["hparams"].items() >= (theirs["hparams"] | {"backbone": ANY}).items()
        numbers = {k: v for k, v in theirs.items() if isinstance(v, int | float)}
        numbers = {k: v for k, v in numbers.items() if k not in ("step_time", "mem_gb")}
        assert {key: ours[key] for key in numbers} == pytest.approx(numbers, abs=5e-4)


@pytest.mark.parametrize("name", ["CSVPTPlus", "MIRO", "DiPrompT"])
def test_a_format_1_run_opens_and_a_killed_one_ends_as_the_finished_one(name, csvpt):
    command = json.loads(Path("runs/commands.json").read_text())[name].split()
    finished, killed = Path("runs", name, "finished"), Path("runs", name, "killed")
    before, expected = read_records(killed), load_file("runs/logits.safetensors")
    for run in (finished, killed):
        csvpt(*command, "--out", run)
        torch.testing.assert_close(load(run)(expected["images"]), expected[name], atol=1e-3, rtol=0)
    assert 0 < len(before) < len(read_records(killed))
    assert read_records(killed)[: len(before)] == before
    assert_same_records(read_records(killed), read_records(finished))
    assert "a repeat of" in csvpt("report", finished.parent).out


def test_only_a_run_of_the_first_release_keeps_its_defaults(csvpt):
    command = json.loads(Path("runs/commands.json").read_text())["CSVPTPlus"].split()
    csvpt(*command, "--out", "new")
    assert not read_records(Path("new"))[0]["hparams"]["averaging"]
    csvpt(*command, "--out", "asked", "--set", "averaging=true")
    assert "averaging is True there" in csvpt(*command, "--out", "asked", status=2).err


@needs_domainbed
def test_new_jobs_in_a_format_1_sweep_keep_its_defaults(csvpt, in_process):
    assert "All 8 jobs" in csvpt("sweep", "grid.toml", "--out", "grid", "--set", "n_trials=2").out
    firsts = [read_records(job)[0] for job in Path("grid").glob("*/*")]
    plus = [r["hparams"]["averaging"] for r in firsts if r["args"]["algorithm"] == "CSVPTPlus"]
    assert plus == [True] * 4


@needs_domainbed
@pytest.mark.parametrize("command", ["resume grid", "sweep grid.toml --out grid"])
def test_a_format_1_sweep_ends_as_it_would_have(command, csvpt, in_process):
    assert "All 4 jobs" in csvpt(*command.split()).out
    expected = json.loads(Path("grid-records.json").read_text())
    for job in Path("grid").glob("*/*"):
        records = outcomes(job)
        name = "{algorithm} {hparams_seed}".format(**records[0]["args"])
        assert_same_records(records, expected.pop(name))
    assert not expected and "Left out" not in csvpt("report", "grid").out


SECOND = Path("runs-98c3f22")


def second_command(name):
    return json.loads((SECOND / "commands.json").read_text())[name].split()


def assert_same_logits(run, name, tolerance):
    model, expected = load(run), load_file(SECOND / "logits.safetensors")
    logits = model(expected[f"images{model.image_size}"])
    torch.testing.assert_close(logits, expected[name], atol=tolerance, rtol=0)


@pytest.mark.parametrize("name", ["auto", "CSVPT", "CSVPTFast", "LogisticProbe"])
def test_a_finished_run_of_98c3f22_gives_its_logits_and_counts_as_done(name, csvpt):
    run = SECOND / name / "finished"
    before = {path: path.read_bytes() for path in run.iterdir()}
    assert_same_logits(run, name, 1e-4)
    assert f"The model is in {run}" in csvpt(*second_command(name), "--out", run).out
    assert {path: path.read_bytes() for path in before} == before
    assert "90 images are left out" in csvpt("evaluate", run, "data/PACS").err


@pytest.mark.parametrize("name", ["CSVPT", "CSVPTFast"])
def test_a_killed_run_of_98c3f22_ends_as_the_finished_one(name, csvpt):
    killed = SECOND / name / "killed"
    before = read_records(killed)
    csvpt(*second_command(name), "--out", killed)
    assert 0 < len(before) < len(read_records(killed))
    assert read_records(killed)[: len(before)] == before
    assert_same_records(read_records(killed), read_records(SECOND / name / "finished"))
    assert_same_logits(killed, name, 1e-3)


def test_a_killed_auto_of_98c3f22_is_finished_by_the_same_command(csvpt):
    """What `auto` tries depends on the clock, so its model need not be the finished run's."""
    killed = SECOND / "auto" / "killed"
    csvpt(*second_command("auto"), "--out", killed)
    assert load(killed).classes == CLASSES and (killed / "done").exists()
    assert json.loads((killed / "auto.json").read_text())["test"]["photo"]["accuracy"] > 0.6


def test_a_folder_exported_at_98c3f22_opens_without_the_published_weights():
    shutil.rmtree("weights")
    assert_same_logits(SECOND / "exported", "CSVPTFast", 1e-4)


THIRD = Path("runs-c5fc606")
OLD_DEFAULTS = "prompt_init=stable head_lr_scale=1"


def test_a_run_of_c5fc606_keeps_its_start_and_its_rates(csvpt, monkeypatch):
    command = json.loads((THIRD / "commands.json").read_text())["CSVPTShallow"].split()
    finished, killed = (THIRD / "CSVPTShallow" / name for name in ("finished", "killed"))
    expected = read_records(finished)
    assert len(read_records(killed)) == 2
    newer = csvpt(*command, "--out", killed, "--set", "common_lr_scale=50", status=2)
    assert "common_lr_scale is 1.0 there" in newer.err
    for run in (finished, killed):
        csvpt(*command, "--out", run)
        assert_same_records(read_records(run), expected)
    assert "a repeat of" in csvpt("report", finished.parent).out

    # As a benchmark, the data keep the splits and the augmentation that every folder had then.
    monkeypatch.setattr("domainbed_csvpt.data.benchmarks.Benchmark.is_whole", lambda *_: True)
    csvpt(*command, "--out", "new")
    csvpt(*command, "--out", "asked", *(f"--set={setting}" for setting in OLD_DEFAULTS.split()))
    old, new, asked = ([r["loss"] for r in read_records(Path(f))] for f in (killed, "new", "asked"))
    assert asked == pytest.approx(old, abs=1e-4) and new != pytest.approx(old, abs=5e-4)
    for run in (killed, "asked"):
        torch.testing.assert_close(
            *(load(r).state_dict() for r in (run, finished)), atol=2e-3, rtol=0
        )


@needs_domainbed
@pytest.mark.parametrize("command", ["resume", f"sweep {THIRD}/sweep.toml --out"])
def test_a_sweep_of_c5fc606_keeps_its_defaults_in_jobs_that_had_not_begun(
    command, csvpt, in_process
):
    assert len(list(THIRD.glob("sweep/*/results.jsonl"))) == 1
    assert "All 3 jobs" in csvpt(*command.split(), THIRD / "sweep").out
    expected = json.loads((THIRD / "sweep-records.json").read_text())
    for path in THIRD.glob("sweep/*/results.jsonl"):
        records = outcomes(path.parent)
        assert_same_records(records, expected.pop(records[0]["args"]["algorithm"]))
    assert not expected
