"""`csvpt federate`, `csvpt distance`, and their sweep files."""

import json
import re
import shutil
import sys

import numpy as np
import pytest
import torch
from PIL import Image
from safetensors.torch import load_file
from support import DOMAINS, ROOT, draw_dataset, read_records

from domainbed_csvpt.data.benchmarks import BENCHMARKS
from domainbed_csvpt.data.folders import read_domains
from domainbed_csvpt.data.splits import split_domain
from domainbed_csvpt.explain.distances import between
from domainbed_csvpt.federated import simulation
from domainbed_csvpt.federated.sweeps import FederatedSweep
from domainbed_csvpt.sweep.spec import read_sweep_file

FILES = sorted((ROOT / "sweeps").glob("*.toml"))
FILES = [file for file in FILES if read_sweep_file(file, {}).kind == "federated"]


def setting(**given):
    return [word for key, value in given.items() for word in ("--set", f"{key}={value}")]


@pytest.fixture
def federate(csvpt, data, clip, tmp_path):
    def run(algorithm="DiPrompT", out="run", data=data, status=0, **given):
        context = {"n_context": 4} if algorithm in ("DiPrompT", "PromptFL") else {}
        given = {"backbone": clip, "n_clients": 6, "batch_size": 8} | context | given
        return csvpt(
            *("federate", data, "--out", tmp_path / out, "--test-domain", "cartoon"),
            *("--algorithm", algorithm, "--rounds", 3, "--checkpoint-freq", 2, *setting(**given)),
            status=status,
        )

    return run


def untimed(folder):
    records = read_records(folder)
    for record in records:
        del record["step_time"], record["args"]["output_dir"]
    return records, (folder / "model.safetensors").read_bytes()


@pytest.mark.parametrize(
    ("algorithm", "values"),
    [
        ("DiPrompT", 4 * 16 + 3 * 5 * 16),
        ("PromptFL", 4 * 16),
        ("FedCLIP", 2 * 25 * 24),
        ("ZeroShot", 0),
        ("VPTShallow", 10 * 32 + 25 * 3),
        ("CSVPTPlus", 3 * 10 * (32 + 17) + 3 + 3 * 4 * 4 * 32 + 24 * 3 + 1),
    ],
)
def test_predict_and_report_agree_with_the_records(
    algorithm, values, federate, csvpt, data, tmp_path
):
    assert "cartoon" in federate(algorithm, precision="fp32").out
    records = read_records(tmp_path / "run")
    assert [record["step"] for record in records] == [1, 2]
    assert records[0]["bytes_up"] == records[0]["bytes_down"] == 5 * 4 * values
    lines = csvpt("predict", tmp_path / "run", data / "cartoon", "--json").out.splitlines()
    hits = np.array([x["label"] == x["path"].split("/")[-2] for x in map(json.loads, lines)])
    line = json.loads(csvpt("report", tmp_path / "run", "--json").out.splitlines()[0])
    assert (line["selection"], line["test_domain"]) == ("training-domain", "cartoon")
    assert line["accuracy"] == pytest.approx(hits[split_domain(30, 1, 0, 0.2, True).inner].mean())


@pytest.mark.parametrize("algorithm", ["DiPrompT", "CSVPT"])
def test_after_a_crash_it_ends_as_an_unbroken_run(algorithm, federate, tmp_path, monkeypatch):
    federate(algorithm, "whole")
    train_client, rounds = simulation.train_client, []

    def crash(*arguments):
        rounds.append(arguments[4])
        if rounds.count(1) == 3 and rounds[-1] == 1:
            raise OSError("crash")
        return train_client(*arguments)

    monkeypatch.setattr(simulation, "train_client", crash)
    federate(algorithm, status=1)
    assert "(lr is" in federate(algorithm, lr=0.5, status=2).err
    federate(algorithm)
    assert rounds.count(0) == 5 and untimed(tmp_path / "run") == untimed(tmp_path / "whole")


def test_the_image_tower_sees_each_image_once_until_it_changes(federate, own_data, encoded):
    federate(data=own_data)
    federate("PromptFL", "other", own_data)
    assert sum(encoded) == 120
    (own_data / "art/red/1.png").write_bytes((own_data / "art/red/0.png").read_bytes() + b"\0")
    federate("PromptFL", "changed", own_data)
    assert sum(encoded) == 121


def test_the_text_tower_runs_as_often_for_a_large_batch_as_for_a_small_one(federate, monkeypatch):
    from open_clip.transformer import TextTransformer

    forward, texts = TextTransformer.forward, []
    monkeypatch.setattr(
        TextTransformer, "forward", lambda m, x, **k: texts.append(len(x)) or forward(m, x, **k)
    )
    counts = []
    for n_clients in (3, 9):  # one step of 24 images, or of 8
        federate(out=str(n_clients), n_clients=n_clients, clients_per_round=3, batch_size=24)
        counts.append(sum(texts))
        texts.clear()
    assert counts[0] == counts[1] > 0


def test_the_test_domain_and_held_out_images_never_reach_the_prompts(federate, own_data, tmp_path):
    federate(out="before", data=own_data, client_split="mixed", precision="fp32")
    for i, domain in enumerate(read_domains(own_data)[0]):
        held = range(30) if domain.name == "cartoon" else split_domain(30, i, 0, 0.2, False).outer
        for image in held:
            Image.new("RGB", (8, 8), (i, image, 200)).save(domain.paths[image])
    federate(out="after", data=own_data, client_split="mixed", precision="fp32")
    before, after = (read_records(tmp_path / name)[-1] for name in ("before", "after"))
    assert before["loss"] == after["loss"] and before["env1_in_acc"] != after["env1_in_acc"]


def test_diprompt_learns_and_its_choices_are_judged_only_where_they_can_be(federate, tmp_path):
    federate(lr=0.02, local_epochs=3)
    first, last = read_records(tmp_path / "run")
    assert last["loss"] < first["loss"] and 0 < last["query_acc"] < 1
    federate(out="unnamed", n_domain_prompts=2)
    assert "query_acc" not in read_records(tmp_path / "unnamed")[0]
    assert len(load_file(tmp_path / "unnamed/model.safetensors")["text.domains"]) == 2


def test_a_run_whose_every_client_diverges_fails(federate, tmp_path):
    for _ in range(2):  # resuming must not let it through
        assert "not finite" in federate("PromptFL", lr=1e38, local_epochs=3, status=1).err
    assert not (tmp_path / "run/done").exists()


@pytest.mark.parametrize(
    ("given", "message"),
    [
        ({"algorithm": "diprompt"}, "did you mean 'DiPrompT'"),
        ({"n_client": 3}, "did you mean 'n_clients'"),
        ({"n_clients": 2}, "from 3 to 72 clients"),
        ({"n_clients": 73}, "from 3 to 72 clients"),
        ({"clients_per_round": 7}, "n_clients is only 6"),
        ({"n_context": 35}, "too long"),
        ({"domain_words": "a,b", "n_domain_prompts": 3}, "2 names for 3"),
        ({"domain_words": "art,Art"}, "can't tell"),
        ({"algorithm": "CSVPTPlus", "head_start": "means"}, "set head=linear"),
    ],
)
def test_a_mistake_stops_it_before_it_writes(given, message, federate, tmp_path):
    assert message in federate(status=2, **given).err
    assert not (tmp_path / "run").exists()


def test_fit_and_federate_refuse_each_others_folders(federate, csvpt, data, clip, tmp_path):
    fit = "fit", data, "--out", tmp_path / "run", "--steps", 1, *setting(backbone=clip)
    assert "csvpt federate" in csvpt(*fit, "--algorithm", "DiPrompT", status=2).err
    csvpt(*fit)
    assert "another run" in federate("CSVPT", status=2).err


@pytest.fixture(scope="module")
def benchmarks(tmp_path_factory):
    folder = tmp_path_factory.mktemp("benchmarks")
    for name in ("PACS", "VLCS", "OfficeHome"):
        draw_dataset(folder / BENCHMARKS[name].folder, 4, domains=BENCHMARKS[name].sizes)
    return folder


@pytest.fixture
def sweep(csvpt, benchmarks, clip, tmp_path, in_process, monkeypatch):
    monkeypatch.setattr("domainbed_csvpt.sweep.execution.make_importable", None)

    def run(name, *more, status=0, **given):
        given = {
            "backbone": clip,
            "n_trials": 1,
            "rounds": 1,
            "n_clients": 5,
            "datasets": "PACS",
        } | given
        places = "--data-dir", benchmarks, "--out", tmp_path / "out"
        return csvpt(
            "sweep", ROOT / f"sweeps/{name}.toml", *places, *setting(**given), *more, status=status
        )

    return run


@pytest.mark.parametrize("file", FILES, ids=lambda file: file.stem)
def test_a_file_states_its_jobs_and_runs_end_to_end(file, sweep, csvpt, benchmarks, clip, tmp_path):
    small = {"backbone": clip, "n_clients": "5", "folders.RSSCN7": str(benchmarks / "PACS")}
    text, content = file.read_text(), read_sweep_file(file, small)
    assert f"csvpt sweep sweeps/{file.name} --data-dir DATA" in text and "# Published" in text
    folders = {job.folder for job in FederatedSweep(content, benchmarks, tmp_path / "out").jobs}
    assert len(folders) == int(re.search(r"^# (\d+) jobs", text, re.M)[1])
    assert ("--selection last" in sweep(file.stem).out) == (file.stem != "diprompt-4")
    result = csvpt("report", tmp_path / "out", "--json", "--out", tmp_path / "report")
    rule = "seen-domains" if file.stem == "diprompt-4" else "last"
    cells = [
        x
        for x in map(json.loads, result.out.splitlines())
        if x["selection"] == rule and x["chosen"]
    ]
    assert len(cells) == 16 and "Left out" not in result.err
    for cell in cells:
        [record] = read_records(tmp_path / cell["chosen"][0]["folder"])
        i = [*BENCHMARKS["PACS"].sizes].index(cell["test_domain"])
        assert cell["accuracy"] == record[f"env{i}_{'out' if rule == 'seen-domains' else 'in'}_acc"]
        assert (i in record["args"]["test_envs"]) == (rule != "seen-domains")
        assert cell["conditions"].get("trained_on") != cell["test_domain"] and not cell["published"]


def test_a_sweep_resumes_and_never_mixes_settings(sweep, csvpt, tmp_path):
    one = {"algorithms": "PromptFL", "test_domains": "photo"}
    assert "1 jobs, 1 to run" in sweep("federated", "--dry-run", **one).out
    assert not (tmp_path / "out").exists()
    sweep("federated", **one)
    [job] = (tmp_path / "out").iterdir()
    before = untimed(job)
    for name in ("done", "results.jsonl", "model.json", "model.safetensors"):
        (job / name).unlink()
    csvpt("resume", tmp_path / "out")
    assert untimed(job) == before
    assert (
        "client_split is"
        in sweep("diprompt-3", status=2, algorithms="PromptFL", test_domains="sketch").err
    )
    for change in ({"rounds": 2}, {"image_size": 16}):
        assert (
            f"({next(iter(change))} is"
            in sweep("federated", status=2, algorithms="FedCLIP", **change).err
        )
    assert "its length is rounds" in sweep("federated", status=2, steps=2).err


def test_distances_of_a_case_worked_by_hand():
    features = [[[2.0, 0], [0, 3]], [[0, 1.0], [0, 5]], [[1.0, 0]]]
    labels = [np.array([0, 1]), np.array([0, 1]), np.array([2])]
    classwise, cosine = between([torch.tensor(x) for x in features], labels)
    assert (
        classwise[0][1] == classwise[1][0] == pytest.approx(2**0.5 / 2) and classwise[0][2] is None
    )
    assert cosine[1] == pytest.approx([1 - 0.5**0.5, 0, 1])


def test_distance_finds_a_copied_domain_at_zero(csvpt, own_data, clip, tmp_path):
    shutil.copytree(own_data / "art", own_data / "x$^$")
    arguments = "distance", own_data, *setting(backbone=clip)
    found = json.loads(csvpt(*arguments, "--json", "--out", tmp_path / "map.png").out)
    assert found["domains"] == [*DOMAINS, "x$^$"] and (tmp_path / "map.png").stat().st_size > 5000
    assert found["classwise"][0][4] == 0 < min(found["classwise"][0][1:4])
    assert f"{found['classwise'][0][1]:.3f}" in csvpt(*arguments).out


def test_the_distance_file_runs_and_reports(csvpt, benchmarks, clip, tmp_path):
    file, places = ROOT / "sweeps/diprompt-1.toml", ("--data-dir", benchmarks, "--out", tmp_path)
    shown = csvpt("sweep", file, *places, *setting(backbone=clip)).out
    assert "art_painting" in shown and csvpt("report", tmp_path).out == shown
    assert (tmp_path / "PACS-distances.png").exists()


def test_without_flower_the_command_gives_the_line_that_installs_it(csvpt, monkeypatch):
    monkeypatch.setitem(sys.modules, "flwr", None)
    assert 'pip install ".[flwr]"' in csvpt("flower", "server", status=2).err
