import os
from pathlib import Path
from unittest.mock import patch

import numpy as np
import pytest
import torch
from PIL import Image
from support import fit_any

from domainbed_csvpt import fit
from domainbed_csvpt.data import cache, pixels
from domainbed_csvpt.data.cache import ImageCache
from domainbed_csvpt.data.feeds import BatchRequest, ImageFeed
from domainbed_csvpt.data.folders import read_domains
from domainbed_csvpt.data.images import Plane, large_plane
from domainbed_csvpt.errors import InputError

PLANE = Plane(16)
DOMAIN_BYTES = 30 * (36 + PLANE.row.itemsize)


@pytest.fixture
def decoded(monkeypatch):
    paths, decode = [], pixels.open_image
    monkeypatch.setattr(
        pixels, "open_image", lambda path, *more: paths.append(path) or decode(path, *more)
    )
    return paths


def open_cache(folder, data, limit=10**9):
    """Each domain's pixels."""
    domains = read_domains(data)[0] if isinstance(data, Path) else data
    with patch.dict(os.environ, CSVPT_CACHE=str(folder), CSVPT_CACHE_GB=str((limit + 1) / 1e9)):
        source = pixels.Pixels(domains, [PLANE])
    for domain in domains:
        source.fill(domain, [PLANE])
    return [source.read(d, range(len(d.paths)), PLANE)["pixels"] for d in domains]


def used(folder):
    return sum(file.stat().st_size for file in folder.glob("csvpt-images-*"))


def test_images_are_decoded_once(data, tmp_path, decoded):
    for _ in range(2):
        open_cache(tmp_path, data)
    assert sorted(decoded) == sorted(map(str, data.rglob("*.png")))


def test_a_changed_file_is_noticed_though_its_size_and_date_are_the_same(own_data, tmp_path):
    path = own_data / "art/blue/0.bmp"
    for colour in (10, 200):
        Image.new("RGB", (8, 8), (colour,) * 3).save(path)
        os.utime(path, ns=(0, 0))
        assert (open_cache(tmp_path / "cache", own_data)[0][0] == colour).all()


def test_a_cache_file_that_was_cut_short_is_made_again(data, tmp_path):
    whole = [np.array(rows) for rows in open_cache(tmp_path, data)]
    for file in tmp_path.glob("csvpt-*"):
        os.truncate(file, 100)
    assert all(map(np.array_equal, open_cache(tmp_path, data), whole))


def test_the_bound_evicts_other_datasets_and_none_of_the_users_files(data, own_data, tmp_path):
    folder, limit = tmp_path / "cache", 5 * DOMAIN_BYTES
    open_cache(folder, data, limit)
    (folder / "notes.txt").write_text("mine")
    for path in own_data.rglob("*.png"):
        Image.open(path).rotate(180).save(path)
    open_cache(folder, own_data, limit)
    assert used(folder) == limit
    assert (folder / "notes.txt").exists()


def test_a_dataset_past_the_bound_is_cached_in_part_and_never_thrashes(data, tmp_path, decoded):
    first = open_cache(tmp_path, data, 2 * DOMAIN_BYTES)
    decoded.clear()
    assert all(map(np.array_equal, open_cache(tmp_path, data, 2 * DOMAIN_BYTES), first))
    assert {Path(path).parts[-3] for path in decoded} == {"photo", "sketch"}


@pytest.mark.parametrize("augmented", [True, False])
def test_batches_are_the_same_with_the_cache_off(augmented, data, tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    request = BatchRequest([(0, np.array([3, 20])), (2, np.array([7]))], augmented, (5,))
    batches = []
    for place in ("off", "here"):
        monkeypatch.setenv("CSVPT_CACHE", place)
        feed = ImageFeed(read_domains(data)[0], 16, torch.device("cpu"))
        batches += feed.batches([request])
    torch.testing.assert_close(*batches, atol=0, rtol=0)
    large = 120 * (36 + large_plane(16).row.itemsize)
    assert os.listdir() == ["here"] and used(Path("here")) == 4 * DOMAIN_BYTES + large


@pytest.mark.parametrize("bound", ["20GB", "-1", "nan", "1,5"])
def test_a_bound_that_is_no_number_is_refused(bound, monkeypatch):
    monkeypatch.setenv("CSVPT_CACHE_GB", bound)
    with pytest.raises(InputError, match="CSVPT_CACHE_GB"):
        ImageCache.from_environment()


def test_a_file_that_changes_while_it_is_read_spoils_no_pixels(own_data, data, tmp_path):
    domains = read_domains(own_data)[0]
    ImageCache(tmp_path / "cache", 10**9).digests(domains[0])
    Image.new("RGB", (8, 8)).save(domains[0].paths[0])
    open_cache(tmp_path / "cache", domains)
    assert open_cache(tmp_path / "cache", data)[0][0].any()


@pytest.mark.parametrize("given", [{}, {"augmentations": ["crop"]}, {"algorithm": "LogisticProbe"}])
def test_fit_decodes_each_file_once(given, data, small, tmp_path, decoded, encoded):
    fit_any(data, tmp_path / "run", steps=2, test_domain="art", **small | given)
    assert sorted(decoded) == sorted(map(str, data.rglob("*.png")))


def test_auto_and_then_check_and_evaluate_decode_each_file_once(
    csvpt, data, clip, tmp_path, decoded, encoded
):
    given = "--test-domain", "art", "--set", f"backbone={clip}", "--minutes", 60
    with patch("domainbed_csvpt.automl.search._GOOD_ENOUGH", 0):
        csvpt("auto", data, "--out", tmp_path / "run", *given)
    csvpt("check", tmp_path / "run", data / "art")
    csvpt("evaluate", tmp_path / "run", data)
    assert sorted(decoded) == sorted(map(str, data.rglob("*.png")))


def test_with_the_cache_off_fit_hashes_each_file_once(data, small, tmp_path, monkeypatch):
    paths, file_digest = [], cache.file_digest
    monkeypatch.setattr(cache, "file_digest", lambda path: paths.append(path) or file_digest(path))
    monkeypatch.setenv("CSVPT_CACHE", "off")
    fit(data, tmp_path / "run", steps=1, **small)
    assert sorted(paths) == sorted(map(str, data.rglob("*.png")))


def test_with_the_cache_off_no_folder_is_made(data, tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    monkeypatch.setenv("CSVPT_CACHE", "off")
    monkeypatch.setenv("XDG_CACHE_HOME", str(tmp_path))
    assert len(ImageCache.from_environment().digests(read_domains(data)[0][0])) == 30
    assert os.listdir() == []
