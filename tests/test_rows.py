"""A row says what it is, and is paired only with its like."""

import json
import math
import re

import numpy as np
import pytest
import torch
from records import write_row, write_run
from safetensors.torch import save_file
from support import make_job, needs_domainbed, stock_train

from domainbed_csvpt import fit
from domainbed_csvpt.report import stock
from domainbed_csvpt.report.contents import build_report
from domainbed_csvpt.sweep.execution import run_job

CLIP = {"backbone": "clip-b16"}


def averages(csvpt, folder, *more):
    lines = csvpt("report", folder, "--json", "--selection", "training-domain", *more).out
    return [line for line in map(json.loads, lines.splitlines()) if line["is_summary"]]


def write_ours(sweep, algorithm, given, **more):
    """A whole row as a launcher records it, at the default length."""
    from domainbed import hparams_registry

    from domainbed_csvpt.bridge.settings import plain_values

    hparams = plain_values(hparams_registry.default_hparams(algorithm, "PACS")) | given
    hparams |= {"image_size": 224, "batch_size": int(hparams["batch_size"])}
    for folder in write_row(sweep, algorithm, 0.95, given=given, steps=None, **more):
        records = [json.loads(x) for x in (folder / "results.jsonl").read_text().splitlines()]
        first = records[0] | {"hparams": hparams}
        last = first | {"step": 5000, "epoch": 5000 * hparams["batch_size"] / 1336}
        (folder / "results.jsonl").write_text(f"{json.dumps(first)}\n{json.dumps(last)}\n")


@needs_domainbed
@pytest.mark.parametrize(
    ("algorithm", "given", "label", "published"),
    [
        ("CSVPT", {}, {}, 0.966),
        ("CSVPT", {"n_prompts": 10, "resnet18": True, "lora_lr_scale": 1.0}, {}, 0.966),
        ("CSVPT", {"n_prompts": 0, "lora_rank": 4}, {"lora_rank": 4, "n_prompts": 0}, None),
        ("CSVPT", {"blend": 0.5}, {"blend": 0.5}, None),
        ("CSVPT", {"batch_size": 8}, {"batch_size": 8}, 0.966),
        ("MIRO", {"blend": 0.5, "averaging": True, "compile": False}, {}, 0.952),
        ("ERM", CLIP | {"blend": 0.5, "mmd_gamma": 2.0, "resnet18": True}, CLIP, 0.929),
        ("CORAL", CLIP | {"mmd_gamma": 2.0}, CLIP | {"mmd_gamma": 2.0}, None),
        ("CORAL", {"mmd_gamma": 1.0, "resnet18": True}, {"resnet18": True}, None),
        ("DANN", {"lr": 0.1}, {}, None),
    ],
)
def test_a_lone_row_shows_each_departure_that_had_an_effect_in_every_format(
    algorithm, given, label, published, csvpt, tmp_path
):
    write_ours(tmp_path / "in", algorithm, given)
    [line] = averages(csvpt, tmp_path / "in", "--out", tmp_path)
    assert (line["conditions"], line["published"]) == (label, published)
    texts = [
        path.read_text("utf-8") for path in tmp_path.glob("report.*") if "json" not in path.name
    ]
    for text in (csvpt("report", tmp_path / "in").out, *texts):
        shown = {key for key in given if f"{key}={given[key]}" in text.replace("\\_", "_")}
        assert shown - {"backbone"} == label.keys() - {"backbone"}


def test_without_domainbed_a_stock_row_shows_all_that_was_given(csvpt, tmp_path, monkeypatch):
    def absent():
        raise ImportError

    monkeypatch.setattr(stock, "make_importable", absent)
    write_row(tmp_path, "CORAL", 0.5, given={"mmd_gamma": 1.5, "blend": 0.25})
    assert averages(csvpt, tmp_path)[0]["conditions"] == {"mmd_gamma": 1.5, "steps": 10}


@needs_domainbed
@pytest.mark.parametrize("algorithm", ["MIRO", "ERM"])
def test_shared_hparams_without_effect_are_accepted_and_make_no_row(
    algorithm, csvpt, data, clip, tmp_path
):
    idle = {"blend": 0.5, "averaging": True, "mmd_gamma": 2.0}
    for trial, more in enumerate(({}, idle, idle)):
        given = {"backbone": clip, "batch_size": 4} | more
        job, words = make_job(tmp_path / str(trial), data, algorithm, given, trial_seed=trial)
        stock_train(*words, "--output_dir", job) if trial == 2 else run_job(str(job), False)
    [row] = build_report(tmp_path).rows
    assert len(row.runs) == 3 and not row.label.keys() & idle.keys()


@pytest.mark.parametrize(
    ("algorithm", "key", "value"),
    [
        ("MIRO", "blend", 0.5),
        ("MIRO", "averaging", True),
        ("LinearProbe", "n_prompts", 3),
        ("ZeroShot", "lr", 0.1),
        ("LogisticProbe", "data_augmentation", True),
        ("VPT", "generator_lr_scale", 2.0),
        ("CSVPT", "lora_lr_scale", 2.0),
    ],
)
def test_fit_refuses_a_setting_that_can_have_no_effect(algorithm, key, value, data, clip, tmp_path):
    with pytest.raises(ValueError, match=f"{key} has no effect on {algorithm}"):
        fit(data, tmp_path / "run", algorithm=algorithm, backbone=clip, **{key: value})
    assert not (tmp_path / "run").exists()


def test_federate_refuses_augmentation_that_a_text_method_would_not_do(csvpt, data, clip, tmp_path):
    given = "--set", f"backbone={clip}", "--set", "data_augmentation=true"
    result = csvpt("federate", data, "--out", tmp_path / "run", *given, status=2)
    assert "data_augmentation has no effect on DiPrompT" in result.err


@needs_domainbed
@pytest.mark.parametrize(
    ("algorithm", "tables", "refused"),
    [
        ("MIRO", "[hparams.MIRO]\nblend = 0.5", "blend"),
        ("ERM", "[hparams.ERM]\naveraging = true", "averaging"),
        ("ERM", "[hparams.ERM]\nresnet18 = true", "resnet18"),
        ("VPT", "[hparams.VPT]\nresnet18 = true", "resnet18"),
        ("VPT", "[hparams.VPT]\nlora_lr_scale = 2.0\n[grid]\nlora_rank = [0, 2]", None),
        ("MIRO", "blend = 0.5", None),
    ],
)
def test_an_algorithms_own_table_holds_only_what_it_uses(
    algorithm, tables, refused, csvpt, data, clip, tmp_path
):
    (tmp_path / "s.toml").write_text(
        f'datasets = ["PACS"]\nalgorithms = ["{algorithm}"]\n'
        f'[hparams]\nbackbone = "{clip}"\n{tables}'
    )
    places = "--data-dir", data.parent, "--out", tmp_path / "out", "--dry-run"
    result = csvpt("sweep", tmp_path / "s.toml", *places, status=2 if refused else 0)
    assert not refused or f"[hparams.{algorithm}]: setting {refused} has no effect" in result.err


def test_domain_adaptation_has_a_table_of_its_own_and_no_pair(csvpt, tmp_path):
    write_row(tmp_path, "ERM", 0.5, given=CLIP)
    write_row(tmp_path, "DANN", 0.9, given=CLIP, task="domain_adaptation")
    blocks = csvpt("report", tmp_path, "--selection", "training-domain").out.split("\n\n")
    found = {b.split("\n")[0]: re.findall(r"^(ERM|DANN).* \d", b, re.M) for b in blocks[:-1]}
    assert found == {
        "PACS, training-domain selection": ["ERM"],
        "PACS, domain adaptation, training-domain selection": ["DANN"],
    }
    line = averages(csvpt, tmp_path)[1]
    assert line["conditions"]["task"] == "domain_adaptation"
    assert not (line["paired"] or line["published"])
    assert "same conditions" in csvpt("report", tmp_path, "--compare", "DANN", "ERM", status=2).err


def test_rows_with_other_source_domains_are_not_paired(csvpt, tmp_path):
    write_row(tmp_path, "VPT", 0.5)
    write_run(tmp_path, "CSVPT", [0, 1], lambda *_: 0.9)
    assert not build_report(tmp_path).pairs


def write_search(sweep, algorithm, draws):
    return [
        write_row(sweep, algorithm, 0.5 + draw / 100, hparams_seed=draw, trial_seed=trial)
        for trial, draw in np.ndindex(2, draws)
    ]


def test_only_equal_searches_are_paired(csvpt, tmp_path):
    write_search(tmp_path, "CSVPT", 3)
    write_search(tmp_path, "VPT", 1)
    write_search(tmp_path, "ZeroShot", 1)
    lines = averages(csvpt, tmp_path, "--compare", "CSVPT", "VPT", "--compare", "CSVPT", "ZeroShot")
    assert [line["draws"] for line in lines] == [1, 1, 3]
    [paired] = lines[-1]["paired"]  # ZeroShot has nothing to search
    assert "ZeroShot" in paired["against"] and "unequal searches" in lines[-1]["notes"][-1]
    assert re.search(r"CSVPT - VPT.*unequal searches", csvpt("report", tmp_path).out)


def test_an_unfinished_draw_is_shown_and_unpairs_its_trial_but_a_diverged_one_was_tried(
    csvpt, tmp_path
):
    job = write_search(tmp_path, "CSVPT", 2)[1][3]
    write_search(tmp_path, "VPT", 2)
    (job / "done").unlink()
    line = averages(csvpt, tmp_path)[-1]
    assert (line["draws"], line["unfinished"], line["paired"][0]["trials"]) == (1, 1, 1)
    assert re.search(r"^CSVPT.* 2 +1 to 2 +1$", csvpt("report", tmp_path).out, re.M)
    (job / "err.txt").write_text("domainbed-csvpt: error: the loss is not finite")
    line = averages(csvpt, tmp_path)[-1]
    assert (line["draws"], line["unfinished"], line["paired"][0]["trials"]) == (2, 1, 2)


def test_an_unfinished_job_counts_only_for_its_own_row(csvpt, tmp_path):
    write_row(tmp_path, "VPT", 0.5)
    for tests in ([1, 2, 3], [0, 2, 3]):
        job = [write_run(tmp_path, "VPT", tests, lambda *_: 0.5, trial_seed=t) for t in (0, 1)][1]
    (job / "done").unlink()
    found = {x["conditions"].get("trained_on"): x["unfinished"] for x in averages(csvpt, tmp_path)}
    assert found == {None: 0, "art_painting": 0, "cartoon": 1}


def write_scored(sweep, algorithm, right, trial, *, predictions=True):
    """One job on PACS's first domain. `right` says which of its images it got right."""
    sizes = [len(right) * 5 // 4] * 4
    given = {"trial_seed": trial, "domain_sizes": sizes, "smallest": sizes[0]}
    folder = write_run(sweep, algorithm, [0], lambda *_: right.mean(), **given)
    labels = torch.arange(len(right)) % 2
    columns = {"labels": labels, "guesses": labels ^ torch.from_numpy(~right).long()}
    columns["confidences"] = torch.ones(len(right))
    if predictions:
        save_file(
            {f"env0_in.{k}": v for k, v in columns.items()}, folder / "predictions.safetensors"
        )


def interval_of(sweep, **more):
    report = build_report(sweep, rules=["training-domain"], **more)
    return report.difference(report.pairs[0], "training-domain", "PACS", 0).interval


@pytest.mark.parametrize("metric", ["accuracy", "balanced-accuracy"])
def test_equal_differences_have_the_interval_of_a_bootstrap_over_the_images(metric, tmp_path):
    from domainbed_csvpt.report.metrics import find_metric

    random = np.random.default_rng(0)
    ours = random.random(400) < 0.8
    theirs = np.where(random.random(400) < 0.3, random.random(400) < 0.6, ours)
    for trial in (0, 1):
        write_scored(tmp_path, "CSVPT", ours, trial)
        write_scored(tmp_path, "VPT", theirs, trial)
    gaps = random.choice(ours.astype(int) - theirs, (4000, 400)).mean(1)
    expected = np.quantile(gaps, [0.025, 0.975])
    assert interval_of(tmp_path, metric=find_metric(metric)) == pytest.approx(expected, abs=0.005)


def test_without_predictions_the_interval_takes_the_two_as_independent(tmp_path):
    for trial in (0, 1):
        write_scored(tmp_path, "CSVPT", np.arange(400) < 320, trial, predictions=False)
        write_scored(tmp_path, "VPT", np.arange(400) < 300, trial, predictions=False)
    half = 1.96 * math.sqrt((0.8 * 0.2 + 0.75 * 0.25) / 400)
    assert interval_of(tmp_path) == pytest.approx((0.05 - half, 0.05 + half), abs=5e-4)


def test_the_interval_of_two_equal_algorithms_holds_0_although_the_trials_agree(tmp_path):
    """Each algorithm is right on the same images in every trial, but for a few."""
    held = 0
    for seed in range(40):
        random = np.random.default_rng(seed)
        for name in ("CSVPT", "VPT"):
            usual = random.random(200) < 0.7
            for trial in range(3):
                write_scored(tmp_path / str(seed), name, usual ^ (random.random(200) < 0.01), trial)
        low, high = interval_of(tmp_path / str(seed))
        held += low < 0 < high
    assert held >= 35


@needs_domainbed
def test_departures_from_the_authors_stand_with_the_figure(csvpt, tmp_path):
    write_ours(tmp_path / "ours", "CoOp", {})
    [note] = averages(csvpt, tmp_path / "ours")[0]["notes"]
    assert (
        "weight_decay=0.0 in place of 0.0005; augmentations=none in place of crop and flip" in note
    )
    theirs = {"weight_decay": 5e-4, "data_augmentation": True, "augmentations": ["crop", "flip"]}
    write_ours(tmp_path / "theirs", "CoOp", theirs | {"total_steps": 5001})
    [line] = averages(csvpt, tmp_path / "theirs")
    assert (line["notes"], line["published"]) == ([], 0.964)


def test_promptfls_departures_stand_with_its_figure(csvpt, data, clip, tmp_path):
    given = "--algorithm", "PromptFL", "--rounds", 1, "--set", f"backbone={clip}"
    csvpt("federate", data, "--out", tmp_path, "--test-domain", "art", *given)
    first = csvpt("report", tmp_path).out.split("\n\n")[0]
    assert first.startswith("PACS, last selection")
    assert all(
        w in first for w in ("weight_decay", "crop and flip", "local_epochs=1", "plain mean")
    )
