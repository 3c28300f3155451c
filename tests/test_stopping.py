"""patience and halving."""

import json
import re
import shutil
from contextlib import nullcontext
from pathlib import Path

import pytest
from support import needs_domainbed, outcomes, python, read_records

from domainbed_csvpt import fit
from domainbed_csvpt.runs.folder import RunFolder
from domainbed_csvpt.runs.records import validation_accuracy
from domainbed_csvpt.sweep.engines.base import JobResult
from domainbed_csvpt.sweep.halving import rungs_of
from domainbed_csvpt.sweep.jobs import Job
from domainbed_csvpt.sweep.runner import ENGINES


def test_patience_ends_a_run_that_many_checkpoints_after_its_best(csvpt, data, small, tmp_path):
    given = small | {"steps": 60, "checkpoint_freq": 2, "lr": 0.02, "test_domain": "art"}
    fit(data, tmp_path / "whole", **given)
    fit(data, tmp_path / "short", patience=3, **given)
    scores = [validation_accuracy(record) for record in read_records(tmp_path / "whole")]
    end = next(
        i for i in range(3, len(scores)) if max(scores[i - 2 : i + 1]) <= max(scores[: i - 2])
    )
    short = read_records(tmp_path / "short")
    assert [validation_accuracy(record) for record in short] == scores[: end + 1] != scores
    shown = csvpt("report", tmp_path / "short").out
    assert "stopped early, by patience" in shown and "oracle selection\n" not in shown


def test_the_rungs_are_checkpoints():
    assert rungs_of(5001, 300) == [900, 1500, 2700] and rungs_of(301, 300) == []


@pytest.fixture
def sweep(csvpt, data, clip, tmp_path):
    (tmp_path / "s.toml").write_text(
        'datasets = ["PACS"]\nalgorithms = ["VPT"]\ntest_domains = ["A"]\nn_hparams = 8\n'
        f'steps = 17\ncheckpoint_freq = 2\nhalving = true\n[hparams]\nbackbone = "{clip}"\n'
        'batch_size = 4\nprecision = "fp32"'
    )

    def run(out, *more, status=0):
        places = "--data-dir", data.parent, "--out", tmp_path / out
        result = csvpt("sweep", tmp_path / "s.toml", *places, *more, status=status)
        found = [outcomes(done.parent) for done in (tmp_path / out).glob("*/done")]
        return result.err if status else {r[0]["args"]["hparams_seed"]: r for r in found}

    return run


@needs_domainbed
def test_halving_keeps_the_better_half_in_any_order_and_over_a_crash(
    sweep, csvpt, in_process, tmp_path, monkeypatch
):
    whole, halved = sweep("whole", "--set", "halving=false"), sweep("halved")
    alive, ends = list(range(8)), {}
    for step in (2, 4, 8):
        best = {
            n: max(validation_accuracy(r) for r in whole[n] if r["step"] <= step) for n in alive
        }
        alive.sort(key=lambda n: (-best[n], n))
        ends |= dict.fromkeys(alive[len(alive) // 2 :], step)
        alive = alive[: len(alive) // 2]
    assert {n: records[-1]["step"] for n, records in halved.items()} == ends | {alive[0]: 16}
    assert [r["loss"] for r in halved[alive[0]]] == [r["loss"] for r in whole[alive[0]]]

    calls = []

    def backwards_and_crashing(tasks):
        for task in reversed(tasks):
            calls.append(task)
            if len(calls) in (5, 11, 17):
                raise OSError("crash")
            yield [task()]

    monkeypatch.setitem(ENGINES, "csvpt", lambda: nullcontext(backwards_and_crashing))
    sweep("broken", status=1)
    for status in (1, 1, 0):
        csvpt("resume", tmp_path / "broken", status=status)
    assert sweep("broken") == halved

    lines = map(json.loads, csvpt("report", tmp_path / "halved", "--json").out.splitlines())
    assert {line["selection"] for line in lines} == {"training-domain", "test-domain"}
    assert "stopped early, by halving" in csvpt("report", tmp_path / "halved").out
    assert len(list(tmp_path.glob("halved/*/model.safetensors"))) == 8
    tables = python("-m", "domainbed.scripts.collect_results", "--input_dir", tmp_path / "halved")
    assert re.search(r"\nVPT +[\d.]+ \+/- 0.0", tables.stdout)


@needs_domainbed
def test_halving_waits_for_a_killed_draw_and_a_second_launcher_changes_nothing(
    sweep, csvpt, in_process, tmp_path, monkeypatch
):
    unbroken = sweep("unbroken")
    best = max(unbroken, key=lambda draw: len(unbroken[draw]))

    def killing(tasks):
        for task in tasks:
            is_killed = Job.read(Path(task.folder)).args["hparams_seed"] == best and task.until == 4
            yield [JobResult(task.folder, "failed", "signal 9") if is_killed else task()]

    def twice(tasks):  # another launcher has run each call just before
        yield from ([task() and task()] for task in tasks)

    monkeypatch.setitem(ENGINES, "csvpt", lambda: nullcontext(killing))
    assert "3 jobs wait" in sweep("killed", status=1)
    monkeypatch.setitem(ENGINES, "csvpt", lambda: nullcontext(twice))
    assert sweep("killed") == sweep("twice") == unbroken

    # One draw alone, or a search that has lost a folder, decides nothing.
    monkeypatch.setitem(ENGINES, "csvpt", lambda: nullcontext(lambda tasks: 1 / 0))
    with pytest.raises(ZeroDivisionError):
        sweep("parts")
    monkeypatch.setitem(ENGINES, "csvpt", lambda: nullcontext(twice))
    first, second, *_ = sorted((tmp_path / "parts").iterdir())
    assert "1 jobs wait" in csvpt("resume", first, status=1).err
    shutil.rmtree(second)
    assert "7 jobs wait" in csvpt("resume", tmp_path / "parts", status=1).err
    assert sweep("parts") == unbroken


@needs_domainbed
def test_halving_refuses_another_number_of_draws_but_takes_more_trials(sweep, in_process):
    before = sweep("out", "--set", "n_hparams=4")
    for count in (2, 8):
        assert "set n_hparams to 4" in sweep("out", "--set", f"n_hparams={count}", status=2)
    assert sweep("out", "--set", "n_hparams=4") == before
    sweep("out", "--set", "n_hparams=4", "--set", "n_trials=2")


@needs_domainbed
def test_a_draw_that_diverges_loses_the_halving(sweep, csvpt, in_process, tmp_path):
    with (tmp_path / "s.toml").open("a") as file:
        file.write("\n[search]\nlr = [1e38, 1e-3, 1e-2]")
    error = sweep("out", status=1)
    assert "not finite" in error and "wait" not in error
    ends = {
        done.parent: read_records(done.parent)[-1]["step"] for done in tmp_path.glob("out/*/done")
    }
    assert len(ends) + error.count("not finite") == 8 and [*ends.values()].count(16) == 1
    assert csvpt("resume", tmp_path / "out", status=1).err.count("not finite") == 8 - len(ends)
    assert {done.parent for done in tmp_path.glob("out/*/done")} == ends.keys()


@needs_domainbed
def test_halving_that_could_stop_nothing_is_refused(sweep):
    assert "lower checkpoint_freq" in sweep("out", "--set", "checkpoint_freq=300", status=2)
    assert "needs whole runs" in sweep("out", "--set", "selection=oracle", status=2)


def test_a_run_without_a_score_at_step_0_trains_alike_and_resumes(
    data, small, tmp_path, monkeypatch
):
    options = small | {"steps": 7, "checkpoint_freq": 3, "test_domain": "art"}
    fit(data, tmp_path / "usual", **options)
    options["score_step_0"], write = False, RunFolder.write_records
    with monkeypatch.context() as patch, pytest.raises(ZeroDivisionError):
        patch.setattr("domainbed_csvpt.training.loop._SECONDS_BETWEEN_SAVES", 0)
        patch.setattr(RunFolder, "write_records", lambda *a: write(*a) or 1 / 0)
        fit(data, tmp_path / "short", **options)
    with pytest.raises(ValueError, match="holds another run"):  # although it has no record yet
        fit(data, tmp_path / "short", **options | {"lr": 0.5})
    fit(data, tmp_path / "short", **options)
    usual, short = (read_records(tmp_path / name) for name in ("usual", "short"))
    assert [record["step"] for record in short] == [3, 6]
    assert short[0]["loss"] == pytest.approx((usual[0]["loss"] + 3 * usual[1]["loss"]) / 4)
    assert [short[1][key] for key in ("loss", "env0_in_acc")] == [
        usual[2][key] for key in ("loss", "env0_in_acc")
    ]
