"""Slurm's and Ray's engines, against made-up sites with the limits that real ones have."""

import json
import os
from types import SimpleNamespace

import pytest
import submitit

from domainbed_csvpt.errors import InputError, RunError
from domainbed_csvpt.sweep.engines import on_ray, on_slurm, slurm_settings
from domainbed_csvpt.sweep.engines.base import JobCall, JobResult

# It takes arrays of up to 4 jobs, and 6 jobs in all.
SBATCH = """#!/bin/sh
count=$(($(sed -n 's/^#SBATCH --array=0-\\([0-9]*\\).*/\\1/p' "$1" | grep . || echo 0) + 1))
queued=$(($(cat "$SITE/queued") + count))
[ $count -le 4 ] || { echo "Invalid job array specification" >&2; exit 1; }
[ $queued -le 6 ] || { echo "QOSMaxSubmitJobPerUserLimit" >&2; exit 1; }
echo $queued > "$SITE/queued"; cat "$1" >> "$SITE/scripts"
echo "Submitted batch job $(wc -l < "$SITE/scripts")"
"""


@pytest.fixture
def site(tmp_path, monkeypatch):
    programs = {
        "sbatch": SBATCH,
        "srun": "#!/bin/sh\n",
        "scontrol": "#!/bin/sh\necho 'MaxArraySize            = 4'",
        "sinfo": "#!/bin/sh\necho 'small* (null)'; echo 'big gpu:a100:4'",
    }
    for name, text in programs.items():
        (tmp_path / name).write_text(text)
        (tmp_path / name).chmod(0o755)
    (tmp_path / "queued").write_text("0")
    monkeypatch.setenv("PATH", f"{tmp_path}{os.pathsep}{os.environ['PATH']}")
    monkeypatch.setenv("SITE", str(tmp_path))

    def parameters(**given):
        monkeypatch.setenv("CSVPT_SLURM", json.dumps(given))
        return slurm_settings.parameters()

    return parameters


@pytest.mark.parametrize(
    ("given", "gpus", "cpus"),
    [
        ({}, None, None),
        ({"partition": "big"}, 1, 4),
        ({"partition": "big", "mem_per_gpu": "8G"}, 1, 4),
        ({"partition": "big", "cpus_per_gpu": 2}, 1, None),
        ({"partition": "big", "gres": "tmp:10G"}, 1, 4),
        ({"partition": "big", "gres": "gpu:a100:1"}, None, 4),
        ({"partition": "big", "additional_parameters": {"gpus": 1}}, None, 4),
        ({"partition": "big", "gpus_per_node": 0}, 0, None),
    ],
)
def test_a_gpu_is_asked_for_where_the_partition_has_one_and_the_user_did_not(
    given, gpus, cpus, site
):
    found = site(**given)
    assert (found.get("gpus_per_node"), found.get("cpus_per_task")) == (gpus, cpus)


def test_a_time_in_any_of_sbatchs_forms_becomes_minutes(site):
    forms = {90: 90, "90": 90, "90:30": 91, "4:00:00": 240, "1-2": 1560, "1-0:30": 1470}
    assert {form: site(time=form)["time"] for form in forms} == forms
    with pytest.raises(InputError, match="time is '4h'"):
        site(time="4h")


@pytest.mark.parametrize(
    ("given", "waves"), [({}, [6, 6, 1]), ({"array_parallelism": 2}, [4, 4, 4, 1])]
)
def test_jobs_are_submitted_as_the_site_has_room(given, waves, site, tmp_path):
    tasks = [JobCall(str(tmp_path / str(number)), False) for number in range(13)]
    submitter, found = on_slurm._Submitter(submitit, site(**given), tasks), []
    while submitter.waiting:
        submitter.submit()
        found.append(len(submitter.pending))
        submitter.pending.clear()
        (tmp_path / "queued").write_text("0")
    assert found == waves and "#SBATCH --requeue\n" in (tmp_path / "scripts").read_text()
    (tmp_path / "queued").write_text("6")  # the user's other work
    with pytest.raises(RunError, match="QOSMaxSubmit"):
        on_slurm._Submitter(submitit, site(), tasks).submit()


@pytest.mark.parametrize("given", [None, {"num_gpus": 1}])
def test_ray_follows_a_cluster_that_grows_and_reuses_no_gpu_worker(given, monkeypatch):
    nodes, asked = [{"Alive": True, "Resources": {}}], []

    def remote(max_calls, **_):
        def options(**share):
            return SimpleNamespace(remote=lambda task, *_: asked.append((max_calls, share)) or task)

        return lambda function: SimpleNamespace(options=options)

    def wait(pending, **_):
        nodes[1:] = [{"Alive": True, "Resources": {"CPU": 8, "GPU": 2}}]
        return pending, []

    ray = SimpleNamespace(
        remote=remote, nodes=lambda: nodes, wait=wait, get=lambda t: JobResult(t.folder, "done")
    )
    monkeypatch.setenv("CSVPT_RAY", json.dumps(given) if given else "")
    done = [
        o for batch in on_ray._run(ray, [JobCall(str(n), False) for n in range(30)]) for o in batch
    ]
    assert len(done) == 30
    assert asked[0] == ((1, given) if given else (0, {"num_cpus": 1}))
    assert asked[-1] == (1, given or {"num_gpus": 1, "num_cpus": 4})
