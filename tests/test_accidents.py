"""A sweep's result does not depend on what happened to its data or its launchers."""

import json
import shlex
import shutil
from contextlib import nullcontext

import pytest
from support import (
    finished_jobs,
    make_job,
    needs_domainbed,
    python,
    read_records,
    run_script,
    stock_train,
    sweep_arguments,
)

from domainbed_csvpt import fit
from domainbed_csvpt.sweep.execution import run_job
from domainbed_csvpt.sweep.runner import ENGINES

pytestmark = needs_domainbed


@pytest.fixture
def after_the_first_job(monkeypatch, in_process):
    """Has the launcher call a function once, between its first job and its second."""

    def install(event):
        events = [event]

        def engine(tasks):
            for task in tasks:
                yield [task()]
                if events:
                    events.pop()()

        monkeypatch.setitem(ENGINES, "csvpt", lambda: nullcontext(engine))

    return install


@pytest.fixture
def launch(own_data, clip, tmp_path, csvpt, monkeypatch, capsys):
    """Starts a sweep of four jobs in one of three ways, and returns its standard error."""
    given = {"backbone": clip, "batch_size": 4}

    def run(way, out, data=own_data, status=0):
        if way == "stock":
            arguments = sweep_arguments(data.parent, tmp_path / out, "csvpt", ["VPT"], given, 2)
            with pytest.raises(SystemExit, match=str(status)) if status else nullcontext():
                run_script(*arguments[1:])
            return capsys.readouterr().err
        kind = 'kind = "federated"\nrounds = 1' if way == "federated" else "steps = 2"
        (tmp_path / "s.toml").write_text(
            f'{kind}\ndatasets = ["Moving"]\nalgorithms = ["VPT"]\n[folders]\nMoving = "{data}"\n'
            f'[hparams]\nbackbone = "{clip}"\nbatch_size = 4'
        )
        return csvpt("sweep", tmp_path / "s.toml", "--out", tmp_path / out, status=status).err

    return run


def models(sweep):
    return sorted((job / "model.safetensors").read_bytes() for job in sweep.iterdir())


@pytest.mark.parametrize("way", ["stock", "file", "federated"])
@pytest.mark.parametrize("change", ["label", "bytes"])
def test_after_a_change_the_next_job_refuses_and_undoing_it_lets_the_sweep_end(
    way, change, launch, after_the_first_job, own_data, csvpt, tmp_path
):
    image, other = own_data / "art/red/0.png", own_data / "art/blue/new.png"
    image.write_bytes((content := image.read_bytes()) + b"a")
    launch(way, "unbroken")
    relabel, rewrite = lambda: image.rename(other), lambda: image.write_bytes(content + b"b")
    after_the_first_job(relabel if change == "label" else rewrite)
    assert launch(way, "out", status=1).count("the images have changed") == 3
    assert len(list(tmp_path.glob("out/*/results.jsonl"))) == 1
    other.unlink(missing_ok=True)
    image.write_bytes(content + b"a")
    csvpt("resume", tmp_path / "out")
    assert models(tmp_path / "out") == models(tmp_path / "unbroken")


@pytest.mark.parametrize("way", ["stock", "file", "federated"])
@pytest.mark.parametrize("again", ["resume", "launch"])
def test_a_sweep_goes_on_with_data_that_only_moved(
    way, again, launch, after_the_first_job, own_data, csvpt, tmp_path
):
    launch(way, "unbroken")
    after_the_first_job(lambda: own_data.parent.rename(tmp_path / "moved"))
    error = launch(way, "out", status=1)
    assert error.count("there is no folder") == 3 and "--data-dir" in error
    if again == "resume":
        csvpt("resume", tmp_path / "out", "--data-dir", tmp_path / "moved")
    else:
        launch(way, "out", tmp_path / "moved/PACS")
    assert models(tmp_path / "out") == models(tmp_path / "unbroken")
    assert "Left out" not in csvpt("report", tmp_path / "out").out


def test_resume_finds_a_renamed_folder_through_the_variable(
    launch, after_the_first_job, own_data, tmp_path
):
    after_the_first_job(lambda: own_data.rename(tmp_path / "renamed"))
    launch("file", "out", status=1)
    named = {"CSVPT_DATASETS": f"Moving={tmp_path / 'renamed'}"}
    assert (
        "All 4 jobs"
        in python("-m", "domainbed_csvpt.cli", "resume", tmp_path / "out", env=named).stdout
    )


def test_fit_goes_on_with_a_renamed_data_folder(own_data, small, tmp_path):
    fit(own_data, tmp_path / "run", steps=2, **small)
    before = finished_jobs(tmp_path)
    fit(own_data.rename(tmp_path / "renamed"), tmp_path / "run", steps=2, **small)
    assert finished_jobs(tmp_path) == before


@pytest.mark.parametrize(("algorithm", "steps"), [("CSVPT", 2), ("LogisticProbe", 0)])
def test_list_top_hparams_takes_jobs_of_our_launcher_and_of_stock_train_together(
    algorithm, steps, data, clip, tmp_path, in_process, monkeypatch
):
    from domainbed import datasets

    monkeypatch.setattr(datasets.PACS, "N_STEPS", 3)
    given = {"backbone": clip, "batch_size": 4}
    ours, _ = make_job(tmp_path / ("a" * 32), data, algorithm, given, steps=steps)
    run_job(str(ours), False)
    # As another processor would have rounded the backbone's output:
    records = (ours / "results.jsonl").read_text()
    output = read_records(ours)[0]["hparams"]["backbone_output"]
    rounded = " ".join(f"{float(word):.5g}" for word in output.split())
    (ours / "results.jsonl").write_text(records.replace(output, rounded))
    theirs, words = make_job(
        tmp_path / ("b" * 32), data, algorithm, given, steps=steps, test_envs="0 1"
    )
    shutil.rmtree(theirs)
    stock_train(*words, "--output_dir", theirs)
    assert read_records(ours)[0]["hparams"] == read_records(theirs)[0]["hparams"]
    arguments = f"--dataset PACS --algorithm {algorithm} --test_env 0 --input_dir {tmp_path}"
    shown = python("-m", "domainbed.scripts.list_top_hparams", *shlex.split(arguments)).stdout
    assert str(theirs) in shown and json.dumps(rounded)[1:-1] in shown
