import errno
import json
import os
import shutil

import numpy as np
import pytest
import torch
from safetensors.torch import load_file, save_file
from support import (
    ALGORITHMS,
    CLASSES,
    DOMAINS,
    IMAGENET,
    VARIANTS,
    fit_any,
    outcomes,
    read_records,
    save_clip,
    splits_of,
)
from torchvision import transforms
from torchvision.datasets import ImageFolder

from domainbed_csvpt import fit, load
from domainbed_csvpt.errors import InputError, RunError
from domainbed_csvpt.methods.base import Method
from domainbed_csvpt.runs.folder import RunFolder


@pytest.fixture
def short(small):
    return small | {"test_domain": "photo", "steps": 12, "checkpoint_freq": 4, "lr": 0.02}


def contents(folder):
    return {path.name: path.read_bytes() for path in folder.iterdir() if path.name != ".lock"}


@pytest.mark.parametrize("algorithm", ALGORITHMS)
def test_the_stored_model_is_the_selected_one_and_scores_what_was_recorded(
    algorithm, data, short, tmp_path
):
    fit_any(data, tmp_path, algorithm=algorithm, **short)
    assert set(contents(tmp_path)) == {
        *("results.jsonl", "model.safetensors", "model.json", "done"),
        *("confusion.json", "confusion.svg", "predictions.safetensors", "run.json"),
        *("statistics.safetensors", "seen.safetensors"),
    }
    records = read_records(tmp_path)
    assert [record["step"] for record in records] == [0, 4, 8, 11]
    best = records[np.argmax([np.mean([r[f"env{i}_out_acc"] for i in (0, 1, 3)]) for r in records])]
    description = json.loads((tmp_path / "model.json").read_text())
    expected = {"format": 1, "algorithm": algorithm, "classes": CLASSES, "domains": DOMAINS}
    assert description.items() >= (expected | {"step": best["step"]}).items()

    model = load(tmp_path)
    assert model.classes == CLASSES and not model.training
    steps = [transforms.Resize((32, 32)), transforms.ToTensor(), transforms.Normalize(*IMAGENET)]
    confusion = json.loads((tmp_path / "confusion.json").read_text())
    for i, domain in enumerate(DOMAINS):
        folder = ImageFolder(data / domain, transforms.Compose(steps))
        pairs = [(y, model(x[None]).argmax().item()) for x, y in folder]
        hits = np.array([y == guess for y, guess in pairs])
        split = splits_of(data, "photo")[i]
        assert hits[split.inner].mean() == pytest.approx(best[f"env{i}_in_acc"])
        assert hits[split.outer].mean() == pytest.approx(best[f"env{i}_out_acc"])
        scored = [pairs[j] for j in (split.inner if domain == "photo" else split.outer)]
        assert confusion[domain] == [[scored.count((y, g)) for g in range(3)] for y in range(3)]


@pytest.mark.parametrize("algorithm", VARIANTS)
def test_the_papers_start_trains_too(algorithm, data, short, tmp_path):
    fit(data, tmp_path, algorithm=algorithm, prompt_init="paper", **short | {"steps": 40})
    losses = [record["loss"] for record in read_records(tmp_path)]
    assert min(losses[-3:]) < 0.9 * losses[0]


def test_an_early_best_checkpoint_is_kept_whatever_follows(data, short, tmp_path, monkeypatch):
    scores = {0: 0.1, 4: 0.9, 8: 0.9, 11: 0.5}
    rule = "domainbed_csvpt.runs.records.validation_accuracy"
    monkeypatch.setattr(rule, lambda record: scores[record["step"]])
    fit(data, tmp_path / "early", **short)
    fit(data, tmp_path / "five", **short | {"steps": 5})
    early, five = (contents(tmp_path / name) for name in ("early", "five"))
    assert early["model.safetensors"] == five["model.safetensors"]
    assert json.loads(early["model.json"])["step"] == 4


def test_the_test_domain_has_no_part_in_the_model(own_data, short, tmp_path):
    fit(own_data, tmp_path / "a", **short)
    photo = own_data / "photo"
    for old, new in (("red", "swap"), ("blue", "red"), ("swap", "blue")):
        (photo / old).rename(photo / new)
    fit(own_data, tmp_path / "b", **short)
    a, b = contents(tmp_path / "a"), contents(tmp_path / "b")
    assert a["model.safetensors"] == b["model.safetensors"]
    assert (
        outcomes(tmp_path / "a")[-1]["env2_in_acc"] != outcomes(tmp_path / "b")[-1]["env2_in_acc"]
    )


def test_the_seed_decides_the_run_and_the_callers_generator_is_left_alone(data, short, tmp_path):
    for name, seed in (("a", 1), ("b", 1), ("c", 2)):
        state = torch.manual_seed(ord(name)).get_state()
        fit(data, tmp_path / name, seed=seed, **short)
        assert torch.equal(torch.get_rng_state(), state)
    assert outcomes(tmp_path / "a") == outcomes(tmp_path / "b")
    assert outcomes(tmp_path / "a")[-1]["loss"] != outcomes(tmp_path / "c")[-1]["loss"]


def test_tensors_written_by_another_tool_are_the_model(data, short, tmp_path):
    fit(data, tmp_path, **short)
    tensors = {k: torch.randn_like(v) for k, v in load_file(tmp_path / "model.safetensors").items()}
    assert {name: (tuple(t.shape), t.dtype) for name, t in tensors.items()} == {
        "prompts.common": ((3, 3, 32), torch.float32),
        "prompts.generator": ((3, 3, 17), torch.float32),
        "head.weight": ((3, 24), torch.float32),
        "head.bias": ((3,), torch.float32),
    }
    save_file(tensors, tmp_path / "model.safetensors")
    torch.testing.assert_close(dict(load(tmp_path).state_dict()), tensors, atol=0, rtol=0)


@pytest.mark.parametrize("precision", ["fp32", "fp16"])
def test_a_full_disk_at_any_write_loses_nothing(precision, data, short, tmp_path, monkeypatch):
    short |= {"precision": precision, "steps": 6}
    fit(data, tmp_path / "unbroken", **short)
    fsync = os.fsync
    for failing in range(11):  # two files at each of three checkpoints, and five at the end
        writes = iter(range(99))

        def full_at_one_write(descriptor, failing=failing, writes=writes):
            if next(writes) == failing:
                raise OSError(errno.ENOSPC, "No space left on device")
            fsync(descriptor)

        run = tmp_path / str(failing)
        with monkeypatch.context() as patch, pytest.raises(OSError, match="No space left"):
            patch.setattr(os, "fsync", full_at_one_write)
            fit(data, run, **short)
        assert not (run / "done").exists() and not list(run.glob("*.partial"))
        fit(data, run, **short)
        assert outcomes(run) == outcomes(tmp_path / "unbroken")
        assert (
            contents(run)["model.safetensors"]
            == contents(tmp_path / "unbroken")["model.safetensors"]
        )


@pytest.fixture
def interrupted(own_data, short, tmp_path, monkeypatch):
    """A run stopped at step 10, and the list of updates made since."""
    update, calls = Method.update, []

    def counting(self, *arguments):
        calls.append(None)
        if len(calls) == 11 and not (tmp_path / "stopped").exists():
            (tmp_path / "stopped").touch()
            raise KeyboardInterrupt
        return update(self, *arguments)

    monkeypatch.setattr(Method, "update", counting)
    with pytest.raises(KeyboardInterrupt):
        fit(own_data, tmp_path / "run", **short)
    calls.clear()
    return tmp_path / "run", calls


def test_fit_goes_on_from_its_last_checkpoint_and_then_has_nothing_to_do(
    interrupted, own_data, short
):
    run, calls = interrupted
    fit(own_data, run, **short)
    finished = contents(run)
    fit(own_data, run, **short)
    assert len(calls) == 1 + 3  # one that is discarded, and steps 9 to 11
    assert contents(run) == finished


def test_fit_never_mixes_or_overwrites_runs(interrupted, own_data, short, tmp_path):
    run, _ = interrupted
    for _ in ("unfinished", "finished"):
        before = contents(run)
        with pytest.raises(InputError, match=r"another run \(lr is 0.02 there and 0.5 here"):
            fit(own_data, run, **short | {"lr": 0.5})
        shutil.copy(own_data / "art/red/0.png", own_data / "art/red/new.png")
        with pytest.raises(InputError, match="images have changed"):
            fit(own_data, run, **short)
        (own_data / "art/red/new.png").unlink()
        assert contents(run) == before
        fit(own_data, run, **short)
    (run / "done").unlink()  # as stock `train` leaves a folder when it is stopped
    with pytest.raises(InputError, match="another run's"):
        fit(own_data, run, **short)
    with RunFolder(tmp_path / "held").claimed(), pytest.raises(InputError, match="another process"):
        fit(own_data, tmp_path / "held", **short)


def test_a_run_that_diverges_stops_with_the_cause_and_is_not_done(data, short, tmp_path):
    with pytest.raises(RunError, match="not finite: lower lr"):
        fit(data, tmp_path, **short | {"lr": 1e38})
    assert not (tmp_path / "done").exists()


def test_a_probes_features_are_computed_once_and_change_nothing(
    data, short, encoded, tmp_path, monkeypatch
):
    short |= {"algorithm": "LinearProbe", "data_augmentation": False}
    fit_any(data, tmp_path / "kept", **short)
    fit_any(data, tmp_path / "other", **short | {"lr": 0.1, "seed": 3, "test_domain": "art"})
    assert sum(encoded) in (120, 123)
    monkeypatch.setattr("domainbed_csvpt.training.loop.with_activations", lambda feed, *_: feed)
    fit_any(data, tmp_path / "direct", **short)
    for kept, direct in zip(*(outcomes(tmp_path / n) for n in ("kept", "direct")), strict=True):
        assert kept == direct | {"loss": pytest.approx(direct["loss"], abs=1e-5)}


def edit_description(run, **changes):
    path = run / "model.json"
    path.write_text(json.dumps(json.loads(path.read_text()) | changes))


@pytest.mark.parametrize(
    ("spoil", "message"),
    [
        (lambda run: edit_description(run, format=2), "format 2.*upgrade"),
        (lambda run: edit_description(run, classes=["a", "b"]), r"'head.bias': \[2\]"),
        (lambda run: edit_description(run, algorithm="VPT"), "but this VPT has"),
        (lambda run: (run / "model.json").write_text("{"), "model.json is damaged"),
        (lambda run: (run / "model.json").unlink(), "not a finished run"),
        (lambda run: os.truncate(run / "model.safetensors", 50), "safetensors is missing or dam"),
        (lambda run: save_clip(run.parent / "clip", seed=1), "has other weights"),
    ],
)
def test_a_model_that_would_predict_wrongly_is_refused(spoil, message, data, short, tmp_path):
    fit(data, tmp_path / "run", **short | {"backbone": save_clip(tmp_path / "clip"), "steps": 1})
    spoil(tmp_path / "run")
    with pytest.raises(InputError, match=message):
        load(tmp_path / "run")


def test_a_pickle_cannot_run_code(tmp_path):
    class MakesAFolder:
        def __reduce__(self):
            return os.mkdir, (str(tmp_path / "ran"),)

    torch.save({"model_hparams": MakesAFolder()}, tmp_path / "model.pkl")
    with pytest.raises(InputError, match="more than tensors"):
        load(tmp_path)
    assert not (tmp_path / "ran").exists()


def test_a_model_from_a_relative_backbone_folder_opens_from_anywhere(
    data, short, tmp_path, monkeypatch
):
    save_clip(tmp_path / "weights")
    monkeypatch.chdir(tmp_path)
    fit(data, "run", **short | {"backbone": "open_clip:weights", "steps": 1})
    monkeypatch.chdir(data)
    assert load(tmp_path / "run").classes == CLASSES
