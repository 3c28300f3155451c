"""[search], grids and one-source protocols in sweep files."""

import json
import re
from pathlib import Path

import numpy as np
import pytest
from support import HAS_DOMAINBED, needs_domainbed

from domainbed_csvpt.errors import InputError
from domainbed_csvpt.sweep.spec import read_sweep_file

pytestmark = needs_domainbed

if HAS_DOMAINBED:
    from domainbed import hparams_registry
    from domainbed.lib.misc import seed_hash

    from domainbed_csvpt.bridge.job import job_hparams
    from domainbed_csvpt.bridge.planning import plan_jobs


@pytest.fixture
def write(clip, tmp_path):
    def file(algorithms, tables, top="n_hparams = 4", tests='test_domains = ["A"]'):
        (tmp_path / "sweep.toml").write_text(
            f'datasets = ["PACS"]\nalgorithms = {json.dumps(algorithms.split())}\n{tests}\n{top}\n'
            f'steps = 2\n[hparams]\nbackbone = "{clip}"\nbatch_size = 4\n{tables}'
        )
        return tmp_path / "sweep.toml"

    return file


def plan(file, **changes):
    return plan_jobs(read_sweep_file(file, changes), Path("DATA"), Path("out"))


def draws(jobs, algorithm, key):
    return [job_hparams(job)[key] for job in jobs if job.args["algorithm"] == algorithm]


def test_each_name_is_drawn_from_its_own_seed_as_domainbed_does(write):
    search = """[search]
weight_decay = { log_uniform = [1e-6, 1e-2] }
n_prompts = { uniform = [2, 18] }
[search.CSVPT]
generator_lr_scale = { uniform = [0, 1] }
prompt_init = ["stable", "paper"]
"""
    jobs = plan(write("CSVPT VPT ERM", search))
    seeds = [seed_hash(draw, 0) for draw in (1, 2, 3)]
    stock = [hparams_registry.random_hparams("ERM", "PACS", s)["weight_decay"] for s in seeds]
    for name in ("CSVPT", "VPT", "ERM"):
        assert draws(jobs, name, "weight_decay") == [0, *stock]

    def stream(name):
        return [np.random.RandomState(seed_hash(seed, name)) for seed in seeds]

    assert draws(jobs, "VPT", "n_prompts") == [10, *(r.randint(2, 19) for r in stream("n_prompts"))]
    scales = [random.uniform(0, 1) for random in stream("generator_lr_scale")]
    assert draws(jobs, "CSVPT", "generator_lr_scale") == [0.1, *scales]
    assert draws(jobs, "VPT", "prompt_init") == ["stable"] * 4
    assert draws(jobs, "CSVPT", "lr") == draws(plan(write("CSVPT", "")), "CSVPT", "lr")
    assert (
        draws(plan(write("VPT", search.split("[search.")[0]), n_prompts="3"), "VPT", "n_prompts")
        == [3] * 4
    )


def test_a_stock_algorithm_draws_its_own_hparams_or_is_said_to_be_pinned(
    write, csvpt, data, in_process, tmp_path
):
    tables = '[search.CORAL]\nmmd_gamma = "domainbed"\n[search.Mixup]\nall = "domainbed"'
    file = write("CORAL Mixup", tables, "n_hparams = 2")
    for name, keys in (("CORAL", ["mmd_gamma"]), ("Mixup", ["mixup_alpha", "weight_decay"])):
        stock = hparams_registry.random_hparams(name, "PACS", seed_hash(1, 0))
        assert [draws(plan(file), name, key)[1] for key in keys] == [stock[key] for key in keys]
    command = "sweep", file, "--data-dir", data.parent, "--out", tmp_path / "out"
    notes = "CORAL has batch_size, vit_dropout, weight_decay pinned", "Mixup has batch_size pinned"
    assert all(note in csvpt(*command, "--dry-run").out for note in notes)
    csvpt(*command)
    assert all(note in csvpt("report", tmp_path / "out").out for note in notes)
    lines = [*map(json.loads, csvpt("report", tmp_path / "out", "--json").out.splitlines())]
    labels = {x["algorithm"]: x["conditions"] for x in lines}
    assert labels["CORAL"]["mmd_gamma"] == labels["Mixup"]["mixup_alpha"] == "searched"
    assert not labels["CORAL"].keys() & {"weight_decay", "resnet18"}  # pinned at their defaults
    assert "mmd_gamma" in lines[-1]["chosen"][0]["searched"]
    write("CORAL Mixup", "[search.CORAL]\nmmd_gamma = [1, 2]", "n_hparams = 2")
    assert "other settings" in csvpt(*command, status=2).err


@pytest.mark.parametrize(
    ("tables", "message"),
    [
        ("[search]\nlr = { log_uniform = [-4, -2] }", "not their exponents"),
        ("[search]\nlr = { uniform = [2, 1] }", "lowest value and then"),
        ("[search]\nlr = { normal = [1, 2] }", "should be a list"),
        ("[search]\nlr = 0.1", "should be a list"),
        ("[search]\nlr = []", "should be a list"),
        ("[search]\nlr = { uniform = [0, 1] }", "setting lr is 0"),
        ("[search]\nn_promts = [1, 2]", "did you mean 'n_prompts'"),
        ("[search]\nbatch_size = [1, 2]", "keep one"),
        ("[search]\nsteps = [1, 2]", "draws only settings"),
        ("[search.Vpt]\nlr = [1]", "names none of"),
        ("[search.VPT]\nmiro_lambda = [1, 2]", "VPT can't draw"),
        ('[search.VPT]\nall = "domainbed"', "VPT can't draw"),
    ],
)
def test_a_search_that_cant_be_drawn_is_refused(tables, message, write):
    with pytest.raises(InputError, match=message):
        plan(write("VPT", tables))


def test_a_grid_runs_an_algorithm_once_for_what_it_ignores(
    write, csvpt, data, in_process, tmp_path
):
    grid = "[grid]\nn_prompts = [2, 3]\nlr = [0.1, 0.2]\ngenerator_lr_scale = [0.0, 1.0]"
    counts = {"CSVPT": 8, "VPT": 4, "LinearProbe": 2, "ERM": 2, "DANN": 1, "LogisticProbe": 1}
    names = [job.args["algorithm"] for job in plan(write(" ".join(counts), grid, ""))]
    assert {name: names.count(name) for name in counts} == counts
    for values in ("2, 3", "1, 2, 3"):  # the probe's job stays where it ran
        file = write("VPT LinearProbe", f"[grid]\nn_prompts = [{values}]", "")
        csvpt("sweep", file, "--data-dir", data.parent, "--out", tmp_path / "out")
    assert len(list(tmp_path.glob("out/*/*/done"))) == 4
    shown = csvpt("report", tmp_path / "out", "--selection", "oracle").out
    assert len(re.findall(r"VPT \(.*n_prompts=\d.*\) - LinearProbe ", shown)) == 3


def test_one_source_gives_a_table_of_sources_by_targets(write, csvpt, data, in_process, tmp_path):
    file = write("LogisticProbe", "", 'protocols = ["leave-one-out", "one-source"]', "")
    csvpt("sweep", file, "--data-dir", data.parent, "--out", tmp_path / "out")
    records = [
        json.loads(path.read_text().splitlines()[0])
        for path in tmp_path.glob("out/*/results.jsonl")
    ]
    [record] = [r for r in records if r["args"]["test_envs"] == [0, 2, 3]]
    cells = [100 * record[f"env{i}_in_acc"] for i in (0, 2, 3)]
    expected = " +".join(f"{cell:.1f}" for cell in (*cells, np.mean(cells)))
    shown = csvpt("report", tmp_path / "out", "--selection", "training-domain").out
    assert len(records) == 8 and re.search(rf"LogisticProbe .* cartoon +{expected} ", shown)
    assert re.search(r"^LogisticProbe \(.*\)( +[\d.]+){5} +1 +1 +0$", shown, re.M)


@pytest.mark.parametrize(
    ("algorithm", "key", "space", "kind"),
    [
        ("ANDMask", "tau", "uniform = [0.5, 1]", float),
        ("ANDMask", "tau", "uniform = [0, 1]", float),
        ("IGA", "penalty", "log_uniform = [0.1, 10]", float),
        ("IRM", "irm_penalty_anneal_iters", "log_uniform = [1e1, 1e4]", int),
        ("EQRM", "eqrm_burnin_iters", "uniform = [100, 200]", int),
        ("DANN", "mlp_depth", "uniform = [2.5, 9.5]", int),
        ("VPT", "patience", "uniform = [1, 9]", int),
    ],
)
def test_only_a_setting_that_counts_something_is_drawn_whole(algorithm, key, space, kind, write):
    found = draws(plan(write(algorithm, f"[search]\n{key} = {{ {space} }}")), algorithm, key)[1:]
    low, high = json.loads(space.partition("=")[2])
    assert all(type(value) is kind and low <= value <= high for value in found)
    assert len(set(found)) > 1


def test_a_method_that_no_draw_affects_runs_once(write):
    def counts(tables):
        names = [j.args["algorithm"] for j in plan(write("ZeroShot LogisticProbe VPT", tables))]
        return [names.count(name) for name in ("ZeroShot", "LogisticProbe", "VPT")]

    assert counts("") == counts("[search]\nweight_decay = [0.1, 0.2]") == [1, 1, 4]
    assert counts("[search]\nimage_size = [16, 32]") == [4, 4, 4]
