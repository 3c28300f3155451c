"""`csvpt report`."""

import csv
import io
import json
import re
import shutil
from html.parser import HTMLParser

import pytest
from hypothesis import given, settings
from hypothesis import strategies as st
from PIL import Image
from records import SMALLEST_DOMAIN, write_random_sweep, write_row, write_run
from scipy.stats import ttest_rel
from support import needs_domainbed

from domainbed_csvpt.report.contents import build_report
from domainbed_csvpt.report.runs import read_runs

CLIP = {"backbone": "clip-b16"}


@pytest.fixture
def lines(csvpt):
    def report(sweep, *more, selection="training-domain", domain="average"):
        found = map(json.loads, csvpt("report", sweep, "--json", *more).out.splitlines())
        return [x for x in found if x["selection"] == selection and x["test_domain"] == domain]

    return report


@needs_domainbed
@pytest.mark.parametrize("levels", [4, 1024])
def test_every_cell_equals_stock_collect_results(levels, csvpt, tmp_path, capsys):
    from domainbed import model_selection as stock
    from domainbed.lib import reporting
    from domainbed.scripts.collect_results import print_results_tables

    write_random_sweep(tmp_path, 0, levels)
    # DomainBed breaks a tie between draws by the order in which the system lists their folders.
    records = reporting.load_records(str(tmp_path)).sorted(lambda r: r["args"]["hparams_seed"])
    found = [json.loads(line) for line in csvpt("report", tmp_path, "--json").out.splitlines()]
    for rule, method in {
        "training-domain": stock.IIDAccuracySelectionMethod,
        "oracle": stock.OracleSelectionMethod,
        "leave-one-out": stock.LeaveOneOutSelectionMethod,
    }.items():
        print_results_tables(records, method, False)
        rows = re.findall(r"^ERM.*", capsys.readouterr().out, re.M)
        vlcs, pacs, averages = ([*map(float, re.findall(r"[\d.]+", row))] for row in rows)
        ours = [line for line in found if line["selection"] == rule]
        expected = []
        for line in ours[:-1]:
            expected += [line["accuracy"], line["standard_error"]][: 1 + bool(line["chosen"])]
        assert pacs + vlcs == pytest.approx([100 * value for value in expected], abs=0.051)
        assert averages[-1] == pytest.approx(100 * ours[-1]["accuracy"], abs=0.051)


def test_the_three_rules_on_a_case_worked_by_hand(lines, tmp_path):
    # By draw and step: source validation, the test domain's `out`, and its `in`.
    table = {
        0: {0: (0.1, 0.1, 0.10), 5: (0.9, 0.2, 0.11), 9: (0.5, 0.6, 0.12)},
        1: {0: (0.1, 0.1, 0.20), 5: (0.6, 0.8, 0.21), 9: (0.7, 0.5, 0.22)},
    }
    folders = [
        write_run(
            *(tmp_path, "VPT", [0]),
            lambda step, i, split, own=own: own[step][0 if i else 1 if split == "out" else 2],
            hparams_seed=draw,
        )
        for draw, own in table.items()
    ]
    for rule, (draw, step, accuracy) in {
        "training-domain": (0, 5, 0.11),
        "test-domain": (1, 5, 0.21),
        "oracle": (0, 9, 0.12),
    }.items():
        [line] = lines(tmp_path, selection=rule, domain="art_painting")
        [chosen] = line["chosen"]
        assert (line["accuracy"], chosen["step"]) == (accuracy, step)
        assert chosen["folder"] == str(folders[draw])
        assert chosen["searched"] == {"lr": pytest.approx(10.0 ** -(3 + draw))}
    assert not lines(tmp_path, selection="leave-one-out", domain="art_painting")


def append(path, text):
    path.write_text(path.read_text() + text)


def rewrite(folder, old, new):
    path = folder / "results.jsonl"
    path.write_text(path.read_text().replace(old, new))


def fail(folder):
    (folder / "done").unlink()
    (folder / "err.txt").write_text("Traceback (most recent call last):\n  ...\nOSError: no room\n")


@pytest.mark.parametrize(
    ("spoil", "reason"),
    [
        (lambda run: (run / "done").unlink(), "unfinished at step 9"),
        (lambda run: [file.unlink() for file in list(run.iterdir())], "not begun"),
        (fail, "failed: OSError: no room"),
        (lambda run: append(run / "results.jsonl", '{"step": 1'), "half-written: line 4"),
        (lambda run: append(run / "results.jsonl", "[1]\n"), "no DomainBed record"),
        (lambda run: rewrite(run, '"loss": 1.0', '"loss": NaN'), "loss is not finite"),
        (lambda run: rewrite(run, '"step": 5', '"step": 0'), "more than one run"),
        (lambda run: rewrite(run, '"test_envs": [2]', '"test_envs": [7]'), "test_envs are [7]"),
    ],
)
def test_a_bad_run_is_named_and_leaves_no_average(spoil, reason, csvpt, lines, tmp_path):
    run = write_row(tmp_path, "VPT", 0.5)[2]
    spoil(run)
    out = csvpt("report", tmp_path).out
    assert re.search(rf"{run.name}.*{re.escape(reason)}", out)
    assert re.search(r"VPT \(steps=10\) +50.0 +50.0 +(X +50.0 +X|50.0 +1 +1 +1)", out)
    assert not lines(tmp_path) and lines(tmp_path, domain="sketch")
    assert run.name in csvpt("report", tmp_path, "--json").err


@settings(max_examples=25)
@given(cut=st.floats(0, 1), done=st.booleans())
def test_records_cut_anywhere_count_only_if_whole_and_done(cut, done, tmp_path_factory):
    run = write_run(tmp_path_factory.mktemp("sweep"), "VPT", [0], lambda *_: 0.5)
    whole = (run / "results.jsonl").read_bytes()
    (run / "results.jsonl").write_bytes(kept := whole[: round(cut * len(whole))])
    if not done:
        (run / "done").unlink()
    runs, skipped = read_runs(run.parent)
    assert len(runs) + len(skipped) == 1
    assert bool(runs) == (done and kept.strip() == whole.strip())


def test_an_average_takes_only_trials_with_every_domain(lines, tmp_path):
    write_row(tmp_path, "VPT", 0.5)
    shutil.rmtree(write_row(tmp_path, "VPT", 0.9, trial_seed=1)[3])
    [average], [photo] = lines(tmp_path), lines(tmp_path, domain="photo")
    assert (average["accuracy"], average["trials"], photo["accuracy"]) == (0.5, 1, 0.7)


@pytest.mark.parametrize(
    "other",
    [{"given": {"n_prompts": 2}}, {"steps": 9}, {"holdout_fraction": 0.5}, {"smallest": 280}],
)
def test_unlike_runs_get_rows_of_their_own(other, lines, tmp_path):
    write_row(tmp_path, "VPT", 0.5)
    write_row(tmp_path, "VPT", 0.75, **other)
    found = lines(tmp_path)
    assert sorted(line["accuracy"] for line in found) == [0.5, 0.75]
    assert found[0]["conditions"] != found[1]["conditions"]


def test_two_datasets_under_two_backbones_have_no_common_average(lines, tmp_path):
    write_row(tmp_path, "ERM", 0.5, given=CLIP)
    write_row(tmp_path, "ERM", 0.75, dataset="VLCS")
    assert {line["dataset"] for line in lines(tmp_path)} == {"PACS", "VLCS"}


@pytest.mark.parametrize(
    ("more", "published"),
    [
        ({"given": CLIP}, 0.966),
        ({"given": {"backbone": "open_clip:ViT-L-14-quickgelu/openai"}}, 0.985),
        ({"given": CLIP, "smallest": 280}, None),
        ({"given": CLIP, "holdout_fraction": 0.5}, None),
        ({"given": CLIP | {"image_size": 112}}, None),
        ({"given": {"backbone": "hf:facebook/dinov2-small"}}, None),
        ({"given": CLIP, "dataset": "Mine"}, None),
    ],
)
def test_the_published_figure_needs_the_papers_backbone_and_data(
    more, published, csvpt, lines, tmp_path
):
    write_row(tmp_path, "CSVPT", 0.95, **more)
    [line] = lines(tmp_path)
    assert line["published"] == published
    assert line["difference_to_published"] == (published and pytest.approx(0.95 - published))
    assert lines(tmp_path, selection="oracle")[0]["published"] is None
    assert ("published" in csvpt("report", tmp_path).out.split()) == bool(published)


def test_the_five_datasets_have_the_papers_average_beside_them(csvpt, lines, tmp_path):
    for dataset in SMALLEST_DOMAIN:
        write_row(tmp_path, "MIRO", 0.75, given=CLIP, dataset=dataset)
    assert [x["published"] for x in lines(tmp_path)] == [0.952, 0.811, 0.825, 0.529, 0.566, 0.737]
    assert re.search(r"\(difference\) +-20.2 .* \+1.3", csvpt("report", tmp_path).out)


def test_on_very_many_images_the_paired_interval_is_the_paired_t_tests(lines, tmp_path):
    scores = {"CSVPT": [0.80, 0.74, 0.79, 0.9], "VPT": [0.78, 0.75, 0.74], "ERM": [0.5]}
    for algorithm, trials in scores.items():
        for trial, accuracy in enumerate(trials):
            write_row(tmp_path, algorithm, accuracy, trial_seed=trial, domain_sizes=[10**12] * 4)
    [paired] = lines(tmp_path)[-1]["paired"]
    expected = ttest_rel(scores["CSVPT"][:3], scores["VPT"]).confidence_interval(0.95)
    assert (paired["against"], paired["trials"]) == ("VPT (steps=10)", 3)
    assert [paired["difference"], *paired["interval"]] == pytest.approx([0.02, *expected])
    [paired] = lines(tmp_path, "--compare", "CSVPT", "ERM")[-1]["paired"]
    assert (paired["difference"], paired["interval"]) == (pytest.approx(0.3), None)


def test_a_grid_is_paired_point_by_point_and_drawn(csvpt, tmp_path):
    for count in (2, 10, 18):
        for algorithm, gain in (("VPT", 0), ("CSVPT", count / 1000)):
            write_row(
                tmp_path / "grid" / str(count), algorithm, 0.5 + gain, given={"n_prompts": count}
            )
    report = build_report(tmp_path / "grid")
    gains = [report.difference(pair, "oracle", "PACS", None).mean for pair in report.pairs]
    assert gains == pytest.approx([0.002, 0.01, 0.018])
    csvpt("report", tmp_path / "grid", "--out", tmp_path / "out")
    assert Image.open(tmp_path / "out/PACS-n_prompts.png").width == 4 * 450  # a panel a domain
    assert (tmp_path / "out/PACS-n_prompts.pdf").read_bytes().startswith(b"%PDF")


def test_names_stay_text_in_every_format(csvpt, tmp_path):
    names = ["=1+1", "<b>", "a_b&c", r"x; y|$\frac{$"]
    for count in (2, 4):
        write_row(
            tmp_path / "in", "[A]", 0.5, dataset="@D", names=names, given={"n_prompts": count}
        )
    csvpt("report", tmp_path / "in", "--out", tmp_path)
    text = {path.suffix: path.read_text("utf-8-sig") for path in tmp_path.glob("report.*")}
    assert r"=1+1 & \textless{}b\textgreater{} & a\_b\&c & x; y\textbar{}\$\textb" in text[".tex"]
    assert "\n{[}A{]}" in text[".tex"]
    assert r"| =1+1 | \<b\> | a\_b\&c | x; y\|\$\\frac{\$ |" in text[".md"]
    rows = list(csv.DictReader(io.StringIO(text[".csv"])))
    assert [row["test_domain"] for row in rows[:4]] == ["'=1+1", *names[1:]]
    assert (rows[0]["dataset"], rows[0]["accuracy"]) == ("'@D", "0.5")

    parser, shown, tags = HTMLParser(), [], []
    parser.handle_data, parser.handle_starttag = shown.append, lambda *tag: tags.append(tag)
    parser.feed(text[".html"])
    assert set(names) <= set(shown) and sum(tag == "polyline" for tag, _ in tags) == 2 * 4 * 2
    sources = [v for _, attributes in tags for k, v in attributes if k in ("src", "href")]
    assert sources and all(source.startswith("data:") for source in sources)


@pytest.mark.parametrize(
    ("arguments", "message"),
    [
        (["absent"], "no folder"),
        (["empty"], "holds no runs"),
        (["sweep", "--format", "latx"], "did you mean 'latex'"),
        (["sweep", "--selection", "leave-one-out"], "no finished runs that leave-one-out"),
        (["sweep", "--compare", "VPT", "ERM"], "'ERM'"),
        (["sweep", "--out", "page.html"], "--out takes a folder"),
    ],
)
def test_a_mistake_is_status_2(arguments, message, csvpt, tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    (tmp_path / "empty").mkdir()
    write_row(tmp_path / "sweep", "VPT", 0.5)
    assert message in csvpt("report", *arguments, status=2).err


def test_pooled_selection_weighs_each_source_by_its_size(csvpt, lines, tmp_path):
    # Step 5 has the better mean, 0.70 against 0.60. Step 9 has more images right: 81 against 56.
    validation = {0: (0.1, 0.1, 0.1), 5: (0.9, 0.7, 0.5), 9: (0.4, 0.5, 0.9)}

    def accuracy(step, domain, split):
        return validation[step][domain - 1] if domain else step / 10

    write_run(tmp_path, "VPT", [0], accuracy, validation_sizes=[500, 10, 10, 80])
    [mean] = lines(tmp_path, domain="art_painting")
    [pooled] = lines(tmp_path, "--selection", "pooled", selection="pooled", domain="art_painting")
    assert (mean["accuracy"], pooled["accuracy"]) == (0.5, 0.9)
    assert pooled["chosen"][0]["validation"] == pytest.approx(0.81)
    old = write_run(tmp_path, "VPT", [1], accuracy)
    shown = csvpt("report", tmp_path, "--selection", "pooled").out
    assert re.search(rf"{old.name}.*lack the sizes", shown)
    assert "pooled" not in csvpt("report", tmp_path).out.replace(str(tmp_path), "")


def test_details_show_the_validation_accuracy_that_each_rule_compares(csvpt, tmp_path):
    def accuracy(step, domain, split):
        return step / 10 if domain else step / (100 if split == "in" else 20)

    write_run(tmp_path, "VPT", [0], accuracy)
    for rule, validation in {"training-domain": "90.0", "test-domain": "45.0"}.items():
        shown = csvpt("report", tmp_path, "--selection", rule, "--details").out
        [row] = re.findall(r"VPT .* PACS +art_painting.*", shown)
        assert row.split()[-3:] == ["9*", "9.0", validation]
        assert "*: the folder holds no model" in shown


def test_coop_has_its_published_figure_and_its_place(csvpt, lines, tmp_path):
    for name in ("VPT", "CoOp", "TextLDA", "ZeroShot"):
        write_row(tmp_path, name, 0.9, given=CLIP)
    found = [(line["algorithm"], line["published"]) for line in lines(tmp_path)]
    assert found == [("ZeroShot", None), ("TextLDA", None), ("CoOp", 0.964), ("VPT", 0.966)]
    assert r"MoE\textsuperscript{2}" in csvpt("report", tmp_path, "--format", "latex").out


def test_the_costs_show_only_parameter_counts_that_a_model_had(csvpt, tmp_path):
    for run, count in zip(write_row(tmp_path, "VPT", 0.5), (1000, 1000, 4000, 4000), strict=True):
        (run / "run.json").write_text(json.dumps({"trained_parameters": count}))
    assert re.search(r"VPT .* PACS +1,000 to 4,000 ", csvpt("report", tmp_path).out)


def test_latex_breaks_a_label_only_between_words(csvpt, tmp_path):
    names = ["hf:facebook/dinov2-with-registers-small", "timm:vit-base-patch16-clip-224.openai"]
    for name in names:
        write_row(tmp_path, "VPT", 0.5, given={"backbone": name})
    latex = csvpt("report", tmp_path, "--format", "latex").out
    assert all(rf"VPT\\ (backbone={name}," in latex for name in names)


@pytest.mark.parametrize("metric", ["accuracy", "worst-domain"])
def test_no_summary_has_the_name_of_a_domain_or_dataset(metric, csvpt, tmp_path):
    names = ["all", "average", "trials", "worst"]
    for dataset in ("average", "Mine"):
        write_row(tmp_path, "VPT", 0.5, names=names, dataset=dataset)
    command = "report", tmp_path, "--selection", "oracle", "--metric", metric
    found = [*map(json.loads, csvpt(*command, "--json").out.splitlines())]
    assert len({(line["dataset"], line["test_domain"]) for line in found}) == len(found) == 11
    assert [x["test_domain"] for x in found if not x["is_summary"]] == names * 2
    assert found[-1]["dataset"] == "(average)"
    headers = [x.split() for x in re.findall(r"^algorithm .*", csvpt(*command).out, re.M)]
    assert len(headers) == 3 and all(len(set(header)) == len(header) for header in headers)
