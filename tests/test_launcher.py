"""`--command_launcher csvpt` and `csvpt resume`, as real processes."""

import os
import re
import shutil
import subprocess
import sys

import psutil
import pytest
import torch
from support import (
    DOMAINBED,
    environment,
    finished_jobs,
    make_job,
    needs_domainbed,
    python,
    read_records,
    sweep_arguments,
    wait_until,
)

from domainbed_csvpt.sweep.engines import local
from domainbed_csvpt.sweep.jobs import Job

pytestmark = needs_domainbed

RESUME = ("-m", "domainbed_csvpt.cli", "resume")


def start(*arguments, **options):
    command = [sys.executable, *map(str, arguments)]
    output = {"stdout": subprocess.DEVNULL, "stderr": subprocess.PIPE, "text": True}
    return subprocess.Popen(command, env=environment(), **output, **options)


def worker_of(runner):
    children = psutil.Process(runner.pid).children()
    [worker] = [
        child for child in children if "domainbed_csvpt.sweep.engines.worker" in child.cmdline()
    ]
    return worker


def test_stock_sweep_runs_on_our_loop_and_stock_collect_results_reads_it(data, small, tmp_path):
    out = tmp_path / "a sweep; $(touch x)"
    arguments = sweep_arguments(data.parent, out, "csvpt", ["CSVPT", "LinearProbe"], small, 3)
    assert "8/8 jobs done, 0 failed" in python(*arguments, cwd=DOMAINBED).stderr
    assert "8 jobs: 8 done" in python(*arguments).stdout
    tables = python("-m", "domainbed.scripts.collect_results", "--input_dir", out).stdout
    for name in ("CSVPT", "LinearProbe"):
        assert len(re.findall(rf"^{name}( +[\d.]+ \+/- 0.0){{4}} +[\d.]+", tables, re.M)) == 2
    assert {path.name for path in next(out.glob("*/done")).parent.glob("[!.]*")} == {
        *("job.json", "results.jsonl", "out.txt", "done"),
        *("model.json", "model.safetensors", "predictions.safetensors", "run.json", "model.pkl"),
    }


def test_after_kill_9_resume_gives_the_records_of_an_unbroken_run(unbroken_jobs, tmp_path):
    sweep = tmp_path / "sweep"
    jobs = unbroken_jobs.lay_out(sweep)
    (jobs[1] / "hold-2").touch()
    runner = start(*RESUME, sweep)
    wait_until((jobs[1] / "held-2").exists)
    worker = worker_of(runner)
    runner.kill()
    runner.wait()
    # The worker follows its runner, or it would keep the job from the next one.
    wait_until(lambda: not worker.is_running() or worker.status() == psutil.STATUS_ZOMBIE)
    before = read_records(jobs[1])
    (jobs[1] / "hold-2").unlink()
    moved = sweep.rename(tmp_path / "moved")
    python(*RESUME, moved, env={"PYTHONPATH": "", "DOMAINBED": DOMAINBED})
    assert finished_jobs(moved) == unbroken_jobs.results
    assert read_records(moved / jobs[1].name)[: len(before)] == before


def test_two_runners_never_run_the_same_job(unbroken_jobs, tmp_path):
    jobs = unbroken_jobs.lay_out(tmp_path)
    (jobs[0] / "hold-2").touch()
    runners = [start(*RESUME, tmp_path) for _ in range(2)]
    wait_until((jobs[2] / "done").exists)  # by the runner that is not held up
    (jobs[0] / "hold-2").unlink()
    for runner in runners:
        runner.communicate(timeout=600)
        assert runner.returncode == 0
    assert finished_jobs(tmp_path) == unbroken_jobs.results
    assert [(job / "out.txt").read_text().count('{"args"') for job in jobs] == [1] * len(jobs)


def test_failures_stop_no_other_job_and_are_listed_with_their_causes(data, small, tmp_path):
    make_job(tmp_path / "killed", data, "CSVPT", small, steps=10**6)
    make_job(tmp_path / "misspelt", data, "VPT", small | {"rl": 1})
    make_job(tmp_path / "diverges", data, "VPT", small | {"lr": 1e38})
    make_job(tmp_path / "sound", data, "VPT", small | {"weight_decay": 0.1})
    (tmp_path / ("0" * 32)).mkdir()
    runner = start(*RESUME, tmp_path)
    wait_until((tmp_path / "killed/results.jsonl").exists)
    worker_of(runner).kill()
    _, report = runner.communicate(timeout=600)
    assert runner.returncode == 1 and "4 of 5 jobs failed" in report
    for line in (
        "killed.*signal 9",
        "misspelt.*setting 'rl'",
        "diverges.*not finite",
        "no job.json",
    ):
        assert re.search(line, report)
    assert [path.parent.name for path in tmp_path.glob("*/done")] == ["sound"]


def test_a_failed_sweep_exits_with_1_and_resumes_from_elsewhere_once_mended(data, small, tmp_path):
    arguments = sweep_arguments("data", "out", "csvpt", ["VPT"], small, 2)
    result = python(*arguments, cwd=tmp_path, status=1)
    assert "4 of 4 jobs failed" in result.stderr and "Launched" not in result.stdout
    shutil.copytree(data, tmp_path / "data/PACS")
    python(*RESUME, tmp_path / "out", cwd=data)
    assert len(list(tmp_path.glob("out/*/done"))) == 4 and not list(tmp_path.glob("out/*/err.txt"))


@pytest.mark.parametrize(
    ("visible", "count", "expected"),
    [(None, 2, ["0", "1"]), ("3, GPU-ab,", 2, ["3", "GPU-ab"]), ("", 0, [""]), (None, 0, [""])],
)
def test_there_is_one_worker_for_each_visible_gpu(visible, count, expected, monkeypatch):
    monkeypatch.setattr(torch.cuda, "device_count", lambda: count)
    monkeypatch.delenv("CUDA_VISIBLE_DEVICES", raising=False)
    if visible is not None:
        monkeypatch.setenv("CUDA_VISIBLE_DEVICES", visible)
    assert [env.get("CUDA_VISIBLE_DEVICES") for env in local.worker_environments()] == expected


def test_any_text_survives_the_way_through_stocks_command_string():
    from domainbed.scripts.sweep import Job as StockJob

    args = {"data_dir": "it's a; $(b) é", "hparams": '{"a": "b c"}', "test_envs": [0, 2]}
    stock = StockJob(args, os.path.join("x y", "z"))
    assert Job.from_command(stock.command_str).args.items() >= stock.train_args.items()


@pytest.mark.parametrize(
    ("arguments", "message"),
    [(["absent"], "no folder"), (["empty"], "no jobs"), (["job", "--launcher", "rey"], "'ray'")],
)
def test_a_mistake_in_resume_is_status_2(arguments, message, csvpt, data, tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    os.mkdir("empty")
    make_job(tmp_path / "job", data, "VPT", {})
    assert message in csvpt("resume", *arguments, status=2).err
