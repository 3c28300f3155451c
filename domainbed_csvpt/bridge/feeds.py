"""Turns one of DomainBed's datasets into a feed of batches for our training loop."""

from collections.abc import Sequence
from dataclasses import replace
from pathlib import Path
from typing import Any

import numpy as np
import torch
from torchvision import transforms
from torchvision.datasets import ImageFolder
from torchvision.datasets.folder import default_loader

from ..config import AUGMENTATIONS, IMAGENET_MEAN, IMAGENET_STD
from ..data.augment import CROP_AREA, GRAY_CHANCE, JITTER
from ..data.copies import files_in_two_domains
from ..data.domains import Domain, digest
from ..data.feeds import Feed, ImageFeed
from ..errors import InputError
from ..runs.identity import DOMAIN_SIZES_KEY, describe_images, shared_images
from .dataset_feed import DatasetFeed
from .image_folders import DomainImages, benchmark_of

_STEPS = {
    "crop": transforms.RandomResizedCrop,
    "flip": transforms.RandomHorizontalFlip,
    "colour": transforms.ColorJitter,
    "grey": transforms.RandomGrayscale,
}


def feed_for(
    dataset: Any,
    test_envs: Sequence[int],
    augments: bool,
    device: torch.device,
    kinds: Sequence[str] = AUGMENTATIONS,
) -> Feed:
    """Return the cached feed if it gives the same images, and else one that calls the dataset."""
    envs, size = list(dataset), dataset.input_shape[-1]
    if not all(
        is_stock_folder(env, size, augments and i not in test_envs, kinds)
        for i, env in enumerate(envs)
    ):
        return DatasetFeed(envs, device)
    return ImageFeed([domain_of(env) for env in envs], size, device, kinds)


def dataset_digest(dataset: Any) -> str:
    """Return a digest of the dataset that stays the same when its folder moves."""
    if all(isinstance(env, ImageFolder) for env in dataset):
        return digest([domain_of(env) for env in dataset])
    return "-".join(str(len(env)) for env in dataset)


def describe_dataset(dataset: Any, test_envs: Sequence[int]) -> dict[str, Any]:
    """Return what a run's `args` record of the images. Raise if a user's data leak a test image."""
    if not all(isinstance(env, ImageFolder) for env in dataset):
        return {DOMAIN_SIZES_KEY: list(map(len, dataset))}
    domains, is_public = list(map(domain_of, dataset)), benchmark_of(dataset) is not None
    shared = shared_images(files_in_two_domains(domains), test_envs, allowed=is_public)
    return describe_images(domains, shared)


def domain_of(env: Any) -> Domain:
    """Return the domain of `env.samples`, which a dataset's own code may have changed."""
    paths, labels = [path for path, _ in env.samples], np.array([y for _, y in env.samples])
    if not isinstance(env, DomainImages):
        return Domain(Path(env.root).name, str(env.root), paths, labels, as_domainbed=True)
    if paths == env.domain.paths and np.array_equal(labels, env.domain.labels):
        return env.domain  # its signature, which is slow to compute, is already cached
    return replace(env.domain, paths=paths, labels=labels)


def keep_augmentations(env: Any, kinds: Sequence[str]) -> None:
    """Remove all but these kinds of augmentation from the domain's own transform."""
    if len(kinds) == len(AUGMENTATIONS):
        return
    if not isinstance(getattr(env, "transform", None), transforms.Compose):
        raise InputError(
            "this dataset has no transform that the setting augmentations could change"
        )
    env.transform = transforms.Compose(_kept(env.transform.transforms, kinds))


def _kept(steps: Sequence[Any], kinds: Sequence[str]) -> list[Any]:
    off = tuple(step for kind, step in _STEPS.items() if kind not in kinds)
    return [
        transforms.Resize(step.size) if isinstance(step, off) else step
        for step in steps
        if not isinstance(step, off) or isinstance(step, _STEPS["crop"])
    ]


def is_stock_folder(
    env: Any, size: int, augmented: bool, kinds: Sequence[str] = AUGMENTATIONS
) -> bool:
    """Return whether `env` is an ImageFolder with DomainBed's own loader and transforms."""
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
        type(env) in (ImageFolder, DomainImages)
        and env.loader is getattr(env, "own_loader", default_loader)
        and env.target_transform is None
        and repr(env.transform) == repr(transforms.Compose(_kept(steps, kinds)))
    )
