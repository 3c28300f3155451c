"""Users' own methods, from files and from installed packages."""

import os
import re
import sys
from pathlib import Path

import pytest
from support import (
    ROOT,
    make_job,
    needs_domainbed,
    outcomes,
    python,
    read_records,
    stop_after_two_checkpoints,
    sweep_arguments,
)

from domainbed_csvpt import fit, load
from domainbed_csvpt.methods import plugins
from domainbed_csvpt.methods.registry import origins
from domainbed_csvpt.sweep.execution import run_job

EXAMPLE = (ROOT / "examples/adapter.py").read_text()
PLAIN = """
from domainbed.algorithms import ERM

class Scaled(ERM):
    defaults = {"loss_scale": 1.0}
    search = {"loss_scale": {"uniform": [2, 3]}}

    def update(self, minibatches, unlabeled=None):
        return {"loss": self.hparams["loss_scale"] * super().update(minibatches)["loss"]}
"""


@pytest.fixture
def install(tmp_path, monkeypatch):
    """Writes files, and names them in the variable by relative paths."""

    def write(**files):
        for name, text in files.items():
            (tmp_path / f"{name}.py").write_text(text)
        monkeypatch.setenv("CSVPT_METHODS", os.pathsep.join(f"{name}.py" for name in files))

    monkeypatch.chdir(tmp_path)
    yield write
    if algorithms := sys.modules.get("domainbed.algorithms"):
        for name in {kind.__name__ for kind in origins} & {*algorithms.ALGORITHMS} - {"ERM"}:
            algorithms.ALGORITHMS.remove(name)
            delattr(algorithms, name)


def test_the_example_is_short_and_goes_from_fit_to_onnx(install, csvpt, data, clip, encoded):
    assert len(EXAMPLE.splitlines()) < 40
    install(adapter=EXAMPLE)
    given = "--set", f"backbone={clip}", "--set", "adapter_width=5"
    csvpt("fit", data, "--out", "run", "--algorithm", "Adapter", "--steps", 200, *given)
    assert sum(encoded) in (120, 123) and read_records(Path("run"))[-1]["env0_out_acc"] > 0.6
    shapes = {name: tuple(x.shape) for name, x in load("run").state_dict().items()}
    assert len(shapes) == 6 and shapes["head.down.weight"] == (5, 24)
    assert "\tred\t" in csvpt("predict", "run", data / "art/red").out
    assert "agrees" in csvpt("export", "run", "--out", "model.onnx").out
    wrong = "fit", data, "--out", "other", "--algorithm", "Adapter", "--set", "adapter_width=0"
    assert "setting adapter_width is 0" in csvpt(*wrong, status=2).err
    install()
    assert "needs the method Adapter" in csvpt("predict", "run", data, status=2).err


@needs_domainbed
def test_a_renamed_copy_stands_in_one_report_beside_csvpt_and_erm(
    install, csvpt, data, clip, tmp_path
):
    install(mine=EXAMPLE.replace("Adapter", "Mine"), plain=PLAIN)
    (tmp_path / "sweep.toml").write_text(
        f'datasets = ["PACS"]\nalgorithms = ["Mine", "Scaled", "CSVPT", "ERM"]\nsteps = 2\n'
        f'n_hparams = 3\ntest_domains = ["A"]\n[hparams]\nbackbone = "{clip}"\nbatch_size = 4\n'
    )
    csvpt("sweep", "sweep.toml", "--data-dir", data.parent, "--out", "out")  # in a real worker
    records = [read_records(job)[0] for job in (tmp_path / "out").iterdir()]
    for name, key in (("Mine", "adapter_width"), ("Scaled", "loss_scale")):
        assert len({r["hparams"][key] for r in records if r["args"]["algorithm"] == name}) > 1
    shown = csvpt("report", "out", "--selection", "training-domain").out
    rows = re.findall(r"^(\w+) \(.*\) +[\d.]+ +1 +3 +0$", shown, re.M)
    assert rows == ["Mine", "Scaled", "ERM", "CSVPT"] and "Left out" not in shown
    install()
    assert csvpt("report", "out", "--selection", "training-domain").out == shown


@needs_domainbed
def test_stock_sweep_and_collect_results_know_it(install, data, small, tmp_path):
    install(adapter=EXAMPLE)
    hparams = small | {"adapter_width": 3}
    python(*sweep_arguments(data.parent, "out", "csvpt", ["Adapter", "VPT"], hparams, 2))
    _, words = make_job(tmp_path / "unused", data, "Adapter", hparams, trial_seed=1)
    python("-m", "domainbed.scripts.train", *words, "--output_dir", "out/stock")
    assert load("out/stock").head.down.out_features == 3
    tables = python("-m", "domainbed.scripts.collect_results", "--input_dir", "out").stdout
    assert re.search(r"\nAdapter( +[\d.]+ \+/- [\d.]+){4}", tables)


@needs_domainbed
def test_it_resumes_and_a_job_whose_method_is_missing_says_which(install, data, small, tmp_path):
    install(adapter=EXAMPLE)
    length = {"steps": 6, "checkpoint_freq": 2}
    whole, broken = (make_job(tmp_path / n, data, "Adapter", small, **length)[0] for n in "ab")
    stop_after_two_checkpoints(broken)
    assert [run_job(str(job), False).state for job in (whole, broken)] == ["done", "done"]
    assert outcomes(whole) == outcomes(broken)
    lost, _ = make_job(tmp_path / "c", data, "Lost", small)
    assert re.search("needs the algorithm Lost.*CSVPT_METHODS", run_job(str(lost), False).cause)


def test_it_can_build_on_our_prompts_and_train_tensors_of_its_own(install, data, small):
    install(
        tempered="""
import torch
from domainbed_csvpt import Method

class Tempered(Method.named("CSVPT")):
    def __init__(self, *arguments):
        super().__init__(*arguments)
        self.weight = torch.nn.Parameter(torch.zeros(()))

    def losses(self, x, y):
        loss = super().losses(x, y)["loss"] + (self.weight - 1) ** 2
        return {"loss": loss, "weight": self.weight.clone()}
"""
    )
    model = fit(data, "run", algorithm="Tempered", steps=3, **small)
    assert model.prompts.common.shape == (3, 3, 32)
    assert read_records(Path("run"))[-1]["weight"] == pytest.approx(1.5e-3, rel=0.01)


def test_an_installed_package_is_found_by_its_entry_point(data, small, tmp_path):
    (tmp_path / "theirs.py").write_text(EXAMPLE)
    (info := tmp_path / "theirs-1.dist-info").mkdir()
    (info / "METADATA").write_text("Metadata-Version: 2.1\nName: theirs\nVersion: 1\n")
    (info / "entry_points.txt").write_text(f"[{plugins.GROUP}]\nadapter = theirs:Adapter\n")
    call = (
        f"fit({str(data)!r}, 'run', algorithm='Adapter', steps=1, backbone={small['backbone']!r})"
    )
    code = f"from domainbed_csvpt import fit; print(type({call}.head))"
    assert "theirs.Head" in python("-c", code, cwd=tmp_path).stdout


@pytest.mark.parametrize(
    ("text", "message"),
    [
        ("import torch\n1 / 0", "line 2: ZeroDivisionError"),
        ("def (", "SyntaxError"),
        ("x = 1", "defines no subclass"),
        (EXAMPLE.replace("class Adapter", "class VPT"), "domainbed-csvpt has an algorithm VPT"),
        (EXAMPLE, "first.py has an algorithm Adapter"),
        (EXAMPLE.replace("Adapter", "B").replace('"lr": 3e-3', '"lr": -1'), "setting lr is -1"),
        (EXAMPLE.replace("Adapter", "B").replace("[16, 64", "[0, 64"), "adapter_width is 0"),
        (EXAMPLE.replace("Adapter", "B").replace("1e-4, 1e-2", "-4, -2"), "their exponents"),
        (EXAMPLE.replace("Adapter", "B").replace('= "features"', '= "feature"'), "did you mean"),
        (EXAMPLE.replace("Adapter", "B").replace("adapter_width", "seed"), "can't name"),
    ],
    ids=range(10),
)
def test_a_fault_in_a_file_is_one_line_that_names_it(text, message, install, csvpt, data):
    install(first=EXAMPLE, second=text)
    [line] = csvpt("fit", data, "--out", "run", status=2).err.splitlines()
    assert "second.py" in line and message in line


@needs_domainbed
def test_a_clash_with_domainbed_stops_stock_train_in_one_line(install):
    install(mine=EXAMPLE.replace("Adapter", "ERM"))
    result = python("-W", "ignore", "-m", "domainbed.scripts.train", status=2)
    assert re.fullmatch(r".*mine\.py: DomainBed has ERM itself.*\n", result.stderr)
