"""The algorithms inside an unmodified DomainBed, under its own scripts."""

import json
import re
import shutil

import numpy as np
import pytest
import torch
from support import (
    ALGORITHMS,
    CLASSES,
    DOMAINBED,
    VARIANTS,
    draw_dataset,
    needs_domainbed,
    python,
    read_records,
    save_clip,
    stock_train,
    sweep_arguments,
)

from domainbed_csvpt import load
from domainbed_csvpt.data.benchmarks import BENCHMARKS
from domainbed_csvpt.errors import InputError, RunError

pytestmark = needs_domainbed


@pytest.fixture
def train(data, tmp_path):
    def run(algorithm, hparams, *more, data_dir=data.parent):
        stock_train(
            *("--algorithm", algorithm, "--dataset", "PACS", "--data_dir", data_dir),
            *("--output_dir", tmp_path / "out", "--hparams", json.dumps(hparams)),
            *("--steps", 4, *more),
        )
        return tmp_path / "out"

    return run


def test_a_stock_sweep_gives_a_full_row_under_both_selections(data, small, tmp_path):
    python(*sweep_arguments(data.parent, tmp_path, "local", ["CSVPT"], small, 3), cwd=DOMAINBED)
    assert len(list(tmp_path.glob("*/done"))) == 4
    tables = python("-m", "domainbed.scripts.collect_results", "--input_dir", tmp_path).stdout
    for rule in ("training-domain", "test-domain"):
        row = rf"PACS, model selection method: {rule}.*\n.*\nCSVPT( +[\d.]+ \+/- 0.0){{4}} +[\d.]+"
        assert re.search(row, tables)


@pytest.mark.parametrize("algorithm", ALGORITHMS)
def test_model_pkl_rebuilds_the_model_that_stock_train_scored(algorithm, train, small, data):
    from domainbed import algorithms, datasets
    from domainbed.lib import misc

    # A random draw of hparams has NumPy scalars among the inherited keys.
    out = train(algorithm, small | {"image_size": 24, "lr": 0.05}, "--hparams_seed", 1)
    saved = torch.load(out / "model.pkl", weights_only=True)
    hparams = saved["model_hparams"]
    assert (hparams["class_names"], saved["model_input_shape"]) == (CLASSES, (3, 24, 24))
    endings = ("prompts.common", "prompts.generator", "head.weight", "head.bias")
    assert algorithm not in VARIANTS or all(name.endswith(endings) for name in saved["model_dict"])

    rebuilt = algorithms.get_algorithm_class(algorithm)((3, 24, 24), 3, 3, hparams)
    assert isinstance(rebuilt, algorithms.Algorithm) and algorithm in algorithms.ALGORITHMS
    rebuilt.load_state_dict(saved["model_dict"])
    test_domain = datasets.PACS(str(data.parent), [0], hparams)[0]
    _, inner = misc.split_dataset(test_domain, 6, misc.seed_hash(0, 0))
    [(x, y)] = torch.utils.data.DataLoader(inner, 64)
    assert x.shape[-1] == 24
    assert misc.accuracy(rebuilt, [(x, y)], None, "cpu") == read_records(out)[-1]["env0_in_acc"]
    assert torch.equal(load(out)(x), rebuilt.eval().predict(x))


def test_model_pkl_of_a_vit_b16_on_seven_classes_is_under_5_mb(tmp_path):
    from domainbed import algorithms, hparams_registry

    hparams = hparams_registry.default_hparams("CSVPT", "PACS")
    hparams["backbone"] = "hf:google/vit-base-patch16-224"
    torch.save(algorithms.CSVPT((3, 224, 224), 7, 3, hparams).state_dict(), tmp_path / "model.pkl")
    assert 4 * 12 * 10 * (768 + 197) < (tmp_path / "model.pkl").stat().st_size < 5e6


@pytest.mark.parametrize(
    ("hparams", "more", "message"),
    [
        ({"n_promts": 3}, [], "did you mean 'n_prompts'"),
        ({"lr": "1e-3"}, [], "setting lr is '1e-3'"),
        ({"data_augmentation": "false"}, [], "setting data_augmentation"),
        ({"class_balanced": "false"}, [], "setting class_balanced"),
        ({"resnet18": "no"}, [], "setting resnet18"),
        ({"n_prompts": True}, [], "setting n_prompts"),
        ({"nonlinear_classifier": True}, [], "head is linear"),
        ({"batch_size": 25}, [], "set batch_size to 24 or less"),
        ({}, ["--test_envs", 7], "domains are 0 to 3"),
        ({"lr": 1e38}, [], "not finite"),
        ({"lr": 1e38}, ["--steps", 1], "not finite"),
    ],
)
def test_a_bad_run_stops_with_its_cause_and_is_not_done(
    hparams, more, message, train, small, tmp_path
):
    with pytest.raises((InputError, RunError), match=message):
        train("CSVPT", small | hparams, *more)
    assert not (tmp_path / "out" / "done").exists()


def test_a_missing_class_folder_is_refused_as_it_would_shift_labels(train, small, own_data):
    shutil.rmtree(own_data / "cartoon" / "blue")
    with pytest.raises(InputError, match=r"cartoon lacks the class folders \['blue'\]"):
        train("CSVPT", small, data_dir=own_data.parent)


def test_the_papers_defaults_and_search_range():
    from domainbed import hparams_registry
    from domainbed.lib.misc import seed_hash

    expected = {"backbone": "clip-b16", "batch_size": 16, "lr": 1e-3, "n_prompts": 10}
    default = hparams_registry.default_hparams("CSVPT", "PACS")
    assert default.items() >= (expected | {"weight_decay": 0, "prompt_init": "stable"}).items()
    for seed in range(5):
        drawn = hparams_registry.random_hparams("VPT", "DomainNet", seed)
        assert drawn["lr"] == 10 ** np.random.RandomState(seed_hash(seed, "lr")).uniform(-4, -2)
        assert (drawn["batch_size"], drawn["weight_decay"]) == (16, 0)


@pytest.mark.parametrize(
    ("width", "given", "expected"), [(32, {}, 16), (1024, {}, 8), (1024, {"batch_size": 16}, 16)]
)
def test_a_large_backbone_halves_the_batch_unless_the_user_set_it(width, given, expected, tmp_path):
    from domainbed import datasets, hparams_registry

    hparams = hparams_registry.default_hparams("CSVPT", "Debug28") | given
    hparams["backbone"] = save_clip(tmp_path, width=width, layers=1)
    datasets.Debug28("", [0], hparams)
    assert hparams["batch_size"] == expected and type(hparams["batch_size"]) is int


def test_domainnet_gets_15001_steps_for_our_algorithms_alone(data, clip, tmp_path):
    from domainbed import datasets, hparams_registry

    draw_dataset(tmp_path / "domain_net", 1, domains=BENCHMARKS["DomainNet"].sizes)
    ours = hparams_registry.default_hparams("SVPT", "DomainNet") | {"backbone": clip}
    assert datasets.DomainNet(str(tmp_path), [0], ours).N_STEPS == 15001
    assert datasets.PACS(str(data.parent), [0], ours).N_STEPS == 5001
    stock = datasets.DomainNet(str(tmp_path), [0], hparams_registry.default_hparams("ERM", "PACS"))
    assert (stock.N_STEPS, stock.N_WORKERS, stock.input_shape) == (5001, 8, (3, 224, 224))


def test_domainbeds_own_way_of_testing_an_algorithm_works(clip):
    from domainbed import algorithms, hparams_registry

    hparams = hparams_registry.default_hparams("CSVPT", "Debug28") | {"backbone": clip}
    algorithm = algorithms.CSVPT((3, 28, 28), 2, 3, hparams)
    x, y = torch.randn(8, 3, 28, 28), torch.arange(8) % 2
    assert algorithm.update([(x, y)] * 3) == {"loss": pytest.approx(np.log(2))}
    assert algorithm.predict(x).shape == (8, 2)
    with pytest.raises(InputError, match="up to three channels"):
        algorithms.CSVPT((4, 28, 28), 2, 3, hparams)


def test_a_stock_algorithm_gives_the_same_records_with_and_without_the_plugin(tmp_path):
    runs = []
    for disable in ("0", "1"):
        arguments = ["--dataset", "Debug28", "--algorithm", "CORAL", "--steps", 2]
        arguments += ["--hparams_seed", 2, "--hparams", '{"batch_size": 4}', "--output_dir", "out"]
        (tmp_path / disable).mkdir()
        options = {"env": {"CSVPT_DISABLE": disable}, "cwd": tmp_path / disable}
        python("-m", "domainbed.scripts.train", *arguments, **options)
        runs.append([r | {"step_time": 0} for r in read_records(tmp_path / disable / "out")])
    assert runs[0] == runs[1]
