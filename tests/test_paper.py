"""What a paper needs of a report: other metrics, costs, LaTeX that fits, and curves."""

import csv
import io
import json
import re
import shutil
import subprocess

import numpy as np
import pytest
import torch
from records import SMALLEST_DOMAIN, write_row, write_run
from safetensors.torch import load_file
from sklearn import metrics
from support import make_job, needs_domainbed, read_records, stock_train

from domainbed_csvpt import fit
from domainbed_csvpt.runs.predictions import Predictions
from domainbed_csvpt.sweep.execution import run_job


def lines_of(csvpt, *arguments):
    found = map(json.loads, csvpt("report", *arguments, "--json").out.splitlines())
    return [line for line in found if line["selection"] == "training-domain"]


@pytest.mark.filterwarnings("ignore:y_pred contains classes")
def test_the_metrics_are_scikit_learns():
    random = np.random.default_rng(0)
    labels = random.choice([0, 1, 3], 200, p=[0.8, 0.15, 0.05])
    predicted = np.where(random.random(200) < 0.6, labels, random.integers(5, size=200))
    found = Predictions(*map(torch.tensor, (labels, predicted, random.random(200))))
    assert found.balanced_accuracy() == pytest.approx(
        metrics.balanced_accuracy_score(labels, predicted)
    )
    assert found.macro_f1() == pytest.approx(metrics.f1_score(labels, predicted, average="macro"))


def test_the_calibration_error_of_a_case_worked_by_hand():
    # The top bin has 1 and 0.95 with one hit, and another has 0.5 with a hit.
    found = Predictions(*map(torch.tensor, ([0, 0, 0], [0, 1, 0], [1.0, 0.95, 0.5])))
    assert found.ece() == pytest.approx((0.95 + 0.5) / 3)


def test_a_metric_is_that_of_the_selected_model_and_older_folders_say_what_they_lack(
    csvpt, data, small, tmp_path
):
    run = tmp_path / "run"
    fit(data, run, test_domain="photo", steps=12, checkpoint_freq=2, lr=0.3, **small)
    assert json.loads((run / "model.json").read_text())["step"] < 11
    scored = [*map(json.loads, csvpt("predict", run, data / "photo", "--json").out.splitlines())]
    true, guessed = [x["path"].split("/")[-2] for x in scored], [x["label"] for x in scored]
    [line] = lines_of(csvpt, run, "--metric", "macro-f1")
    assert line["macro_f1"] == pytest.approx(metrics.f1_score(true, guessed, average="macro"))
    assert "accuracy" not in line
    stored = load_file(run / "predictions.safetensors")["env2_in.confidences"].tolist()
    assert stored == pytest.approx([max(x["probabilities"].values()) for x in scored], abs=1e-5)
    assert (
        "only the accuracy"
        in csvpt("report", run, "--metric", "ece", "--selection", "oracle", status=2).err
    )
    (run / "predictions.safetensors").unlink()
    assert "lacks predictions" in csvpt("report", run, "--metric", "ece", status=2).err


def test_the_worst_domain_is_taken_in_each_trial(csvpt, tmp_path):
    for trial, scores in enumerate([(0.2, 0.9, 0.9, 0.9), (0.9, 0.9, 0.4, 0.9)]):
        for i, score in enumerate(scores):
            write_run(tmp_path, "VPT", [i], lambda *_, s=score: s, trial_seed=trial)
    last = lines_of(csvpt, tmp_path, "--metric", "worst-domain")[-1]
    assert (last["test_domain"], last["accuracy"]) == ("worst", pytest.approx(0.3))


@needs_domainbed
def test_runs_record_their_libraries_and_costs(csvpt, data, small, tmp_path):
    for name in ("CSVPTPlus", "ERM", "ZeroShot"):
        job, words = make_job(tmp_path / "ours" / name, data, name, small)
        assert run_job(str(job), False).state == "done"
    stock_train(*words, "--output_dir", tmp_path / "stock")
    for folder in (job, tmp_path / "stock"):
        assert torch.__version__.startswith(
            json.loads((folder / "run.json").read_text())["versions"]["torch"]
        )
    costs = csvpt("report", tmp_path / "ours").out.split("\nCosts\n")[1]
    counts = dict(
        re.findall(r"^(\w+).* PACS +([\d,]+)( +[\d.]+){3}$", costs, re.M)[i][:2] for i in range(3)
    )
    prompts, updates, head = 3 * 3 * (32 + 17), 3 + 3 * 4 * 4 * 32, 3 * 24
    assert (counts["CSVPTPlus"], counts["ZeroShot"]) == (f"{prompts + updates + head:,}", "0")
    assert len(lines_of(csvpt, tmp_path / "ours", "--metric", "balanced-accuracy")) == 3


def test_a_stock_run_with_several_test_domains_is_scored_on_each(csvpt, tmp_path):
    write_run(tmp_path, "ERM", [0, 2], lambda step, i, split: (step + i) / 16)
    found = {x["test_domain"]: x["accuracy"] for x in lines_of(csvpt, tmp_path)}
    assert found == {"art_painting": 9 / 16, "photo": 11 / 16, "average": 10 / 16}
    shown = csvpt("report", tmp_path).out
    assert "trained_on=cartoon+sketch" in shown and re.search(
        "algorithm +art_painting +photo +average", shown
    )


def test_several_folders_and_several_comparisons(csvpt, tmp_path):
    for name, accuracy in (("CSVPT", 0.75), ("VPT", 0.5), ("ERM", 0.25)):
        write_row(tmp_path / name, name, accuracy)
    arguments = [*tmp_path.iterdir(), tmp_path / "VPT"]
    arguments += ["--compare", "CSVPT", "ERM", "--compare", "CSVPT", "VPT"]
    paired = lines_of(csvpt, *arguments)[-1]["paired"]
    assert [(x["against"][:3], x["difference"]) for x in paired] == [("ERM", 0.5), ("VPT", 0.25)]
    *_, row = csv.DictReader(io.StringIO(csvpt("report", *arguments, "--format", "csv").out))
    assert (row["against"], row["against_2"]) == ("ERM (steps=10)", "VPT (steps=10)")
    assert "Left out" not in csvpt("report", *arguments).out


@pytest.mark.skipif(not shutil.which("pdflatex"), reason="LaTeX is not installed")
def test_the_latex_fits_an_article_with_the_best_in_bold(csvpt, tmp_path):
    for dataset in SMALLEST_DOMAIN:
        for trial in range(2):
            for name, accuracy, count in (("CSVPT", 0.8, 2), ("CSVPT", 0.6, 4), ("VPT", 0.7, 2)):
                given = {"backbone": "clip-b16", "n_prompts": count, "a_long_key": "[x]" * count}
                more = {"dataset": dataset, "trial_seed": trial, "given": given}
                write_row(tmp_path / "in", name, accuracy + trial / 50, **more)
    tables = csvpt("report", tmp_path / "in", "--format", "latex").out
    (tmp_path / "paper.tex").write_text(
        r"\documentclass{article}\usepackage{booktabs,graphicx}\begin{document}"
        f"See \\ref{{tab:pacs-training-domain}}.\n{tables}\\end{{document}}"
    )
    for _ in range(2):
        command = ["pdflatex", "-halt-on-error", "-interaction=batchmode", "paper.tex"]
        subprocess.run(command, cwd=tmp_path, check=True, capture_output=True)
    log = (tmp_path / "paper.log").read_text(errors="replace")
    assert not re.findall("Overfull.*|undefined references|multiply.defined|too large", log)
    assert set(re.findall(r"\\textbf\{([\d.]+)", tables)) == {"81.0"}


def test_tensorboard_reads_the_records_back_once(csvpt, tmp_path):
    from tensorboard.backend.event_processing.event_accumulator import EventAccumulator

    run = write_run(tmp_path / "in", "VPT", [0], lambda step, *_: step / 16, dataset="../x")
    (run / "done").unlink()
    for _ in range(2):
        csvpt("report", tmp_path / "in", "--tensorboard", tmp_path / "curves")
    [events] = (tmp_path / "curves").rglob("events.*")
    points = EventAccumulator(str(events)).Reload().Scalars("env0_in_acc")
    expected = [(record["step"], record["env0_in_acc"]) for record in read_records(run)]
    assert [(point.step, point.value) for point in points] == expected
