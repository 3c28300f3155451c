import os
from pathlib import Path

import numpy as np
import pytest
import torch
from PIL import Image

from domainbed_csvpt import fit
from domainbed_csvpt.data import cache
from domainbed_csvpt.data.cache import ImageCache
from domainbed_csvpt.data.feeds import BatchRequest, ImageFeed
from domainbed_csvpt.data.folders import read_domains
from domainbed_csvpt.data.images import row_type
from domainbed_csvpt.errors import InputError

DOMAIN_BYTES = 30 * row_type(16).itemsize


@pytest.fixture
def decoded(monkeypatch):
    paths, decode = [], cache.decode
    monkeypatch.setattr(
        cache, "decode", lambda path, *more: paths.append(path) or decode(path, *more)
    )
    return paths


def open_cache(folder, data, limit=10**9, size=16):
    domains = read_domains(data)[0]
    paths = ImageCache(folder, limit).fill(domains, size)
    return [path and cache.mapped(path, d, size) for path, d in zip(paths, domains, strict=True)]


def used(folder):
    return sum(file.stat().st_size for file in folder.glob("csvpt-*"))


def test_images_are_decoded_once(data, tmp_path, decoded):
    for _ in range(2):
        assert all(isinstance(rows, np.memmap) for rows in open_cache(tmp_path, data))
    assert sorted(decoded) == sorted(map(str, data.rglob("*.png")))


def test_a_changed_file_is_noticed_though_its_size_and_date_are_the_same(own_data, tmp_path):
    path = own_data / "art/blue/0.bmp"
    for colour in (10, 200):
        Image.new("RGB", (8, 8), (colour,) * 3).save(path)
        os.utime(path, ns=(0, 0))
        assert (open_cache(tmp_path / "cache", own_data)[0]["plain"][0] == colour).all()
    assert used(tmp_path / "cache") == 4 * DOMAIN_BYTES + row_type(16).itemsize


def test_a_cache_file_that_was_cut_short_is_made_again(data, tmp_path):
    whole = [np.array(rows) for rows in open_cache(tmp_path, data)]
    for file in tmp_path.glob("csvpt-*"):
        os.truncate(file, 100)
    assert all(map(np.array_equal, open_cache(tmp_path, data), whole))


def test_the_bound_evicts_other_datasets_and_none_of_the_users_files(data, own_data, tmp_path):
    folder, limit = tmp_path / "cache", 5 * DOMAIN_BYTES
    open_cache(folder, data, limit)
    (folder / "notes.txt").write_text("mine")
    assert all(rows is not None for rows in open_cache(folder, own_data, limit))
    assert used(folder) == limit
    assert (folder / "notes.txt").exists()


def test_a_dataset_past_the_bound_is_cached_in_part_and_never_thrashes(data, tmp_path, decoded):
    for _ in range(2):
        found = open_cache(tmp_path, data, 2 * DOMAIN_BYTES)
        assert [rows is not None for rows in found] == [True, True, False, False]
    assert len(decoded) == 60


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
    assert os.listdir() == ["here"] and used(Path("here")) == 4 * DOMAIN_BYTES


@pytest.mark.parametrize("bound", ["20GB", "-1", "nan", "1,5"])
def test_a_bound_that_is_no_number_is_refused(bound, monkeypatch):
    monkeypatch.setenv("CSVPT_CACHE_GB", bound)
    with pytest.raises(InputError, match="CSVPT_CACHE_GB"):
        ImageCache.from_environment()


def test_pixels_of_files_that_changed_while_they_were_read_are_not_kept(own_data, tmp_path):
    domains = read_domains(own_data)[0]
    assert domains[0].signature
    Image.new("RGB", (8, 8)).save(domains[0].paths[0])
    assert ImageCache(tmp_path / "cache", 10**9).fill(domains[:1], 16) == [None]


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
