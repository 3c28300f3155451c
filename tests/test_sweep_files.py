"""`csvpt sweep`, and the files in sweeps/."""

import json
import re
from pathlib import Path

import pytest
from support import (
    HAS_DOMAINBED,
    ROOT,
    draw_dataset,
    needs_domainbed,
    python,
    read_records,
    sweep_arguments,
)

from domainbed_csvpt.data.benchmarks import BENCHMARKS
from domainbed_csvpt.errors import InputError
from domainbed_csvpt.report.published import published
from domainbed_csvpt.sweep.spec import read_sweep_file
from domainbed_csvpt.training import timing
from domainbed_csvpt.training.timing import seconds_of

pytestmark = needs_domainbed

if HAS_DOMAINBED:
    from domainbed_csvpt.bridge.job import job_hparams
    from domainbed_csvpt.bridge.planning import plan_jobs

FILES = sorted((ROOT / "sweeps").glob("*.toml"))
FILES = [file for file in FILES if read_sweep_file(file, {}).kind == "domainbed"]
PLAIN = 'datasets = ["PACS"]\nalgorithms = ["VPT"]\nsteps = 2\n\n[hparams]\nbatch_size = 2\n'


@pytest.fixture(scope="module")
def benchmarks(tmp_path_factory):
    folder = tmp_path_factory.mktemp("benchmarks")
    for benchmark in BENCHMARKS.values():
        draw_dataset(folder / benchmark.folder, per_class=7, domains=benchmark.sizes)
    draw_dataset(folder / "RSSCN7", per_class=7, domains=["scale1", "scale2", "scale3", "scale4"])
    draw_dataset(folder / "Blood", per_class=7, domains=["A", "B", "C", "JTSC"])
    return folder


@pytest.fixture
def sweep(csvpt, benchmarks, clip, tmp_path, in_process):
    """Runs a file, or PLAIN, with `--set` for each keyword."""
    (tmp_path / "plain.toml").write_text(PLAIN)

    def run(*more, file=tmp_path / "plain.toml", data_dir=benchmarks, status=0, **changes):
        given = {"backbone": clip} | changes
        words = [word for key, value in given.items() for word in ("--set", f"{key}={value}")]
        places = "--data-dir", data_dir, "--out", tmp_path / "out"
        return csvpt("sweep", file, *places, *words, *more, status=status)

    return run


def plan(clip, file=ROOT / "sweeps/table-1.toml", **changes):
    content = read_sweep_file(file, {"backbone": clip, "image_size": "32"} | changes)
    return plan_jobs(content, Path("DATA"), Path("out"))


@pytest.mark.parametrize("file", FILES, ids=lambda file: file.stem)
def test_a_file_states_its_command_job_count_and_published_scores(file, clip, benchmarks, tmp_path):
    text = file.read_text()
    assert f"csvpt sweep sweeps/{file.name} --data-dir DATA" in text and "# Published" in text
    own = {f"folders.{name}": str(benchmarks / name) for name in ("RSSCN7", "Blood")}
    own["folders.Office31"] = str(draw_dataset(tmp_path, 1, domains="adw"))
    folders = {job.folder for job in plan(clip, file, **own)}
    assert len(folders) == int(re.search(r"^# (\d+) job", text, re.M)[1])
    content = read_sweep_file(file, {})
    for rule, block in zip(content.selection, text.split("-domain selection:")[1:], strict=False):
        for name, row in re.findall(r"^#   (\w+) +([\d. ]+)$", block, re.M):
            about = content.hparams["backbone"], rule, name
            shown = [100 * published(*about, dataset).accuracy for dataset in [*BENCHMARKS, None]]
            assert shown == pytest.approx([*map(float, row.split())])


@pytest.mark.parametrize("file", FILES, ids=lambda file: file.stem)
def test_a_file_runs_end_to_end_at_a_tiny_size(file, sweep, csvpt, benchmarks, tmp_path):
    content = read_sweep_file(file, {})
    tiny = {"image_size": 16, "batch_size": 2, "steps": 2, "n_hparams": 1, "n_trials": 1}
    fewer = {"datasets": content.datasets[0], "test_domains": "P"}
    if domain := {"RSSCN7": "scale4", "Blood": "JTSC"}.get(name := content.datasets[0]):
        fewer |= {f"folders.{name}": benchmarks / name, "test_domains": domain}
    if "prompt_layers" in content.hparams:
        tiny |= {"prompt_layers": 2}
    if len(list(content.points())) > 20:  # one algorithm is enough for a large grid
        content = content.model_copy(update={"algorithms": content.algorithms[:1]})
        tiny |= {"algorithms": content.algorithms[0]}
    if content.halving:
        tiny |= {"steps": 3, "checkpoint_freq": 1}
    if file.stem == "table-2":  # this one takes every dataset and domain
        fewer = {"algorithms": "CSVPT"}
    sweep(file=file, **tiny, **fewer)
    out = csvpt("report", tmp_path / "out", "--json", "--out", tmp_path / "report").out
    lines = [json.loads(line) for line in out.splitlines()]
    cells = [x for x in lines if x["selection"] == "training-domain" and x["chosen"]]
    points = len(list(content.points()))
    assert len(cells) == (22 if file.stem == "table-2" else len(content.algorithms) * points)
    assert not any(line["published"] for line in lines)
    figures = {path.name for path in (tmp_path / "report").glob("*.png")}
    numeric = [key for key, values in content.grid.items() if not isinstance(values[0], str)]
    assert {name.partition("-")[2] for name in figures} == {f"{key}.png" for key in numeric}
    assert len({Path(x["chosen"][0]["folder"]).parent for x in cells}) == points


def test_only_learning_rates_are_searched_and_baselines_get_the_papers_batch(clip):
    jobs = plan(clip, datasets="PACS", n_trials="1", test_domains="sketch")
    for name in ("ERM", "DANN", "CORAL"):
        draws = [job_hparams(job) for job in jobs if job.args["algorithm"] == name]
        varied = {key for key in draws[0] if len({draw[key] for draw in draws}) > 1}
        assert varied == ({"lr", "lr_g", "lr_d"} if name == "DANN" else {"lr"})
        assert draws[0]["batch_size"] == 16


def test_an_algorithms_own_settings_yield_only_to_set(clip):
    def rates(**changes):
        jobs = plan(clip, ROOT / "sweeps/pacs-sample.toml", algorithms="ERM,VPT", **changes)
        return {job.args["algorithm"]: job_hparams(job)["lr"] for job in jobs}

    assert rates() == {"ERM": 5e-6, "VPT": 1e-3}
    assert rates(lr="0.5") == {"ERM": 0.5, "VPT": 0.5}


def test_pairs_of_test_domains_run_only_for_leave_one_out(clip):
    one = {"datasets": "PACS", "algorithms": "VPT", "n_trials": "1", "n_hparams": "1"}
    assert [job.args["test_envs"] for job in plan(clip, **one)] == [[0], [1], [2], [3]]
    jobs = plan(clip, **one, selection="leave-one-out", test_domains="cartoon")
    assert [job.args["test_envs"] for job in jobs] == [[0, 1], [1], [1, 2], [1, 3]]


def test_a_stock_sweep_of_the_same_settings_has_the_same_jobs(sweep, benchmarks, clip, tmp_path):
    sweep()
    hparams = {"backbone": clip, "batch_size": 2}
    stock = python(*sweep_arguments(benchmarks, tmp_path / "out", "local", ["VPT"], hparams, 2))
    assert "4 jobs: 4 done" in stock.stdout


def test_run_again_it_finishes_what_is_left_wherever_the_data_now_lie(
    sweep, csvpt, benchmarks, tmp_path
):
    grid = {"grid.n_prompts": "1,2", "test_domains": "A,C"}
    sweep(**grid)
    kept, *_, emptied, stopped = sorted(path.parent for path in tmp_path.glob("out/*/*/done"))
    before = read_records(kept)
    for file in [emptied / "done", emptied / "results.jsonl", stopped / "done"]:
        file.unlink()
    (tmp_path / "moved").symlink_to(benchmarks)
    assert "All 4 jobs" in sweep(data_dir=tmp_path / "moved", **grid).out
    assert len(list(tmp_path.glob("out/*/*/done"))) == 4 and read_records(kept) == before
    assert "Left out" not in csvpt("report", tmp_path / "out").out
    (stopped / "done").unlink()
    assert "All 4 jobs" in csvpt("resume", tmp_path / "out").out


@pytest.mark.parametrize(
    "change",
    [{"steps": 3}, {"n_prompts": 2}, {"lr": 0.001}, {"algorithms": "ERM", "image_size": 16}],
)
def test_unlike_settings_never_share_a_folder(change, sweep, tmp_path):
    sweep(test_domains="A")
    before = sorted((tmp_path / "out").rglob("*"))
    assert f"({[*change][-1]} is" in sweep(status=2, **change).err
    assert sorted((tmp_path / "out").rglob("*")) == before
    assert "All 2 jobs" in sweep(test_domains="A", n_prompts=10, n_trials=2).out


def test_other_images_under_the_same_name_never_share_a_folder(sweep, data):
    sweep(test_domains="A")
    assert "other images of PACS" in sweep(test_domains="A", data_dir=data.parent, status=2).err


def test_a_dry_run_prints_jobs_and_hours_and_writes_nothing(sweep, tmp_path, monkeypatch):
    monkeypatch.setattr(timing, "seconds_of", lambda *a: seconds_of(*a) and 36)
    result = sweep("--dry-run", algorithms="VPT,DANN", steps=100, checkpoint_freq=50)
    # 100 steps of 36 s, and three evaluations of 21 + 3 x 4 images at 36 s for 4.
    hours = (100 * 36 + 3 * 33 * 36 / 4) / 3600
    assert f"8 jobs, 8 to run: about {8 * hours:.2f} hours" in result.out
    assert len(re.findall(r"out/[0-9a-f]{32} +PACS", result.out)) == 8
    assert "not the published PACS" in result.err and not (tmp_path / "out").exists()


def test_a_dry_run_counts_one_step_for_zero_shot_alone(sweep, tmp_path, monkeypatch):
    monkeypatch.setattr(timing, "seconds_of", lambda *a: seconds_of(*a) and 36)
    file = tmp_path / "words.toml"
    file.write_text(PLAIN.replace("steps = 2", "") + '[hparams.class_words]\nred = "crimson"')
    out = sweep("--dry-run", file=file, algorithms="ZeroShot,VPT", test_domains="A").out
    zero_shot, vpt = map(float, re.findall(r"([\d.]+)$", out.split("\n\n")[0], re.M))
    assert zero_shot < 0.4 and vpt > 50


@pytest.mark.parametrize(
    ("changes", "message"),
    [
        ({"n_promts": 3}, "did you mean 'n_prompts'"),
        ({"trials": 3}, "did you mean 'n_trials'"),
        ({"lr": "fast"}, "setting lr is 'fast'"),
        ({"steps": "0"}, "steps is 0"),
        ({"grid.holdout_fraction": "0.2,1.5"}, "holdout_fraction is 1.5"),
        ({"grid.n_prompts": "2,2"}, "2 twice"),
        ({"algorithms": "VPT,Coral"}, "did you mean 'CORAL'"),
        ({"algorithms": "VPT,ARM"}, "fourth channel"),
        ({"algorithms": "VPT,DiPrompT"}, 'kind = "federated"'),
        ({"algorithms": "VPT,CSVPTPlus", "class_words": '{"red": "blue"}'}, "can't tell"),
        ({"rounds": 3}, "has no rounds"),
        ({"datasets": "pacs"}, "did you mean 'PACS'"),
        ({"test_domains": "moon"}, "choose from art_painting"),
        ({"batch_size": 99}, "set batch_size to 17 or less"),
        ({"backbone": "timm:/absent"}, "no folder /absent"),
        ({"data_dir": "/absent"}, "no folder /absent/PACS"),
    ],
)
def test_a_mistake_stops_it_before_any_job(changes, message, sweep, tmp_path):
    assert message in sweep(status=2, **changes).err.splitlines()[-1]
    assert not (tmp_path / "out").exists()


@pytest.mark.parametrize(
    ("content", "message"),
    [
        (PLAIN.encode("utf-8-sig"), None),
        (PLAIN.replace("\n", " \r\n").encode(), None),
        (PLAIN.replace('"', "'").strip().encode(), None),
        (PLAIN.encode("utf-16"), "not UTF-8"),
        (PLAIN.replace('"PACS"', "\u201cPACS\u201d").encode(), "line 1.*straight quotes"),
        (PLAIN.replace('["VPT"]', '"VPT"').encode(), "algorithms is 'VPT'.*list"),
        (PLAIN.replace("datasets", "dataset").encode(), "did you mean 'datasets'"),
        (PLAIN.replace("[hparams]", "").encode(), r"goes under \[hparams\]"),
        ((PLAIN + "n_trials = 3").encode(), "move it above"),
        ((PLAIN + "[grid]\nbatch_size = [1, 2]").encode(), "keep one"),
        ((PLAIN + "[hparams.Vpt]\nlr = 1").encode(), "names none of"),
        (b"", "needs a line like datasets"),
    ],
)
def test_a_file_as_editors_save_it_reads_the_same_or_says_why_not(content, message, tmp_path):
    (tmp_path / "clean.toml").write_text(PLAIN)
    (tmp_path / "saved.toml").write_bytes(content)
    expected = read_sweep_file(tmp_path / "clean.toml", {})
    if message is None:
        assert read_sweep_file(tmp_path / "saved.toml", {}) == expected
    else:
        with pytest.raises(InputError, match=message):
            read_sweep_file(tmp_path / "saved.toml", {})
