"""The plugin leaves alone what is not ours, and helps where DomainBed's scripts would not."""

import json
import re
import shutil
import struct
import subprocess

import pytest
import torch
from support import (
    ALGORITHMS,
    DOMAINBED,
    IMAGENET,
    draw_dataset,
    make_job,
    needs_domainbed,
    python,
    read_records,
    stock_train,
    sweep_arguments,
)
from test_own_methods import install as install

from domainbed_csvpt.data.benchmarks import BENCHMARKS
from domainbed_csvpt.errors import InputError
from domainbed_csvpt.sweep.execution import run_job

pytestmark = needs_domainbed

OWN = """
from domainbed import algorithms

class Own(algorithms.ERM):
    defaults = {"backbone": "resnet50", "patience": 1, "precision": "16-mixed", "batch_size": 4}

    def update(self, minibatches, unlabeled=None):
        assert self.hparams["backbone"].endswith("50")
        return {"loss": 1.0}
"""


@pytest.mark.parametrize("given", [{}, {"backbone": "clip-rn50"}])
def test_an_own_algorithm_keeps_hparams_that_have_our_names(given, install, csvpt, tmp_path):
    install(own=OWN)
    more = {"dataset": "Debug28", "checkpoint_freq": 1}
    job, words = make_job(tmp_path / "ours", tmp_path, "Own", given, **more)
    assert run_job(str(job), False).state == "done"
    stock_train(*words, "--output_dir", tmp_path / "stock")
    ours, stock = (read_records(tmp_path / name) for name in ("ours", "stock"))
    assert len(ours) == len(stock) == 4 and ours[0]["hparams"] == stock[0]["hparams"]
    assert "backbone_fingerprint" not in ours[0]["hparams"]
    (tmp_path / "s.toml").write_text('datasets = ["Debug28"]\nalgorithms = ["Own"]\nsteps = 1')
    csvpt("sweep", tmp_path / "s.toml", "--data-dir", ".", "--out", tmp_path / "out", "--dry-run")


@pytest.mark.parametrize("name", ["resnet50", "clip-b17"])
def test_a_backbone_that_nothing_would_read_is_refused(name, tmp_path):
    given = "--hparams", json.dumps({"backbone": name, "batch_size": 4}), "--steps", 1
    with pytest.raises(InputError, match=f"unknown backbone '{name}'"):
        stock_train("--dataset", "Debug28", *given, "--output_dir", tmp_path)


@pytest.fixture(scope="module")
def mnist(tmp_path_factory):
    """Random digits, in the files that torchvision would download."""
    raw, random = tmp_path_factory.mktemp("digits") / "MNIST/raw", torch.Generator().manual_seed(0)
    raw.mkdir(parents=True)
    for part in ("train", "t10k"):
        pixels = torch.randint(256, (60, 28, 28), generator=random, dtype=torch.uint8)
        header = struct.pack(">4i", 2051, 60, 28, 28)
        (raw / f"{part}-images-idx3-ubyte").write_bytes(header + pixels.numpy().tobytes())
        labels = struct.pack(">2i", 2049, 60) + bytes(n % 10 for n in range(60))
        (raw / f"{part}-labels-idx1-ubyte").write_bytes(labels)
    return raw.parent


@pytest.mark.parametrize("dataset", ["ColoredMNIST", "RotatedMNIST"])
@pytest.mark.parametrize("algorithm", [*ALGORITHMS, "ERM"])
def test_every_algorithm_runs_on_the_mnist_datasets(algorithm, dataset, mnist, clip, tmp_path):
    given = {"backbone": clip, "batch_size": 4}
    job, words = make_job(tmp_path / "ours", mnist, algorithm, given, dataset=dataset, steps=2)
    assert run_job(str(job), False).cause == ""
    if dataset == "ColoredMNIST":
        stock_train(*words, "--output_dir", tmp_path / "stock")
        assert (tmp_path / "stock/done").exists()


@pytest.mark.parametrize(
    ("dataset", "channels"), [("ColoredMNIST", [0, 1, 2]), ("RotatedMNIST", [0, 0, 0])]
)
def test_grey_is_repeated_and_two_channels_are_red_and_green(dataset, channels, mnist, clip):
    from domainbed import algorithms, datasets, hparams_registry

    def images(hparams):
        torch.manual_seed(0)
        return vars(datasets)[dataset](str(mnist.parent), [0], hparams)[0].tensors[0]

    hparams = hparams_registry.default_hparams("ZeroShot", dataset) | {"backbone": clip}
    stock, (mean, std) = images({}), torch.tensor(IMAGENET).view(2, 3, 1, 1)
    rgb = torch.cat([stock, torch.zeros_like(stock)], dim=1)[:, channels]
    torch.testing.assert_close(images(hparams), (rgb - mean) / std)
    classes = hparams["class_names"]
    algorithm = algorithms.ZeroShot(stock.shape[1:], len(classes), 2, hparams).eval()
    assert torch.equal(algorithm.predict(stock), algorithm.predict(rgb))
    assert classes[1] in ("digit one", "digit from zero to four")  # DomainBed: label = digit < 5


@pytest.mark.parametrize(
    "runner", [[], ["-m", "cProfile", "-o", "profile"]], ids=["path", "profiler"]
)
def test_train_started_by_its_path_has_our_checks_and_files(runner, data, small, tmp_path):
    _, words = make_job(tmp_path / "job", data, "CSVPT", small)
    python(
        *runner,
        DOMAINBED / "domainbed/scripts/train.py",
        *words,
        "--output_dir",
        "out",
        cwd=tmp_path,
    )
    assert (tmp_path / "out/run.json").exists()
    assert read_records(tmp_path / "out")[0]["args"]["validation_sizes"] == [6] * 4


@pytest.mark.parametrize(
    ("more", "message"),
    [
        ("--uda_holdout_fraction 0.1", "more than the 2 unlabeled images of domain art"),
        ("--uda_holdout_fraction 1", "from 0 to below 1"),
        ("--task domain_adaptation", "has no unlabeled images"),
    ],
)
def test_an_unlabeled_share_that_would_hang_is_refused(more, message, data, small, tmp_path):
    _, words = make_job(tmp_path / "job", data, "CSVPT", small)
    with pytest.raises(InputError, match=message):
        stock_train(*words, *more.split(), "--output_dir", tmp_path / "out")


@pytest.mark.parametrize(
    ("algorithm", "given", "status", "message"),
    [
        ("DiPrompT", {}, 2, "it needs csvpt federate"),
        ("CSVPT", {"batch_size": 25}, 2, "set batch_size to 24 or less"),
        ("CSVPT", {"lr": 1e38}, 1, "not finite"),
    ],
)
def test_train_refuses_in_one_line_which_the_report_repeats(
    algorithm, given, status, message, csvpt, data, small, tmp_path
):
    _, words = make_job(tmp_path / "job", data, algorithm, small | given)
    script = DOMAINBED / "domainbed/scripts/train.py"
    result = python(script, *words, "--output_dir", tmp_path / "out", status=status)
    error = result.stderr + result.stdout  # `train` sends its errors to the second
    assert "Traceback" not in error and message in error.splitlines()[-1]
    assert message in csvpt("report", tmp_path / "out", status=2).err


def test_train_without_a_data_folder_asks_for_one(tmp_path):
    with pytest.raises(InputError, match="give --data_dir"):
        stock_train("--dataset", "PACS", "--algorithm", "CSVPT", "--output_dir", tmp_path)


def test_a_sweep_of_a_federated_algorithm_points_to_federate_and_leaves_no_job(data, tmp_path):
    arguments = sweep_arguments(data.parent, tmp_path, "csvpt", ["CSVPT", "DiPrompT"], {}, 2)
    assert "it needs csvpt federate" in python(*arguments, status=2).stderr
    assert not list(tmp_path.iterdir())


@pytest.mark.parametrize("inner", ["kfold", "images", "Raw images/kfold"])
@pytest.mark.parametrize("command", ["train", "sweep", "federated", "doctor"])
def test_the_advice_for_a_download_with_an_extra_level_works(
    inner, command, csvpt, small, clip, tmp_path, in_process
):
    data = tmp_path / "my $data"
    draw_dataset(data / "PACS" / inner, 3, domains=BENCHMARKS["PACS"].sizes)
    if inner == "images":  # as Dassl lays it out
        (data / "PACS/splits").mkdir()
        (data / "PACS/splits/photo_train_kfold.txt").write_text("photo/red/0.png 1")
    kind = 'kind = "federated"' if command == "federated" else ""
    (tmp_path / "s.toml").write_text(
        f'{kind}\ndatasets = ["PACS"]\nalgorithms = ["VPT"]\n[hparams]\n'
        f'backbone = "{clip}"\nbatch_size = 4'
    )

    def run(status):
        if command == "train":
            _, words = make_job(tmp_path / "job", data / "PACS", "VPT", small, steps=1)
            try:
                return stock_train(*words, "--output_dir", tmp_path / "out")
            except InputError as error:
                return str(error)
        if command == "doctor":
            return csvpt("doctor", data, "--set", f"backbone={clip}", status=status).out
        places = "--data-dir", data, "--out", tmp_path / "out", "--dry-run"
        return csvpt("sweep", tmp_path / "s.toml", *places, status=status).err

    subprocess.run(re.search(r"run: (.*)", run(2))[1], shell=True, check=True)
    run(0)
    assert command != "train" or (tmp_path / "out/done").exists()


def test_the_advice_for_a_named_dataset_with_an_extra_level_works(data, small, tmp_path):
    from domainbed_csvpt.bridge.named_datasets import register_dataset

    shutil.copytree(data, tmp_path / "download/kfold")
    _, words = make_job(tmp_path / "job", data, "VPT", small, dataset="Nested", steps=1)
    register_dataset("Nested", str(tmp_path / "download"))
    with pytest.raises(InputError) as refusal:
        stock_train(*words, "--output_dir", tmp_path / "out")
    advice = re.search("pass (.*) as the folder of Nested, in CSVPT_DATASETS", str(refusal.value))
    register_dataset("Nested", advice[1])
    stock_train(*words, "--output_dir", tmp_path / "out")
    assert (tmp_path / "out/done").exists()
