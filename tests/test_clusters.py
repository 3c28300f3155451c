import shutil
import sys

import pytest
from support import (
    finished_jobs,
    make_job,
    needs_domainbed,
    needs_namespaces,
    play,
    python,
    read_records,
)

pytestmark = needs_domainbed
needs_slurm = pytest.mark.skipif(not shutil.which("slurmctld"), reason="slurm-wlm is not installed")


@needs_namespaces
def test_ray_starts_a_local_instance_with_no_dashboard(data, small, tmp_path):
    make_job(tmp_path / "job", data, "VPT", small)
    assert "1/1 jobs done" in play("ray_local", tmp_path)
    assert (tmp_path / "job/done").exists()


@needs_namespaces
def test_a_sweep_outlives_one_of_two_ray_nodes(unbroken_jobs, tmp_path):
    unbroken_jobs.lay_out(tmp_path)
    play("ray_node_dies", tmp_path)
    assert finished_jobs(tmp_path) == unbroken_jobs.results


@needs_namespaces
@needs_slurm
def test_a_job_that_slurm_preempts_is_requeued_and_goes_on(unbroken_jobs, tmp_path):
    unbroken_jobs.lay_out(tmp_path)
    play("slurm_preempts", tmp_path)
    assert finished_jobs(tmp_path) == unbroken_jobs.results


@needs_namespaces
@pytest.mark.parametrize("launcher", ["ray", pytest.param("slurm", marks=needs_slurm)])
def test_federated_jobs_halving_and_a_users_method_run_on_a_cluster(
    launcher, data, clip, tmp_path, monkeypatch
):
    shared = 'datasets = ["Own"]\ntest_domains = ["art"]\n'
    shared += f'[folders]\nOwn = "{data}"\n[hparams]\nbackbone = "{clip}"'
    files = {
        "federated": 'kind = "federated"\nalgorithms = ["PromptFL"]\nrounds = 1',
        "halved": 'algorithms = ["Adapter"]\nsteps = 3\ncheckpoint_freq = 1\n'
        "n_hparams = 2\nhalving = true",
    }
    (tmp_path / "mine.py").write_text(
        "from domainbed_csvpt import Method\nclass Adapter(Method):\n    needs = 'features'"
    )
    monkeypatch.setenv("CSVPT_METHODS", str(tmp_path / "mine.py"))
    plan_only = (
        "import domainbed_csvpt.sweep.runner as runner; runner.run_jobs = lambda *_: None;"
        "from domainbed_csvpt.cli.commands import main; main()"
    )
    for name, text in files.items():
        (tmp_path / f"{name}.toml").write_text(f"{text}\n{shared}")
        out = tmp_path / "out" / f"kind={name}"
        python("-c", plan_only, "sweep", tmp_path / f"{name}.toml", "--out", out)
    play(f"{launcher}_runs", tmp_path / "out")
    ends = [read_records(done.parent)[-1]["step"] for done in tmp_path.glob("out/*/*/done")]
    assert sorted(ends) == [0, 1, 2]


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
