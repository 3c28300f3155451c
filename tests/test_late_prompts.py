"""prompt_layers, stored activations, CSVPTFast, and the cheap recipes."""

import copy
import re
from pathlib import Path

import numpy as np
import pytest
import torch
from naive import naive_features
from support import (
    fit_any,
    make_job,
    needs_domainbed,
    new_method,
    outcomes,
    randomise,
    read_records,
    save_timm,
    stock_train,
    stop_after_two_checkpoints,
    tiny_timm,
)
from test_equations import assert_same_with_gradients, images
from test_families import FAMILIES
from torch.testing import assert_close

from domainbed_csvpt import add_prompts, fit, load
from domainbed_csvpt.backbones.block import Block
from domainbed_csvpt.errors import InputError
from domainbed_csvpt.model.encoder import Encoder
from domainbed_csvpt.runs.records import select
from domainbed_csvpt.sweep.execution import run_job
from domainbed_csvpt.training import run_statistics

LATE = {"prompt_layers": 2, "gate": True, "lora_rank": 2}


@pytest.fixture
def first_block(monkeypatch, tmp_path):
    """The numbers of images that the frozen part is run on, from an empty cache on."""
    sizes, input_of = [], Encoder.input_of

    def counted(encoder, block, x):
        sizes.append(int(x.flatten(1).any(1).sum()))
        return input_of(encoder, block, x)

    monkeypatch.setattr(Encoder, "input_of", counted)
    monkeypatch.setenv("CSVPT_CACHE", str(tmp_path / "cache"))
    return sizes


@pytest.mark.parametrize("variant", ["CSVPT", "VPT", "SVPT"])
def test_late_prompts_are_the_equations_on_the_last_blocks_alone(variant):
    model, shorter = tiny_timm(), tiny_timm()
    prompts = randomise(add_prompts(model, variant, n_prompts=3, prompt_layers=2).prompts)
    expected = naive_features(shorter, images(), prompts.common, prompts.generator, first=1)
    assert_same_with_gradients(model(images()), expected, list(prompts.parameters()))


@pytest.mark.parametrize("family", [None, "pooling head", "EVA-02 apart", "a table a layer"])
def test_the_fast_path_and_stored_inputs_equal_the_reference(family, clip, tmp_path):
    name = save_timm(tmp_path / "vit", **FAMILIES[family]) if family else clip
    hooked, fast = (
        randomise(new_method("CSVPT", name, **LATE, reference=r)) for r in (True, False)
    )
    assert {
        len(p) for p in (*fast.model.prompts.parameters(), *fast.model.attention.parameters())
    } == {2}
    results = []
    fast.predict(images())
    tokens = fast.model._encoder.input_of(1, images())
    assert not tokens.requires_grad
    for method, x in ((hooked, images()), (fast, images()), (fast, tokens)):
        logits = method.predict(x)
        results.append((logits, torch.autograd.grad(logits.square().sum(), [*method.parameters()])))
    assert_close(results[1:], [results[0]] * 2, atol=2e-4, rtol=2e-4)
    assert_close(fast.model._merged()(images()), results[0][0], atol=5e-5, rtol=1e-4)


def test_the_early_blocks_see_each_image_once_for_all_jobs(
    data, small, first_block, tmp_path, monkeypatch
):
    forward, calls = Block.forward, []
    given = small | {"algorithm": "CSVPTFast", "prompt_layers": 1, "steps": 4}
    fit(data, tmp_path / "a", test_domain="art", **given)
    monkeypatch.setattr(run_statistics, "blank_features", lambda model: torch.eye(3, 24))
    monkeypatch.setattr(Block, "forward", lambda b, *a: calls.append(b) or forward(b, *a))
    fit(data, tmp_path / "b", test_domain="photo", seed=1, lr=0.01, **given)
    # One block of the trained model, and one of the stored model that gives the statistics.
    assert sum(first_block) == 120 and len(set(calls)) == 2
    stored = sum(file.stat().st_size for file in (tmp_path / "cache").glob("csvpt-rows-*"))
    assert stored == 120 * (36 + 2 * 17 * 32)


@pytest.mark.parametrize(
    "more", [{}, {"data_augmentation": True}, {"data_augmentation": True, "views": 2}]
)
def test_without_room_it_says_so_and_gives_the_same_records(
    more, data, small, first_block, tmp_path, monkeypatch, capsys
):
    given = small | {"algorithm": "CSVPTFast", "prompt_layers": 2, "steps": 5, "lr": 0.02} | more
    monkeypatch.setenv("CSVPT_CACHE_GB", "0.00005")
    fit(data, tmp_path / "tight", **given)
    assert capsys.readouterr().err.count("raise CSVPT_CACHE_GB") == 1
    monkeypatch.delenv("CSVPT_CACHE_GB")
    monkeypatch.setenv("CSVPT_CACHE", str(tmp_path / "roomy"))
    first_block.clear()
    fit(data, tmp_path / "stored", **given)
    assert outcomes(tmp_path / "tight") == outcomes(tmp_path / "stored")
    assert sum(first_block) == 120 * (1 + more.get("views", 0))


def test_step_0_is_the_converged_probe_and_later_steps_move_on(data, small, tmp_path):
    given = small | {"test_domain": "art", "prompt_layers": 2}
    probe = fit_any(data, tmp_path / "probe", algorithm="LogisticProbe", steps=1, **given)
    start = fit(data, tmp_path / "start", algorithm="CSVPTFast", steps=1, **given)
    assert_close(start(images()).softmax(1), probe(images()).softmax(1), atol=5e-3, rtol=0)
    assert not start.attention.gate.any() and not start.attention.up.any()
    given |= {"algorithm": "CSVPTFast", "steps": 61, "checkpoint_freq": 20}
    fit(data, tmp_path / "long", lr=5e-3, **given)
    records = read_records(tmp_path / "long")
    assert records[0]["env0_in_acc"] == read_records(tmp_path / "probe")[0]["env0_in_acc"]
    fit(data, tmp_path / "still", lr=1e-9, **given)
    assert records[-1]["loss"] < read_records(tmp_path / "still")[-1]["loss"] - 0.01


def test_it_is_explained_and_exported(csvpt, data, small, tmp_path):
    fit(data, tmp_path, algorithm="VPT", prompt_layers=1, steps=2, **small)
    out = csvpt(
        "explain", tmp_path, "--image", data / "art/red/0.png", "--out", tmp_path / "a.png"
    ).out
    assert re.search(r"VPT +0.0 +0.0 +[1-9]", out)
    assert "agrees" in csvpt("export", tmp_path, "--out", tmp_path / "model.onnx").out


@needs_domainbed
def test_csvpt_fast_resumes_and_runs_under_stock_train(data, small, tmp_path):
    given, length = small | {"prompt_layers": 2, "blend": 0.3}, {"steps": 30, "checkpoint_freq": 10}
    (whole, words), (broken, _) = (
        make_job(tmp_path / n, data, "CSVPTFast", given, **length) for n in "ab"
    )
    stop_after_two_checkpoints(broken)
    assert [run_job(str(job), False).state for job in (whole, broken)] == ["done", "done"]
    assert outcomes(whole) == outcomes(broken)
    stock_train(*words, "--output_dir", tmp_path / "stock")
    assert load(tmp_path / "stock").attention.up.any()
    assert read_records(tmp_path / "stock")[-1]["env1_in_acc"] > 0.7


@needs_domainbed
def test_a_dry_run_gives_the_disk_of_a_grid_of_depths(csvpt, data, clip, tmp_path):
    (tmp_path / "s.toml").write_text(
        'datasets = ["PACS"]\nalgorithms = ["CSVPTFast", "VPTShallow"]\nsteps = 2\n'
        f'[hparams]\nbackbone = "{clip}"\n[grid]\nprompt_layers = [1, 2]'
    )
    places = "--data-dir", data.parent, "--out", tmp_path / "out"
    out = csvpt("sweep", tmp_path / "s.toml", *places, "--dry-run").out
    assert f"take {2 * 120 * (36 + 2 * 17 * 32) / 1e9:.3g} GB" in out and "12 jobs" in out


def test_low_rank_updates_train_without_prompts(clip):
    fast, hooked = (
        randomise(new_method("CSVPT", clip, n_prompts=0, **LATE, reference=r))
        for r in (False, True)
    )
    assert [*fast.model.state_dict()] == [
        "attention.down",
        "attention.up",
        "head.weight",
        "head.bias",
    ]
    assert_close(fast.predict(images()), hooked.predict(images()), atol=1e-5, rtol=1e-5)


def test_a_blend_lies_between_the_start_and_what_was_trained(clip):
    blended, plain = (new_method("CSVPTPlus", clip, ("ant", "bee"), blend=b) for b in (0.25, 0.0))
    start = copy.deepcopy(plain.model.state_dict())
    for _ in range(3):
        batch = [(images(4), torch.arange(4) % 2)]
        assert blended.update(batch) == plain.update(batch)
    found, trained = blended.model.state_dict(), plain.model.state_dict()
    for name in found.keys() - {"attention.down", "attention.up"}:
        assert_close(found[name], 0.25 * start[name] + 0.75 * trained[name])
    updates = [state["attention.up"] @ state["attention.down"] for state in (found, trained)]
    np.testing.assert_allclose(updates[0], 0.75 * updates[1], rtol=1e-3, atol=1e-9)


@pytest.mark.parametrize(
    ("given", "message"),
    [
        ({"prompt_layers": 5}, "has 3 blocks"),
        ({"n_prompts": 0}, "set lora_rank"),
        ({"views": 2}, "fewer prompt_layers"),
    ],
)
def test_settings_that_cant_work_are_refused(given, message, data, small, tmp_path):
    with pytest.raises(InputError, match=message):
        fit(data, tmp_path, **small | given)


def test_csvpt_fast_with_a_blend_stores_the_model_that_it_scored(data, small, tmp_path):
    given = small | {"algorithm": "CSVPTFast", "prompt_layers": 2, "blend": 0.5, "lr": 0.01}
    model = fit(data, tmp_path, test_domain="art", steps=9, checkpoint_freq=4, **given)
    records = read_records(tmp_path)
    answers = model.classify(data / "art")
    right = sum(answer["label"] == Path(answer["path"]).parent.name for answer in answers)
    chosen = select(records)
    assert right == round(30 * chosen["env0_in_acc"])
    assert len({record["loss"] for record in records}) == 3
