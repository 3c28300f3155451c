"""The job function, against stock `train` and against itself."""

import json
from subprocess import CalledProcessError

import pytest
import torch
from support import (
    HAS_DOMAINBED,
    make_job,
    needs_domainbed,
    outcomes,
    randomise,
    read_records,
    stock_train,
    stop_after_two_checkpoints,
)

from domainbed_csvpt import backbones, load
from domainbed_csvpt.bridge.dataset_feed import DatasetFeed
from domainbed_csvpt.data.feeds import ImageFeed
from domainbed_csvpt.methods.base import Method
from domainbed_csvpt.runs.folder import RunFolder

pytestmark = needs_domainbed

if HAS_DOMAINBED:
    from domainbed import algorithms, datasets, hparams_registry

    from domainbed_csvpt.bridge.feeds import feed_for
    from domainbed_csvpt.sweep.execution import run_job


def finish(folder):
    outcome = run_job(str(folder), False)
    assert outcome.state == "done", (folder / "err.txt").read_text()
    return folder


@pytest.mark.parametrize(
    "more",
    [{}, {"test_envs": "1 3", "task": "domain_adaptation", "uda_holdout_fraction": 0.25}],
    ids=["defaults", "adaptation"],
)
def test_records_have_stocks_arguments_settings_keys_and_splits(
    more, data, small, tmp_path, monkeypatch
):
    # So small a rate leaves the model as it starts, the same for both, while their samples differ.
    hparams = small | {"lr": 1e-30, "data_augmentation": False}
    monkeypatch.setattr(Method, "begin", lambda method: randomise(method.model))
    arguments = {"hparams_seed": 2, "trial_seed": 1, "steps": 3, **more}
    job, words = make_job(tmp_path / "ours", data, "LinearProbe", hparams, **arguments)
    ours = read_records(finish(job))
    stock_train(*words, "--output_dir", tmp_path / "stock")

    for mine, stock in zip(ours, read_records(tmp_path / "stock"), strict=True):
        sources = set(range(4)) - set(stock["args"]["test_envs"])
        assert mine.keys() == stock.keys() - {f"env{i}_in_acc" for i in sources}
        stock["args"]["output_dir"], stock["hparams"]["total_steps"] = str(job), 3
        compared = mine.keys() - {"loss", "step_time", "mem_gb"}
        assert {key: mine[key] for key in compared} == {key: stock[key] for key in compared}
        assert len({mine[key] for key in compared if key.endswith("_acc")}) > 2
    saved = [torch.load(f / "model.pkl", weights_only=True) for f in (job, tmp_path / "stock")]
    assert saved[0].keys() == saved[1].keys()
    torch.testing.assert_close(saved[0]["model_dict"], saved[1]["model_dict"])
    assert load(job).classes == saved[0]["model_hparams"]["class_names"]


def test_the_order_of_jobs_changes_nothing_and_the_backbone_is_read_once(
    data, small, tmp_path, monkeypatch
):
    kinds = [
        ("CSVPT", {"reference": True}, {}),
        ("LinearProbe", {}, {"test_envs": 1}),
        ("VPTShallow", {"precision": "bf16"}, {}),
        ("LinearProbe", {"data_augmentation": False}, {"trial_seed": 1}),
        ("SVPT", {}, {}),
    ]
    reads, load_backbone = [], backbones.load_backbone
    monkeypatch.setattr(backbones, "load_backbone", lambda *a: reads.append(a) or load_backbone(*a))
    results = []
    for name, order in (("forth", range(5)), ("back", reversed(range(5)))):
        backbones._latest.clear()
        monkeypatch.setenv("CSVPT_CACHE", str(tmp_path / f"cache-{name}"))
        for i in order:
            algorithm, hparams, more = kinds[i]
            finish(make_job(tmp_path / name / str(i), data, algorithm, small | hparams, **more)[0])
        jobs = [tmp_path / name / str(i) for i in range(5)]
        results.append([(outcomes(job), (job / "model.safetensors").read_bytes()) for job in jobs])
    assert results[0] == results[1]
    assert len(reads) == 2


def stock_algorithms():
    if not HAS_DOMAINBED:
        return ["none"]
    # Stock `train` can't run these here either: they need CUDA, backpack or a ResNet.
    cannot = {"TRM", "RDM", "Fishr", "URM", "ERMPlusPlus"}
    stock = [n for n in algorithms.ALGORITHMS if not hasattr(vars(algorithms)[n], "csvpt_name")]
    return [name for name in stock if name not in cannot]


@pytest.mark.parametrize("algorithm", stock_algorithms())
def test_a_stock_algorithm_resumes_as_if_unbroken(algorithm, tmp_path, monkeypatch):
    import domainbed.networks

    def small_network(input_shape, hparams):
        size = torch.Size(input_shape).numel()
        layers = [torch.nn.Flatten(), torch.nn.Linear(size, 16), torch.nn.BatchNorm1d(16)]
        network = torch.nn.Sequential(*layers, torch.nn.Dropout(0.2))
        network.n_outputs = 16
        return network

    monkeypatch.setattr(domainbed.networks, "Featurizer", small_network)
    # Phases that would begin after hundreds of steps begin before the interruption.
    known = hparams_registry.default_hparams(algorithm, "Debug28")
    hparams = {key: 1 for key in known if key.endswith("_iters")} | {"batch_size": 6}
    hparams |= {key: 1 for key in known if key in ("n_meta_test", "d_steps_per_g")}
    arguments = {"dataset": "Debug28", "steps": 6, "checkpoint_freq": 2}
    unbroken, broken = (
        make_job(tmp_path / name, tmp_path, algorithm, hparams, **arguments)[0] for name in "ab"
    )
    finish(unbroken)
    stop_after_two_checkpoints(broken)
    timing = read_records(broken)[1]["step_time"]
    assert outcomes(finish(broken)) == outcomes(unbroken)
    assert read_records(broken)[1]["step_time"] == timing  # it went on, and did not start again
    models = [torch.load(job / "model.pkl", weights_only=True) for job in (unbroken, broken)]
    torch.testing.assert_close(*(model["model_dict"] for model in models), atol=0, rtol=0)


@pytest.mark.parametrize("algorithm", ["CSVPT", "CSVPTPlus"])
def test_a_job_resumes_between_checkpoints(algorithm, data, small, tmp_path, monkeypatch):
    unbroken, broken = (
        make_job(tmp_path / name, data, algorithm, small, steps=9, checkpoint_freq=6)[0]
        for name in "ab"
    )
    finish(unbroken)
    taken = []

    def fail_twice(self, steps_done):
        taken.append(steps_done)
        if len(taken) in (3, 5):
            raise RuntimeError("interrupted")

    monkeypatch.setattr("domainbed_csvpt.training.loop._SECONDS_BETWEEN_SAVES", 0)
    monkeypatch.setattr("domainbed_csvpt.sweep.progress.ProgressWriter.__call__", fail_twice)
    assert [run_job(str(broken), False).state for _ in range(3)] == ["failed", "failed", "done"]
    assert taken == list(range(1, 10))  # no step was taken twice
    assert outcomes(broken) == outcomes(unbroken)
    models = [torch.load(job / "model.pkl", weights_only=True) for job in (unbroken, broken)]
    torch.testing.assert_close(*(model["model_dict"] for model in models), atol=0, rtol=0)


def test_a_dataset_with_its_own_transform_keeps_it_and_is_still_seeded(data, small, tmp_path):
    class Inverted(datasets.PACS):
        def __init__(self, root, test_envs, hparams):
            super().__init__(root, test_envs, hparams)
            for env in self:
                env.transform.transforms.append(torch.neg)

    cpu, hparams = torch.device("cpu"), hparams_registry.default_hparams("VPT", "PACS") | small
    assert isinstance(feed_for(datasets.PACS(data.parent, [0], hparams), [0], True, cpu), ImageFeed)
    assert isinstance(feed_for(Inverted(data.parent, [0], hparams), [0], True, cpu), DatasetFeed)
    with pytest.MonkeyPatch.context() as patch:
        patch.setattr(datasets, "Inverted", Inverted, raising=False)
        hparams = small | {"class_balanced": True}
        jobs = [make_job(tmp_path / n, data, "VPT", hparams, dataset="Inverted")[0] for n in "ab"]
        assert outcomes(finish(jobs[0])) == outcomes(finish(jobs[1]))


def test_stocks_flags_for_saving_models_are_obeyed(data, small, tmp_path):
    every, _ = make_job(tmp_path / "a", data, "VPT", small, save_model_every_checkpoint="", steps=2)
    none, _ = make_job(tmp_path / "b", data, "VPT", small, skip_model_save="")
    found = [{path.name for path in finish(job).glob("*.pkl")} for job in (every, none)]
    assert found == [{"model.pkl", "model_step0.pkl", "model_step1.pkl"}, set()]


def test_a_job_that_another_runner_has_is_left_alone(data, small, tmp_path):
    job, _ = make_job(tmp_path, data, "VPT", small)
    with RunFolder(job).claimed():
        assert run_job(str(job), False).state == "busy"
    assert not (job / "results.jsonl").exists()


def test_a_job_of_a_newer_format_is_refused(data, small, tmp_path):
    job, _ = make_job(tmp_path, data, "VPT", small)
    path = job / "job.json"
    path.write_text(json.dumps(json.loads(path.read_text()) | {"format": 2}))
    assert "format 2" in run_job(str(job), False).cause


def test_a_requeue_that_ends_its_own_scontrol_is_no_failure(data, tmp_path, monkeypatch):
    def requeue(*_):
        raise CalledProcessError(code, ["scontrol", "requeue", "1_0"])

    monkeypatch.setattr("domainbed_csvpt.bridge.sweeps.DomainBedSweep.train", requeue)
    job, code = str(make_job(tmp_path, data, "VPT", {})[0]), -15
    with pytest.raises(SystemExit):
        run_job(job, False)
    code = 1
    assert run_job(job, False).state == "failed"


def test_a_job_that_is_paused_at_a_step_ends_as_an_unbroken_one(data, small, tmp_path):
    length = {"steps": 7, "checkpoint_freq": 2}
    whole, paused = (make_job(tmp_path / n, data, "VPT", small, **length)[0] for n in "ab")
    assert run_job(str(paused), False, 3).state == "paused"
    assert [record["step"] for record in read_records(paused)] == [0, 2, 4]
    assert outcomes(finish(paused)) == outcomes(finish(whole))


def attributes(checkpoint):
    return checkpoint["algorithm"][1][1]


@pytest.mark.parametrize(
    ("spoil", "message"),
    [
        (lambda c: c.pop("random"), "lacks random"),
        (lambda c: c.update(more=1), "has more"),
        (lambda c: attributes(c).pop("steps_taken"), "CSVPTPlus lacks steps_taken"),
        (lambda c: attributes(c).update(count=("plain", 3)), "CSVPTPlus has count"),
        (lambda c: attributes(c)["_modules"][1].pop("live"), "lacks live"),
        (lambda c: attributes(c)["_modules"][1]["means"][1][1].pop("batches"), "means lacks"),
    ],
)
def test_a_checkpoint_with_missing_or_unknown_entries_is_refused(
    spoil, message, data, small, tmp_path
):
    hparams = small | {"averaging": True}
    job, _ = make_job(tmp_path, data, "CSVPTPlus", hparams, steps=6, checkpoint_freq=2)
    run_job(str(job), False, 2)
    spoil(checkpoint := torch.load(job / "checkpoint.pt"))
    torch.save(checkpoint, job / "checkpoint.pt")
    assert message in run_job(str(job), False).cause
