"""A report's figures count only what they should."""

import json
import re
import shutil

import numpy as np
import pytest
import torch
from records import write_row, write_run
from support import DOMAINS, make_job, needs_domainbed, read_records, stock_train

from domainbed_csvpt import fit, load
from domainbed_csvpt.federated import simulation
from domainbed_csvpt.sweep.execution import run_job


def report(csvpt, folder, *more):
    lines = map(json.loads, csvpt("report", folder, "--json", *more).out.splitlines())
    return {(line["selection"], line["test_domain"]): line for line in lines}


@pytest.fixture
def table(own_data):
    """Images 0 to 3 of each class are test rows. Those of sketch have wrong labels."""
    rows = ["path,label,domain,split"]
    for path in sorted(own_data.rglob("*.png")):
        domain, label, split = *path.parts[-3:-1], "test" if int(path.stem) < 4 else "train"
        label = "red" if (domain, split) == ("sketch", "test") else label
        rows.append(f"{path.relative_to(own_data)},{label},{domain},{split}")
    (own_data / "all.csv").write_text("\n".join(rows))
    return own_data / "all.csv"


def on_test_rows(run, table, domain):
    """Return the true and the predicted labels of a domain's test rows."""
    rows = [line.split(",") for line in table.read_text().splitlines()]
    rows = [row for row in rows if row[2:] == [domain, "test"]]
    answers = load(run).classify([table.parent / row[0] for row in rows])
    return np.array([row[1] for row in rows]), np.array([answer["label"] for answer in answers])


@pytest.mark.parametrize(
    "command",
    [
        "fit --algorithm LogisticProbe --set batch_size=4",
        "federate --algorithm VPT --rounds 2 --set n_clients=3 --set lr=0.01",
    ],
)
def test_official_splits_score_the_unseen_domain_and_show_seen_ones_apart(
    command, table, csvpt, clip, tmp_path
):
    run, given = tmp_path / "run", ("--set", f"backbone={clip}", "--set", "precision=fp32")
    summary = csvpt(*command.split(), table, "--out", run, "--test-domain", "sketch", *given).out
    truth = {name: np.equal(*on_test_rows(run, table, name)).mean() for name in DOMAINS}
    lines = report(csvpt, run)
    unseen = {d: x["accuracy"] for (rule, d), x in lines.items() if rule == "training-domain"}
    seen = {d: x["accuracy"] for (rule, d), x in lines.items() if rule == "seen-domains"}
    assert unseen == pytest.approx({"sketch": truth.pop("sketch")})
    assert seen == pytest.approx(truth | {"average": np.mean([*truth.values()])})
    assert re.search(rf"sketch \(test\) +{unseen['sketch']:.1%} +test domain", summary)
    assert summary.count("test rows of a seen domain") == 3
    assert "(test)" not in csvpt("report", run, "--out", tmp_path / "report").out

    labels, predicted = on_test_rows(run, table, "sketch")
    [line] = report(csvpt, run, "--metric", "balanced-accuracy").values()
    assert line["balanced_accuracy"] == pytest.approx((predicted == labels).mean())


def test_official_splits_without_a_test_domain_give_no_unseen_score(table, csvpt, small, tmp_path):
    fit(table, tmp_path / "run", steps=2, **small)
    assert set(report(csvpt, tmp_path / "run")) == {
        ("seen-domains", name) for name in (*DOMAINS, "average")
    }


@pytest.fixture
def federated_sweep(csvpt, clip, tmp_path, in_process):
    def run(data, *more, status=0):
        (tmp_path / "s.toml").write_text(
            'kind = "federated"\ndatasets = ["Mine"]\nalgorithms = ["VPT"]\nrounds = 2\n'
            f'[folders]\nMine = "{data}"\n[hparams]\nbackbone = "{clip}"\nn_clients = 4\n'
            'clients_per_round = 2\nprecision = "fp32"'
        )
        return csvpt("sweep", tmp_path / "s.toml", "--out", tmp_path / "out", *more, status=status)

    return run


def test_a_federated_sweep_on_official_splits_has_a_job_for_each_domain(
    table, federated_sweep, csvpt, tmp_path
):
    assert "All 4 jobs" in federated_sweep(table).out
    lines = report(csvpt, tmp_path / "out")
    for name in DOMAINS:
        [chosen] = lines["last", name]["chosen"]
        expected = np.equal(*on_test_rows(chosen["folder"], table, name)).mean()
        assert lines["last", name]["accuracy"] == pytest.approx(expected)
        runs = [chosen["folder"] for chosen in lines["seen-domains", name]["chosen"]]
        expected = np.mean([np.equal(*on_test_rows(run, table, name)).mean() for run in runs])
        assert len(runs) == 3 and lines["seen-domains", name]["accuracy"] == pytest.approx(expected)
    assert lines["last", "average"]["accuracy"] == pytest.approx(
        np.mean([lines["last", name]["accuracy"] for name in DOMAINS])
    )


def test_patience_never_decides_a_seen_domains_score(federated_sweep, csvpt, data, clip, tmp_path):
    both = "--set", "protocols=seen-domains", "--set", "patience=1"
    assert "patience would stop on" in federated_sweep(data, *both, status=2).err
    given = "--set", f"backbone={clip}", "--set", "patience=1", "--checkpoint-freq", 1
    csvpt("federate", data, "--out", tmp_path / "run", "--rounds", 4, *given)
    assert "patience used its held-out images" in csvpt("report", tmp_path / "run", status=2).err


def test_last_takes_the_last_checkpoint_and_never_looks_at_the_test_domain(csvpt, tmp_path):
    table = {
        0: {0: (0.9, 0.1), 5: (0.1, 0.1), 9: (0.6, 0.3)},
        1: {0: (0, 0), 5: (0, 0), 9: (0.5, 0.8)},
    }
    for draw, own in table.items():
        write_run(
            tmp_path, "VPT", [0], lambda step, i, _, own=own: own[step][i == 0], hparams_seed=draw
        )
    [line] = report(csvpt, tmp_path, "--selection", "last").values()
    assert (line["accuracy"], line["chosen"][0]["step"], line["draws"]) == (0.3, 9, 2)


@needs_domainbed
@pytest.mark.parametrize("algorithm", ["VPT", "ERM"])
@pytest.mark.parametrize("launcher", ["ours", "stock"])
def test_report_and_resume_both_refuse_records_that_lack_any_line(
    algorithm, launcher, csvpt, data, clip, tmp_path, monkeypatch
):
    from domainbed import datasets

    monkeypatch.setattr(datasets.PACS, "N_STEPS", 6)  # so that no argument gives the length
    monkeypatch.setattr(datasets.PACS, "CHECKPOINT_FREQ", 2)
    given = {"backbone": clip, "batch_size": 4}
    job, words = make_job(tmp_path / "out/job", data, algorithm, given, steps=0)
    if launcher == "ours":
        assert run_job(str(job), False).state == "done"
    else:
        stock_train(*words, "--output_dir", job)
    whole = (job / "results.jsonl").read_text().splitlines(keepends=True)
    assert len(whole) == 4 and report(csvpt, job.parent)
    for lost in range(4):
        (job / "results.jsonl").write_text("".join(whole[:lost] + whole[lost + 1 :]))
        [fault] = re.findall(r"damaged: .* step \d", csvpt("report", job.parent, status=2).err)
        assert fault in csvpt("resume", job.parent, status=1).err


def test_a_stock_run_of_unknown_length_is_compared_with_its_neighbours(csvpt, tmp_path):
    records = write_row(tmp_path, "ERM", 0.5, steps=None)[1] / "results.jsonl"
    assert report(csvpt, tmp_path)["oracle", "average"]["conditions"] == {"steps": 10}
    records.write_text("".join(records.read_text().splitlines(keepends=True)[:2]))
    assert ("oracle", "average") not in report(csvpt, tmp_path)
    assert "ends at step 5 of 10" in csvpt("report", tmp_path).out
    assert "ends at step 5 of 10" in csvpt("resume", tmp_path, status=1).err


def test_one_update_that_is_not_finite_fails_a_simulation(csvpt, data, clip, tmp_path, monkeypatch):
    def spoiled(*arguments):
        result = train_client(*arguments)
        if arguments[3:5] == (2, 1):
            next(iter(result.update.tensors.values())).fill_(torch.nan)
        return result

    train_client, run = simulation.train_client, tmp_path / "run"
    command = "federate", data, "--out", run, "--rounds", 3, "--test-domain", "art"
    command += "--set", f"backbone={clip}", "--set", "n_clients=3"
    with monkeypatch.context() as patch:
        patch.setattr(simulation, "train_client", spoiled)
        assert "in round 1, client 2 diverged" in csvpt(*command, status=1).err
    assert not (run / "done").exists()

    csvpt(*command)  # and as earlier releases left such a run:
    dropped = {"left_out": [{"round": 1, "client": "2", "cause": "its loss is not finite"}]}
    (run / "results.jsonl").write_text(json.dumps(read_records(run)[0] | dropped))
    for again in (("report", run), command):
        assert "an update is not finite" in csvpt(*again, status=2).err


@pytest.fixture
def leaky(own_data):
    for number in (0, 1):
        shutil.copy(own_data / f"art/red/{number}.png", own_data / f"photo/red/copy{number}.png")
    return own_data


@needs_domainbed
def test_a_copy_of_a_test_image_is_refused_in_users_data(
    leaky, federated_sweep, csvpt, small, clip, tmp_path, in_process
):
    message = r"2 of the test images would also be trained on, as .*art/red/0.png and .*copy0.png"
    assert re.search(message, federated_sweep(leaky, status=2).err)
    with pytest.raises(ValueError, match=message):
        fit(leaky, tmp_path / "run", test_domain="art", steps=1, **small)
    (tmp_path / "s.toml").write_text(
        'datasets = ["Leaky"]\nalgorithms = ["VPT"]\nsteps = 1\n'
        f'[folders]\nLeaky = "{leaky}"\n[hparams]\nbackbone = "{clip}"'
    )
    command = "sweep", tmp_path / "s.toml", "--out", tmp_path / "out"
    assert re.search(message, csvpt(*command, status=2).err)
    assert not (tmp_path / "out").exists()
    with pytest.raises(ValueError, match=message):  # also for a stock algorithm on its own network
        stock_train(
            "--dataset",
            "Leaky",
            "--algorithm",
            "ERM",
            "--output_dir",
            tmp_path / "erm",
            "--hparams",
            '{"batch_size": 4}',
        )
    csvpt(*command, "--set", "test_domains=sketch")  # nothing of that domain leaks


@needs_domainbed
def test_a_benchmarks_shared_images_are_counted_in_every_format(leaky, csvpt, small, tmp_path):
    for test in (0, 1):
        job, words = make_job(tmp_path / f"out/{test}", leaky, "VPT", small, test_envs=test)
        run_job(str(job), False) if test else stock_train(*words, "--output_dir", job)
    lines = report(csvpt, tmp_path / "out", "--out", tmp_path / "report")
    assert [lines["oracle", name]["shared_images"] for name in DOMAINS[:2]] == [2, 0]
    files = list((tmp_path / "report").glob("report.*"))
    assert len(files) == 5 and all("has too: 2 in art." in f.read_text("utf-8") for f in files)


VLCS = [1415, 2656, 3282, 3376]


@pytest.mark.parametrize(
    ("recorded", "is_whole"),
    [
        ({"domain_sizes": VLCS}, True),
        ({"domain_sizes": [1415, 2656, 3281, 3376]}, False),
        ({"validation_sizes": [n // 5 for n in VLCS]}, True),
        ({"validation_sizes": [283, 300, 300, 300]}, False),
    ],
)
def test_a_benchmark_is_whole_only_if_every_domain_is(recorded, is_whole, csvpt, tmp_path):
    write_row(tmp_path, "ERM", 0.8, dataset="VLCS", given={"backbone": "clip-b16"}, **recorded)
    line = report(csvpt, tmp_path)["training-domain", "average"]
    assert (line["published"] == 0.814) == is_whole
    assert any("not the whole of VLCS" in note for note in line["notes"]) != is_whole


@pytest.mark.parametrize("sizes", [VLCS, [1415, 1500, 1500, 1500]])
def test_the_first_releases_accuracies_tell_whether_a_benchmark_was_whole(sizes, csvpt, tmp_path):
    given = {"backbone": "clip-b16", "backbone_fingerprint": "sha256:0"}
    write_run(
        tmp_path, "ERM", [0], lambda _, i, __: 199 / (sizes[i] // 5), dataset="VLCS", given=given
    )
    assert ("not the whole" in csvpt("report", tmp_path).out) == (sizes != VLCS)


@pytest.mark.parametrize("algorithm", ["VPT", "LinearProbe"])
@pytest.mark.parametrize("damage", ["zeros", "noise", "rotated", "cut"])
def test_a_damaged_cache_changes_no_record(algorithm, damage, data, clip, tmp_path, monkeypatch):
    monkeypatch.setenv("CSVPT_CACHE", str(cache := tmp_path / "cache"))
    given = {"algorithm": algorithm, "backbone": clip, "steps": 5, "precision": "fp32", "lr": 0.01}
    fit(data, tmp_path / "before", test_domain="art", **given)
    for file in cache.glob("csvpt-*"):
        half = len(content := file.read_bytes()) // 2
        rest = {"zeros": bytes(half), "noise": np.random.default_rng(0).bytes(half), "cut": b""}
        file.write_bytes(
            content[-half:] + content[:-half]
            if damage == "rotated"
            else content[:-half] + rest[damage]
        )
    fit(data, tmp_path / "after", test_domain="art", **given)
    for before, after in zip(
        *(read_records(tmp_path / n) for n in ("before", "after")), strict=True
    ):
        scores = [key for key in before if key.endswith(("_acc", "loss"))]
        assert [after[k] for k in scores] == pytest.approx([before[k] for k in scores], abs=1e-5)


def test_a_cache_that_is_deleted_while_it_is_written_only_costs_time(
    data, small, tmp_path, monkeypatch
):
    from domainbed_csvpt.data import pixels

    def deleting(*arguments):
        shutil.rmtree(tmp_path / "cache", ignore_errors=True)
        return decode(*arguments)

    fit(data, tmp_path / "before", steps=3, **small)
    decode = pixels.open_image
    monkeypatch.setattr(pixels, "open_image", deleting)
    monkeypatch.setenv("CSVPT_CACHE", str(tmp_path / "cache"))
    fit(data, tmp_path / "after", steps=3, **small)
    before, after = (read_records(tmp_path / name)[-1]["loss"] for name in ("before", "after"))
    assert before == after


def test_distances_and_a_sweep_are_both_reported(csvpt, data, clip, tmp_path):
    (tmp_path / "d.toml").write_text(
        f'kind = "distance"\ndatasets = ["PACS"]\n[hparams]\nbackbone = "{clip}"'
    )
    far, sweep = tmp_path / "all/far", tmp_path / "all/sweep"
    shown = csvpt("sweep", tmp_path / "d.toml", "--data-dir", data.parent, "--out", far).out
    write_row(sweep, "VPT", 0.5)
    for folders in ([far, sweep], [sweep, far], [far.parent]):
        out = csvpt("report", *folders).out
        assert shown in out and "training-domain selection" in out
    assert "text or json" in csvpt("report", far, sweep, "--format", "latex", status=2).err
