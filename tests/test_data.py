import shutil

import numpy as np
import pytest
import torch
from hypothesis import given
from hypothesis import strategies as st
from PIL import Image
from support import CLASSES, DOMAINS, IMAGENET, needs_domainbed
from torchvision import transforms
from torchvision.datasets import ImageFolder

from domainbed_csvpt.data.feeds import BatchRequest, ImageFeed
from domainbed_csvpt.data.folders import read_domains
from domainbed_csvpt.data.splits import split_domain
from domainbed_csvpt.training.plan import Plan, Schedule

CPU = torch.device("cpu")


@needs_domainbed
@given(
    size=st.integers(1, 3000),
    domain=st.integers(0, 5),
    trial=st.integers(0, 2**31),
    holdout=st.floats(0.05, 0.95),
    is_test=st.booleans(),
    uda=st.sampled_from([0, 0.3]),
)
def test_splits_equal_domainbeds_index_for_index(size, domain, trial, holdout, is_test, uda):
    from domainbed.lib.misc import seed_hash, split_dataset

    seed, unlabeled = seed_hash(trial, domain), []
    outer, inner = split_dataset(range(size), int(size * holdout), seed)
    if is_test:
        unlabeled, inner = split_dataset(inner, int(len(inner) * uda), seed)
    ours = split_domain(size, domain, trial, holdout, is_test, uda)
    assert ours.inner.tolist() == list(inner)
    assert ours.outer.tolist() == list(outer)
    assert ours.unlabeled.tolist() == list(unlabeled)


def test_images_are_listed_as_domainbed_lists_them(own_data):
    folder = own_data / "art" / "red"
    for name in ("B.PNG", "a b.png", "é.png", "more/z.png", "more-2/y.png", "more/deeper/x.png"):
        (folder / name).parent.mkdir(exist_ok=True, parents=True)
        shutil.copy(folder / "0.png", folder / name)
    domains, classes = read_domains(own_data)
    assert ([domain.name for domain in domains], classes) == (DOMAINS, CLASSES)
    for domain in domains:
        expected = ImageFolder(own_data / domain.name).samples
        assert list(zip(domain.paths, domain.labels, strict=True)) == expected


def test_evaluation_sees_the_pixels_that_domainbeds_transform_gives(data):
    domains, _ = read_domains(data)
    steps = [transforms.Resize((24, 24)), transforms.ToTensor(), transforms.Normalize(*IMAGENET)]
    stock = ImageFolder(domains[2].root, transforms.Compose(steps))
    indices = np.array([29, 0, 14])
    [(x, y)] = ImageFeed(domains, 24, CPU).batches([BatchRequest([(2, indices)], False, ())])
    torch.testing.assert_close(x, torch.stack([stock[i][0] for i in indices]))
    assert y.tolist() == [2, 0, 1]


@pytest.mark.parametrize(("balanced", "share"), [(False, 0.1), (True, 1 / 3)])
def test_training_draws_from_the_sources_in_splits_alone(balanced, share, own_data):
    for number in range(10, 80):
        Image.new("RGB", (8, 8)).save(own_data / "art" / "red" / f"{number}.png")
    feed = ImageFeed(read_domains(own_data)[0], 16, CPU)
    plan = Plan(400, 100, 0, 0, [1], 0.2, 8, balanced, True, True, False)
    requests = list(Schedule(plan, feed).labeled(0))
    for position, domain in enumerate([0, 2, 3]):
        assert {request.parts[position][0] for request in requests} == {domain}
        drawn = np.concatenate([request.parts[position][1] for request in requests])
        inner = split_domain(len(feed.labels(domain)), domain, 0, 0.2, False).inner
        assert set(drawn) == set(inner)
    drawn = np.concatenate([request.parts[0][1] for request in requests])
    assert (feed.labels(0)[drawn] == 0).mean() == pytest.approx(share, abs=0.04)
