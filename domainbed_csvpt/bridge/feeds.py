"""One of DomainBed's datasets -> a feed for our loop."""

from collections.abc import Sequence
from typing import Any

import numpy as np
import torch
from torchvision import transforms
from torchvision.datasets import ImageFolder
from torchvision.datasets.folder import default_loader

from ..data.augment import CROP_AREA, GRAY_CHANCE, JITTER
from ..data.feeds import DatasetFeed, Feed, ImageFeed
from ..data.folders import Domain
from ..encoder import IMAGENET_MEAN, IMAGENET_STD


def feed_for(dataset: Any, test_envs: Sequence[int], augments: bool, device: torch.device) -> Feed:
    """The cached feed where it does what the dataset would, and else the dataset's own code."""
    envs, size = list(dataset), dataset.input_shape[-1]
    if not all(
        _is_stock_folder(env, size, augments and i not in test_envs) for i, env in enumerate(envs)
    ):
        return DatasetFeed(envs, device)
    domains = [
        Domain(
            str(env.root), [path for path, _ in env.samples], np.array([y for _, y in env.samples])
        )
        for env in envs
    ]
    return ImageFeed(domains, size, device)


def _is_stock_folder(env: Any, size: int, augmented: bool) -> bool:
    steps: list[Any] = [transforms.Resize((size, size))]
    if augmented:
        steps = [
            transforms.RandomResizedCrop(size, scale=CROP_AREA),
            transforms.RandomHorizontalFlip(),
            transforms.ColorJitter(JITTER, JITTER, JITTER, JITTER),
            transforms.RandomGrayscale(GRAY_CHANCE),
        ]
    steps += [transforms.ToTensor(), transforms.Normalize([*IMAGENET_MEAN], [*IMAGENET_STD])]
    return (
        type(env) is ImageFolder
        and env.loader is default_loader
        and env.target_transform is None
        and repr(env.transform) == repr(transforms.Compose(steps))
    )
