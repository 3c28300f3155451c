"""A run is never taken for another whose images, names, backbone or source code differ."""

import json
import os
import shutil
import sys
import unicodedata
from argparse import Namespace
from pathlib import Path
from types import SimpleNamespace

import pytest
from records import write_row
from support import ROOT, fit_any, make_job, needs_domainbed, read_records, save_timm, stock_train
from test_own_methods import PLAIN
from test_own_methods import install as install

from domainbed_csvpt import backbones, fit, load
from domainbed_csvpt.data.reading import list_data
from domainbed_csvpt.errors import InputError
from domainbed_csvpt.methods import registry
from domainbed_csvpt.runs.identity import listing_digest, method_identity
from domainbed_csvpt.sweep.execution import run_job

EXAMPLE = (ROOT / "examples/adapter.py").read_text()
EDITED = EXAMPLE.replace(".relu()", ".tanh()")


@pytest.fixture
def edit(install):
    """Writes a method's file, and forgets the old one as a new process would."""

    def write(text):
        registry._registries.clear()
        install(mine=text)

    return write


def swap_two_images(data):
    """The files keep their names and, by padding, their sizes."""
    first, second = data / "art/red/0.png", data / "art/blue/0.png"
    contents = first.read_bytes(), second.read_bytes()
    first.write_bytes(contents[1]), second.write_bytes(contents[0])


def rename_a_class(data):
    for domain in data.iterdir():
        (domain / "red").rename(domain / "ruby")


def rename_a_domain(data):
    (data / "sketch").rename(data / "tracing")


CHANGES = {
    "images": swap_two_images,
    "class names": rename_a_class,
    "domain names": rename_a_domain,
}


@pytest.fixture
def folder(own_data):
    for name in ("red", "blue"):
        os.truncate(own_data / "art" / name / "0.png", 10_000)
    return own_data


@pytest.fixture
def sweep(csvpt, folder, clip, tmp_path, in_process):
    def run(algorithm="LinearProbe", trials=1, backbone=clip, status=0):
        (tmp_path / "s.toml").write_text(
            f'datasets = ["Mine"]\nalgorithms = ["{algorithm}"]\nn_trials = {trials}\nsteps = 2\n'
            f'test_domains = ["art"]\n[folders]\nMine = "{folder}"\n'
            f'[hparams]\nbackbone = "{backbone}"\nbatch_size = 4\n'
        )
        return csvpt("sweep", tmp_path / "s.toml", "--out", tmp_path / "out", status=status)

    return run


@pytest.mark.parametrize("what", CHANGES)
def test_fit_notices_changed_data_and_accepts_a_copy(what, folder, small, tmp_path):
    given = small | {"algorithm": "LinearProbe", "steps": 2}
    fit_any(folder, tmp_path / "run", **given)
    fit_any(shutil.copytree(folder, tmp_path / "copy/PACS"), tmp_path / "run", **given)
    CHANGES[what](folder)
    with pytest.raises(InputError, match=f"the {what} have changed"):
        fit_any(folder, tmp_path / "run", **given)


@needs_domainbed
@pytest.mark.parametrize("what", CHANGES)
def test_a_sweep_notices_changed_data(what, sweep, csvpt, folder, tmp_path):
    sweep()
    CHANGES[what](folder)
    assert f"the {what} have changed" in csvpt("resume", tmp_path / "out", status=2).err
    assert "images" in (err := sweep(trials=2, status=2).err) or f"{what} have changed" in err
    shutil.rmtree(folder)
    assert "All 1 jobs" in csvpt("resume", tmp_path / "out").out


def test_a_federated_sweep_notices_replaced_images(csvpt, folder, clip, tmp_path, in_process):
    (tmp_path / "s.toml").write_text(
        'kind = "federated"\ndatasets = ["Mine"]\nalgorithms = ["ZeroShot"]\nrounds = 1\n'
        f'test_domains = ["art"]\n[folders]\nMine = "{folder}"\n[hparams]\nbackbone = "{clip}"\n'
    )
    csvpt(*(command := ("sweep", tmp_path / "s.toml", "--out", tmp_path / "out")))
    swap_two_images(folder)
    for again in (command, ("resume", tmp_path / "out")):
        assert "the images have changed" in csvpt(*again, status=2).err


@needs_domainbed
def test_a_paused_job_does_not_resume_on_replaced_images(folder, small, tmp_path):
    job, _ = make_job(tmp_path / "job", folder, "LinearProbe", small, checkpoint_freq=1)
    assert run_job(str(job), False, 1).state == "paused"
    swap_two_images(folder)
    assert "the images have changed" in run_job(str(job), False).cause


@needs_domainbed
def test_a_report_keeps_stock_runs_on_replaced_images_apart(csvpt, folder, small, tmp_path):
    for trial in (0, 1):
        _, words = make_job(tmp_path / "job", folder, "LinearProbe", small, trial_seed=trial)
        stock_train(*words, "--output_dir", tmp_path / f"out/{trial}")
        swap_two_images(folder)
    assert read_records(tmp_path / "out/0")[0]["args"]["validation_sizes"] == [6] * 4
    lines = csvpt("report", tmp_path / "out", "--json", "--selection", "pooled").out.splitlines()
    assert [(x["trials"], "data" in x["conditions"]) for x in map(json.loads, lines)] == [
        (1, True)
    ] * 2


@needs_domainbed
def test_a_backbone_with_another_mean_is_another_backbone(sweep, csvpt, folder, tmp_path):
    name, path = save_timm(tmp_path / "vit"), tmp_path / "vit/config.json"
    given = {"algorithm": "LinearProbe", "steps": 2, "backbone": name, "batch_size": 4}
    sweep(backbone=name)
    fit(folder, tmp_path / "runs/0", **given)
    path.write_text(path.read_text().replace("[0.4, 0.5, 0.6]", "[0.6, 0.5, 0.4]"))
    backbones._latest.clear()
    assert "backbone's configuration" in sweep(backbone=name, status=2).err
    with pytest.raises(InputError, match="backbone's configuration"):
        fit(folder, tmp_path / "runs/0", **given)
    for run in ("0", "1"):
        fit(folder, tmp_path / "new" / run, test_domain="art", seed=int(run), **given)
        path.write_text(path.read_text().replace("[0.6, 0.5, 0.4]", "[0.1, 0.5, 0.4]"))
        backbones._latest.clear()
    assert [line["trials"] for line in report(csvpt, tmp_path / "new")] == [1, 1]


def report(csvpt, folder):
    out = csvpt("report", folder, "--json", "--selection", "last").out
    return [line for line in map(json.loads, out.splitlines()) if not line["is_summary"]]


def test_an_edited_method_is_refused_and_not_pooled_but_its_model_loads(
    edit, install, csvpt, data, small
):
    given = small | {"algorithm": "Adapter", "steps": 2, "test_domain": "art"}
    edit(EXAMPLE)
    fit_any(data, "runs/0", **given)
    edit(EDITED)
    with pytest.raises(InputError, match="source code has changed"):
        fit_any(data, "runs/0", **given)
    assert load("runs/0").classes
    for seed in (1, 2):
        fit_any(data, f"runs/{seed}", seed=seed, **given)
    install()
    assert sorted(line["trials"] for line in report(csvpt, "runs")) == [1, 2]


@needs_domainbed
@pytest.mark.parametrize(
    ("name", "before", "after"),
    [("Adapter", EXAMPLE, EDITED), ("Scaled", PLAIN, PLAIN.replace("] * super", "] + super"))],
    ids=["method", "plain"],
)
def test_no_sweep_goes_on_with_an_edited_method(
    name, before, after, edit, sweep, csvpt, monkeypatch, capsys
):
    from domainbed.command_launchers import REGISTRY

    edit(before)
    sweep(name)
    edit(after)
    assert "source code has changed" in sweep(name, trials=2, status=2).err
    assert "source code has changed" in csvpt("resume", "out", status=2).err
    sweep("LinearProbe")  # other algorithms may still join the folder
    script = SimpleNamespace(
        __spec__=SimpleNamespace(name="domainbed.scripts.sweep"),
        args=Namespace(output_dir="out", algorithms=[name]),
    )
    with monkeypatch.context() as patch, pytest.raises(SystemExit):
        patch.setitem(sys.modules, "__main__", script)
        REGISTRY["csvpt"]([])
    assert "source code has changed" in capsys.readouterr().err


@needs_domainbed
def test_a_method_that_failed_before_any_record_can_be_fixed(edit, sweep, csvpt):
    edit(EXAMPLE.replace(".relu()", ".rleu()"))
    sweep("Adapter", status=1)
    edit(EXAMPLE)
    assert "All 1 jobs" in csvpt("resume", "out").out


def test_only_code_that_the_method_runs_counts_as_an_edit(edit, tmp_path, monkeypatch):
    def digest(text, helper="SCALE = 1"):
        Path("my_helper.py").write_text(helper)
        edit(f"from my_helper import SCALE\n{text}")
        return method_identity("Adapter")

    monkeypatch.syspath_prepend(tmp_path)
    other = "\nclass Other(Method):\n    factor = 1\n"
    first = digest(EXAMPLE)
    assert digest(f"# a note\n{EXAMPLE}\n\n".replace("\n", "\r\n")) == first
    assert digest(EXAMPLE + other) == first
    assert digest(EXAMPLE, "SCALE = 2") != first != digest(EDITED)
    uses = EXAMPLE.replace(".relu()", ".relu() * Other.factor") + other
    assert digest(uses) != digest(uses.replace("factor = 1", "factor = 2"))
    Path("my_script.py").write_text("raise SystemExit")  # it is read, and never run
    assert digest(EXAMPLE + "\nif __name__ == '__main__':\n    from my_script import main")
    assert method_identity("CSVPT") == method_identity("ERM") == {}


def test_older_runs_join_a_row_unless_there_are_several_versions(csvpt, tmp_path):
    def write(trial, **identity):
        for run in write_row(tmp_path, "Mine", 0.5, trial_seed=trial):
            records = [r | {"hparams": r["hparams"] | identity} for r in read_records(run)]
            (run / "results.jsonl").write_text("\n".join(map(json.dumps, records)))

    write(0)
    for trial, form in ((1, "NFC"), (2, "NFD")):
        write(trial, csvpt_source="a", class_names=[unicodedata.normalize(form, "café")])
    assert {line["trials"] for line in report(csvpt, tmp_path)} == {3}
    write(3, csvpt_source="b")
    rows = {line["conditions"]["code"]: line["trials"] for line in report(csvpt, tmp_path)}
    assert rows.pop("not recorded") == 1 and sorted(rows.values()) == [1, 2]


def test_the_digest_of_a_listing_needs_no_file(own_data, tmp_path):
    domains, _ = list_data(own_data)
    moved, _ = list_data(own_data.rename(tmp_path / "moved"))
    assert listing_digest(domains) == listing_digest(moved)
    assert listing_digest([d.without(d.paths[:1]) for d in domains]) != listing_digest(moved)
