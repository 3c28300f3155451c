from collections import Counter

import numpy as np
import pytest
import torch
from PIL import Image
from scipy.stats import ks_2samp
from support import IMAGENET
from torch.testing import assert_close
from torchvision import transforms
from torchvision.transforms import functional as TF

from domainbed_csvpt.data import augment
from domainbed_csvpt.data.feeds import BatchRequest, ImageFeed
from domainbed_csvpt.data.folders import Domain


def draws(n, extent=(40, 40)):
    return augment.draw(np.random.default_rng(0), np.tile(extent, (n, 1)))


def test_each_image_gets_torchvisions_changes_for_its_own_draws():
    n = 200
    images = torch.rand(n, 3, 20, 20, generator=torch.Generator().manual_seed(0))
    images[:, :, :3] = 0.5  # grey has no hue
    # A box of whole pixels at the output's size, so that no resampling blurs the comparison.
    drawn = draws(n)._replace(box=torch.tensor([3, 1, 16, 16]).expand(n, 4) / 20)
    changes = [TF.adjust_brightness, TF.adjust_contrast, TF.adjust_saturation, TF.adjust_hue]
    for i, ours in enumerate(augment.apply(images, drawn, 16)):
        expected = TF.crop(images[i], 1, 3, 16, 16)
        expected = TF.hflip(expected) if drawn.flip[i] else expected
        for change in drawn.order[i]:
            expected = changes[change](expected, drawn.factors[i, change].item())
        expected = TF.rgb_to_grayscale(expected, 3) if drawn.gray[i] else expected
        assert_close(ours, expected, atol=5e-4, rtol=0)


@pytest.mark.parametrize("extent", [(227, 227), (640, 480), (300, 520), (1000, 200), (200, 1000)])
def test_crops_have_torchvisions_distribution(extent):
    torch.manual_seed(0)
    image = Image.new("1", extent)
    draw = transforms.RandomResizedCrop.get_params
    stock = np.array([draw(image, (0.7, 1.0), (3 / 4, 4 / 3)) for _ in range(1500)])
    ours = (draws(1500, extent).box.numpy() * np.tile(extent, 2)).round()
    for column, stock_column in enumerate([1, 0, 3, 2]):
        assert ks_2samp(ours[:, column], stock[:, stock_column]).pvalue > 0.001


def test_the_other_draws_have_torchvisions_distribution():
    torch.manual_seed(0)
    jitter = transforms.ColorJitter(0.3, 0.3, 0.3, 0.3)
    ranges = jitter.brightness, jitter.contrast, jitter.saturation, jitter.hue
    stock = np.array([jitter.get_params(*ranges)[1:] for _ in range(2000)])
    drawn = draws(4800)
    pairs = zip(drawn.factors.numpy().T, stock.T, strict=True)
    assert min(ks_2samp(*pair).pvalue for pair in pairs) > 0.001
    orders = Counter(map(tuple, drawn.order.tolist()))
    assert len(orders) == 24 and min(orders.values()) > 150
    assert drawn.flip.float().mean() == pytest.approx(0.5, abs=0.03)
    assert drawn.gray.float().mean() == pytest.approx(0.1, abs=0.02)


def test_from_file_to_tensor_the_statistics_are_domainbeds(tmp_path):
    coarse = np.random.default_rng(0).integers(0, 256, (9, 12, 3), dtype=np.uint8)
    image = Image.fromarray(coarse).resize((160, 120), Image.Resampling.BICUBIC)
    image.save(tmp_path / "a.png")
    domain = Domain("a", str(tmp_path), [str(tmp_path / "a.png")], np.array([0]))
    feed = ImageFeed([domain], 64, torch.device("cpu"))
    [(ours, _)] = feed.batches([BatchRequest([(0, np.zeros(600, int))], True, (0,))])
    torch.manual_seed(0)
    transform = transforms.Compose(
        [
            transforms.RandomResizedCrop(64, scale=(0.7, 1.0)),
            transforms.RandomHorizontalFlip(),
            transforms.ColorJitter(0.3, 0.3, 0.3, 0.3),
            transforms.RandomGrayscale(),
            transforms.ToTensor(),
            transforms.Normalize(*IMAGENET),
        ]
    )
    stock = torch.stack([transform(image) for _ in range(600)])
    for statistic in (
        lambda x: x.mean((1, 2, 3)),
        lambda x: x.std((1, 2, 3)),
        lambda x: (x[:, 0] - x[:, 2]).abs().mean((1, 2)).round(decimals=2),  # colourfulness
        lambda x: x.diff(dim=3).abs().mean((1, 2, 3)),  # sharpness
    ):
        assert ks_2samp(statistic(ours), statistic(stock)).pvalue > 0.001


def test_augmentation_stays_on_the_batchs_device():
    on_meta = augment.Draws(*(tensor.to("meta") for tensor in draws(4)))
    assert augment.apply(torch.empty(4, 3, 20, 20, device="meta"), on_meta, 16).is_meta
