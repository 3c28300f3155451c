"""Users' own folders, and untidy benchmarks, inside DomainBed."""

import json
import re
import shutil

import pytest
import torch
from PIL import Image
from support import (
    CLASSES,
    DOMAINS,
    HAS_DOMAINBED,
    draw_dataset,
    needs_domainbed,
    python,
    read_records,
    stock_train,
)

from domainbed_csvpt.errors import InputError

pytestmark = needs_domainbed

if HAS_DOMAINBED:
    from domainbed import datasets, hparams_registry

    from domainbed_csvpt.bridge.named_datasets import folder_of, register_from_environment


@pytest.fixture
def named(monkeypatch):
    """Sets CSVPT_DATASETS as if before the import, and takes its datasets away afterwards."""

    def register(text):
        monkeypatch.setenv("CSVPT_DATASETS", text)
        register_from_environment()

    yield register
    for name in [name for name in datasets.DATASETS if folder_of(name)]:
        datasets.DATASETS.remove(name)
        delattr(datasets, name)


def add_litter(data):
    for name in ("__MACOSX/art/._0.png", ".ipynb_checkpoints/a", "art/.ipynb_checkpoints/0.png"):
        (data / name).parent.mkdir(parents=True, exist_ok=True)
        (data / name).write_text("litter")
    (data / "art/red/._0.png").write_text("litter")


def hparams_for(algorithm, **given):
    return hparams_registry.default_hparams(algorithm, "PACS") | given


def test_an_untidy_benchmark_gives_what_domainbed_reads_of_a_clean_one(own_data, small):
    Image.new("RGBA", (40, 30), (9, 9, 9, 0)).save(own_data / "photo/red/clear.png")
    stock = datasets.PACS(str(own_data.parent), [2], hparams_for("ERM"))
    stock[2].transform.transforms[0].size = (32, 32)
    expected = [stock[2][i] for i in range(31)]
    add_litter(own_data)
    ours = datasets.PACS(str(own_data.parent), [2], hparams_for("VPT", **small))
    assert [env.samples for env in ours] == [env.samples for env in stock]
    assert ["Random" in repr(env.transform) for env in ours] == [True, True, False, True]
    torch.testing.assert_close([ours[2][i] for i in range(31)], expected, atol=0, rtol=0)


def test_a_benchmark_with_a_domain_too_many_or_a_bad_image_is_refused(own_data, small):
    shutil.copytree(own_data / "art", own_data / "backup")
    with pytest.raises(InputError, match="holds art, backup, cartoon"):
        datasets.PACS(str(own_data.parent), [0], hparams_for("VPT", **small))
    shutil.rmtree(own_data / "backup")
    (own_data / "art/red/0.png").write_text("no image")
    with pytest.raises(InputError, match=r"art/red/0\.png"):
        datasets.PACS(str(own_data.parent), [0], hparams_for("VPT", **small))
    skipping = hparams_for("VPT", skip_unreadable=True, **small)
    assert len(datasets.PACS(str(own_data.parent), [0], skipping)[0]) == 29


@pytest.mark.parametrize("algorithm", ["ERM", "VPT"])
def test_a_named_folder_is_labelled_by_name_and_seen_as_a_person_sees_it(
    algorithm, named, own_data, clip, capsys
):
    add_litter(own_data)
    shutil.rmtree(own_data / "sketch/blue")
    Image.new("RGBA", (40, 30), (0, 0, 0, 0)).save(own_data / "sketch/red/clear.png")
    named(f"Mine={own_data}")
    given = {"backbone": clip} if algorithm == "VPT" else {}
    dataset = datasets.Mine(None, [3], hparams_for(algorithm, **given))
    assert (datasets.Mine.ENVIRONMENTS, dataset.num_classes) == (DOMAINS, 3)
    assert all(path.split("/")[-2] == CLASSES[y] for env in dataset for path, y in env.samples)
    assert dataset[3][20][0].min() > 2  # white
    assert "domain sketch has no images of blue" in capsys.readouterr().out


def test_stock_train_takes_a_named_folder_and_predict_gives_its_accuracy(
    named, csvpt, own_data, small, tmp_path
):
    named(f"Mine={own_data}")
    hparams = json.dumps(small | {"lr": 0.05})
    stock_train(
        *("--dataset", "Mine", "--algorithm", "CSVPT", "--output_dir", tmp_path / "run"),
        *("--steps", 6, "--hparams", hparams),
    )
    out = csvpt("predict", tmp_path / "run/model.pkl", own_data / "art").out
    rows = [line.split("\t") for line in out.splitlines()]
    record = read_records(tmp_path / "run")[-1]
    recorded = 24 * record["env0_in_acc"] + 6 * record["env0_out_acc"]
    assert sum(path.split("/")[-2] == label for path, label, _ in rows) == round(recorded)


def test_stock_sweep_and_collect_results_take_a_folder_of_two_domains(small, tmp_path):
    data = draw_dataset(tmp_path / "x; $(y) =1", domains=["a b", "\u00e9t\u00e9"])
    env, out = {"CSVPT_DATASETS": f"Mine={data}"}, tmp_path / "out"
    python(
        *("-m", "domainbed.scripts.sweep", "launch", "--algorithms", "VPT", "--datasets", "Mine"),
        *("--data_dir", ".", "--output_dir", out, "--command_launcher", "csvpt", "--steps", 2),
        *("--n_hparams", 1, "--n_trials", 1, "--hparams", json.dumps(small)),
        *("--single_test_envs", "--skip_confirmation"),
        env=env,
    )
    tables = python("-m", "domainbed.scripts.collect_results", "--input_dir", out, env=env).stdout
    assert re.search(r"Dataset: Mine.*\nAlgorithm +a b +\u00e9t\u00e9 +Avg *\nVPT +\d", tables)


def test_a_sweep_file_names_a_folder_and_its_jobs_remember_it(
    named, csvpt, in_process, own_data, clip, tmp_path
):
    (tmp_path / "mine.toml").write_text(
        'datasets = ["Mine"]\nalgorithms = ["VPT"]\nsteps = 2\n[folders]\nMine = "data/PACS"\n'
    )
    out = tmp_path / "out"
    csvpt("sweep", tmp_path / "mine.toml", "--out", out, "--set", f"backbone={clip}")
    next(out.glob("*/done")).unlink()
    named(f"Mine={tmp_path / 'elsewhere'}")
    csvpt("resume", out)
    assert re.search(r"Mine, training-domain.*\nalgorithm +art +cartoon", csvpt("report", out).out)


@pytest.mark.parametrize("separator", [",", ":", "; "])
def test_the_variable_takes_several_folders(separator, named):
    named(f"One=/a; b{separator}Two = /c,d")
    assert (folder_of("One"), folder_of("Two")) == ("/a; b", "/c,d")
    with pytest.raises(InputError, match="no folder /c,d"):
        datasets.num_environments("Two")


@pytest.mark.parametrize(
    ("text", "message"),
    [("/photos", "Name=folder"), ("A=/a,A=/b", "one folder"), ("my photos=/a", "can't name")],
)
def test_a_malformed_variable_is_refused(text, message, named):
    with pytest.raises(InputError, match=message):
        named(text)


def test_a_benchmarks_name_stops_the_script_as_it_would_train_on_other_data(data):
    env = {"CSVPT_DATASETS": f"PACS={data}"}
    assert "has PACS itself" in python("-c", "import domainbed.datasets", env=env, status=2).stderr
