import shutil
import sys
from unittest.mock import ANY

import pytest
from support import ROOT, finished_jobs, make_job, needs_domainbed, needs_namespaces, play

pytestmark = needs_domainbed
needs_slurm = pytest.mark.skipif(not shutil.which("slurmctld"), reason="slurm-wlm is not installed")


@needs_namespaces
def test_ray_starts_a_local_instance_with_no_dashboard_and_runs_a_users_method(
    data, small, tmp_path, monkeypatch
):
    monkeypatch.setenv("CSVPT_METHODS", str(ROOT / "examples/adapter.py"))
    make_job(tmp_path / "job", data, "Adapter", small)
    assert "1/1 jobs done" in play("ray_local", tmp_path)
    assert (tmp_path / "job/done").exists()


@needs_namespaces
def test_a_sweep_outlives_one_of_two_ray_nodes(unbroken_jobs, tmp_path):
    unbroken_jobs.lay_out(tmp_path)
    play("ray_node_dies", tmp_path)
    assert finished_jobs(tmp_path) == unbroken_jobs.results


@needs_namespaces
@needs_slurm
def test_a_job_that_slurm_preempts_is_requeued_and_goes_on(
    unbroken_jobs, data, small, tmp_path, monkeypatch
):
    monkeypatch.setenv("CSVPT_METHODS", str(ROOT / "examples/adapter.py"))
    unbroken_jobs.lay_out(tmp_path)
    make_job(tmp_path / "own", data, "Adapter", small)
    play("slurm_preempts", tmp_path)
    assert finished_jobs(tmp_path) == unbroken_jobs.results | {"own": ANY}


@needs_namespaces
@needs_slurm
def test_a_job_that_slurm_cancels_is_reported_and_not_awaited(data, small, tmp_path):
    make_job(tmp_path / "job", data, "VPT", small)
    assert "before it finished" in play("slurm_cancels", tmp_path)


@pytest.mark.parametrize(("launcher", "module"), [("ray", "ray"), ("slurm", "submitit")])
def test_a_missing_extra_gives_the_line_that_installs_it(
    launcher, module, csvpt, data, tmp_path, monkeypatch
):
    make_job(tmp_path / "job", data, "VPT", {})
    monkeypatch.setitem(sys.modules, module, None)
    result = csvpt("resume", tmp_path, "--launcher", launcher, status=2)
    assert f'pip install ".[{launcher}]"' in result.err
