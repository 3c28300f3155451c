"""The store of frozen features."""

import json
import os
import shutil
from concurrent.futures import ThreadPoolExecutor

import numpy as np
import pytest
import torch
from support import (
    clip_config,
    configured,
    fit_any,
    make_job,
    needs_domainbed,
    new_method,
    randomise,
    read_records,
    save_clip,
    stock_train,
)

from domainbed_csvpt.backbones import load_backbone
from domainbed_csvpt.config import Settings
from domainbed_csvpt.data.feeds import BatchRequest, ImageFeed
from domainbed_csvpt.data.folders import read_domains
from domainbed_csvpt.features.embedding import Embedder, embed
from domainbed_csvpt.training.activations import ActivationFeed, Activations

CPU = torch.device("cpu")
DOMAIN_BYTES = 30 * (36 + 4 * 24)


def features(data, backbone, size=None, as_domainbed=False, **given):
    domains = read_domains(data, as_domainbed)[0]
    settings = configured(**{"precision": "fp32"} | given)
    stored = Activations(domains, load_backbone(backbone, size), settings, CPU)
    return np.concatenate([stored.rows(i) for i in range(len(domains))])


def test_stored_rows_are_the_models_features_in_the_order_of_the_files(data, clip, encoded):
    first, again = features(data, clip), features(data, clip)
    assert sum(encoded) == 120 and np.array_equal(first, again)
    feed = ImageFeed(read_domains(data)[0], 32, CPU)
    [(x, _)] = feed.batches([BatchRequest([(i, np.arange(30)) for i in range(4)], False, ())])
    model = new_method("LinearProbe", clip).model
    np.testing.assert_allclose(first, model.features(x), atol=1e-5)


def test_whatever_changes_a_feature_has_rows_of_its_own(data, clip, encoded, tmp_path):
    plain_gelu = save_clip(tmp_path / "gelu")
    config = {"model_cfg": clip_config() | {"quick_gelu": False}}
    (tmp_path / "gelu/open_clip_config.json").write_text(json.dumps(config))
    others = [
        {},
        {"size": 16},
        {"precision": "bf16"},
        {"as_domainbed": True},
        {"backbone": save_clip(tmp_path / "other", seed=1)},
        {"backbone": plain_gelu},
    ]
    for other in others:
        features(data, **{"backbone": clip} | other)
    features(data, save_clip(tmp_path / "copy"), lr=0.5)
    assert sum(encoded) == 120 * len(others)


def test_images_are_known_by_their_bytes_wherever_they_lie(data, clip, encoded, tmp_path):
    before = features(data, clip)
    copy = shutil.copytree(data, tmp_path / "copy")
    (copy / "art/blue/0.png").rename(copy / "sketch/red/99.png")
    assert np.array_equal(features(copy, clip), np.roll(before, -1, axis=0))
    assert sum(encoded) == 120
    changed = copy / "art/blue/1.png"
    times = changed.stat()
    changed.write_bytes((data / "photo/red/3.png").read_bytes() + b"\0")
    os.utime(changed, ns=(times.st_atime_ns, times.st_mtime_ns))
    np.testing.assert_allclose(features(copy, clip)[0], before[83], atol=1e-5)
    assert sum(encoded) == 121


def test_an_interrupted_pass_goes_on_where_it_stopped(data, clip, encoded, monkeypatch):
    encoded.stop_after = 6
    with pytest.raises(KeyboardInterrupt):
        features(data, clip)
    encoded.stop_after = None
    resumed = features(data, clip)
    assert sum(encoded) == 120
    monkeypatch.setenv("CSVPT_CACHE", "off")
    assert np.array_equal(resumed, features(data, clip))


@pytest.mark.parametrize("damage", ["zeros", "cut"])
def test_damaged_rows_are_made_again(damage, data, clip, encoded, tmp_path):
    whole = features(data, clip)
    for path in (tmp_path / "cache").glob("csvpt-rows-*"):
        content = path.read_bytes()
        path.write_bytes(content[:-9] if damage == "cut" else content[:-9] + bytes(9))
    np.testing.assert_allclose(features(data, clip), whole, atol=1e-5)
    assert sum(encoded) == 124


def test_two_workers_share_one_pass(data, clip, encoded):
    backbone, domains = load_backbone(clip), read_domains(data)[0]
    with ThreadPoolExecutor(2) as pool:
        rows = pool.map(lambda _: Activations(domains, backbone, Settings(), CPU).rows(0), range(2))
    assert np.array_equal(*rows) and sum(encoded) == 30


def test_the_limit_holds_and_changes_no_result(data, clip, encoded, tmp_path, monkeypatch, capsys):
    list(ImageFeed(read_domains(data)[0], 4, CPU).batches([]))
    monkeypatch.setenv("CSVPT_CACHE_GB", str(2.1 * DOMAIN_BYTES / 1e9))
    assert np.array_equal(features(data, clip), features(data, clip))
    assert sum(encoded) == 120 + 60 and "raise CSVPT_CACHE_GB" in capsys.readouterr().err
    list(ImageFeed(read_domains(data)[0], 4, CPU).batches([]))  # pixels evict no features
    held = [path.stat().st_size for path in (tmp_path / "cache").glob("csvpt-[ri]*")]
    assert held == [DOMAIN_BYTES] * 2


def test_a_subset_costs_only_its_images_and_a_deadline_gives_the_first(data, clip, encoded):
    domains, images = read_domains(data)[0], np.random.default_rng(0).permutation(120)[:20]
    embedder = Embedder(load_backbone(clip), configured(precision="fp32"))
    first = embedder.embed(domains, images, deadline=0)
    assert len(first) == sum(encoded) == 8
    subset = embedder.embed(domains, images)
    assert sum(encoded) == 20 and subset.paths[:8] == first.paths
    np.testing.assert_allclose(subset.x, features(data, clip)[images], atol=1e-5)
    assert sum(encoded) == 120 and (subset.labels == images % 30 // 10).all()


def test_prompted_models_do_not_share_rows(data, clip, encoded):
    domains = read_domains(data)[0][:1]
    [(x, _)] = ImageFeed(domains, 32, CPU).batches([BatchRequest([(0, np.arange(30))], False, ())])
    for name in ("CSVPT", "CSVPTShallow", "LinearProbe"):
        model = randomise(new_method(name, clip)).model.eval()
        np.testing.assert_allclose(embed(model, domains).x, model.features(x).detach(), atol=1e-4)


def test_an_image_that_is_overwritten_during_a_pass_spoils_no_row(
    own_data, clip, encoded, tmp_path
):
    backup, domains = shutil.copytree(own_data, tmp_path / "backup"), read_domains(own_data)[0]
    stored = Activations(domains, load_backbone(clip), configured(precision="fp32"), CPU)
    assert stored.lacking() == 120  # the digests have now been taken
    for path in domains[0].paths:
        shutil.copyfile(domains[3].paths[-1], path)
    stored.rows(0)
    found = features(backup, clip)
    shutil.rmtree(tmp_path / "cache")
    np.testing.assert_allclose(found, features(backup, clip), atol=1e-5)


@pytest.mark.skipif(not os.path.isdir("/proc/self/fd"), reason="it counts open files in /proc")
def test_no_file_stays_open_for_a_domain(data, clip, encoded):
    domains, backbone = read_domains(data)[0], load_backbone(clip)
    images = ImageFeed(domains, 32, CPU)
    stored = ActivationFeed(images, Activations(domains, backbone, Settings(), CPU, block=1))
    before = len(os.listdir("/proc/self/fd"))
    for feed in (images, stored):
        list(feed.batches([BatchRequest([(i, np.arange(3)) for i in range(4)], False, (0,))]))
    assert len(os.listdir("/proc/self/fd")) <= before


def test_every_command_shares_them(csvpt, data, small, encoded, tmp_path):
    fit_any(data, tmp_path / "a", algorithm="LogisticProbe", steps=1, **small)
    fit_any(data, tmp_path / "b", algorithm="ZeroShot", steps=1, seed=1, test_domain="art", **small)
    fit_any(
        data, tmp_path / "c", algorithm="LinearProbe", steps=2, data_augmentation=False, **small
    )
    given = "--set", f"backbone={small['backbone']}", "--set", "precision=fp32"
    csvpt("distance", data, *given)
    csvpt(
        "federate", data, "--out", tmp_path / "d", "--rounds", 1, "--algorithm", "FedCLIP", *given
    )
    assert sum(encoded) in (120, 123)  # a process embeds three blank frames once


@needs_domainbed
def test_stock_train_shares_them_with_our_jobs(data, small, encoded, tmp_path):
    from domainbed_csvpt.sweep.execution import run_job

    job, words = make_job(tmp_path / "ours", data, "ZeroShot", small)
    stock_train(*words, "--output_dir", tmp_path / "stock")
    assert run_job(str(job), False).state == "done" and sum(encoded) == 120
    ours, stock = (read_records(tmp_path / name)[0] for name in ("ours", "stock"))
    assert all(value == stock[key] for key, value in ours.items() if key.endswith("_acc"))
