"""Wraps DomainBed's datasets, since they are the first to receive a run's final `hparams`."""

import inspect
import sys
from collections.abc import Sequence
from functools import wraps
from pathlib import Path
from typing import Any

import torch
from domainbed import datasets
from torch.utils.data import TensorDataset
from torchvision import transforms
from torchvision.datasets import ImageFolder

from ..backbones import Backbone
from ..config import (
    ALGORITHM_KEY,
    AUGMENTATIONS,
    CLASSES_KEY,
    DOMAINS_KEY,
    STEPS_BY_DATASET,
    Settings,
)
from ..data.splits import check_splits, check_test_domains
from ..errors import InputError
from ..hardware import announce_device, asked_device, default_device, usable_cores
from ..methods.base import Method
from ..methods.registry import find_method
from ..runs.costs import write_costs
from ..runs.identity import IMAGES_KEY, SIZES_KEY, images_digest
from ..training.activations import Activations
from .feeds import domain_of, is_stock_folder, keep_augmentations
from .image_folders import wrap_image_folders
from .named_datasets import register_from_environment
from .names import exiting_on_mistakes, script_arguments
from .settings import resolve, uses_our_backbone


def _wrap(dataset_class: Any) -> None:
    """Wrap a dataset that DomainBed can build, as `cls(root, test_envs, hparams)`."""
    stock_init = vars(dataset_class).get("__init__")
    if stock_init is None:
        return
    signature = inspect.signature(stock_init)
    if list(signature.parameters)[2:] != ["test_envs", "hparams"]:
        return

    @wraps(stock_init)
    def __init__(self: Any, *args: Any, **kwargs: Any) -> None:
        given = signature.bind(self, *args, **kwargs).arguments
        hparams = given.get("hparams") or {}
        if not uses_our_backbone(hparams):
            stock_init(self, *args, **kwargs)
            return
        backbone, settings = resolve(hparams)
        if script_arguments("train"):
            announce_device(_device_of_stock_train(), settings.precision)
        stock_init(self, *args, **kwargs)
        _adapt(self, given["test_envs"], hparams)
        if ALGORITHM_KEY in hparams:
            _check_for_method(self, hparams, backbone, settings)

    dataset_class.__init__ = __init__


def _device_of_stock_train() -> torch.device:
    """Check the device that the running `train` script has chosen, or give it CSVPT_DEVICE."""
    script = vars(sys.modules["__main__"])
    if asked_device() or torch.cuda.is_available():
        script["device"] = str(default_device())
    return torch.device(script.get("device", "cpu"))


def _adapt(dataset: Any, test_envs: Sequence[int], hparams: dict[str, Any]) -> None:
    domains = list(dataset)
    check_test_domains(test_envs, len(domains))
    if classes := _class_names(domains):
        hparams[CLASSES_KEY] = classes
    size = hparams["image_size"]
    if all([_set_size(domain, size) for domain in domains]):  # noqa: C419 (all must be set)
        dataset.input_shape = (3, size, size)
    for domain in domains:
        keep_augmentations(domain, hparams.get("augmentations", AUGMENTATIONS))
    dataset.N_STEPS = STEPS_BY_DATASET.get(type(dataset).__name__, dataset.N_STEPS)
    # Each domain has about three loaders, and each loader starts this many processes.
    dataset.N_WORKERS = min(dataset.N_WORKERS, usable_cores() // len(domains))
    if args := script_arguments("train"):  # it would hang on a batch that is larger than a split
        names = hparams.get(DOMAINS_KEY) or [f"number {i}" for i in range(len(domains))]
        sizes = dict(zip(names, map(len, domains), strict=False))
        check_splits(sizes, args.holdout_fraction, test_envs, hparams["batch_size"])
        if hparams.get("patience"):
            raise InputError(
                "stock train can't end a run early: patience needs --command_launcher csvpt"
            )
        if not hparams.get("score_step_0", True):
            raise InputError(
                "stock train always scores step 0: score_step_0 needs --command_launcher csvpt"
            )
        write_costs(Path(args.output_dir), {})
        held_out = [int(len(domain) * args.holdout_fraction) for domain in domains]
        vars(args).update(images_identity(dataset) | {SIZES_KEY: held_out})  # `train` records them


def _check_for_method(
    dataset: Any, hparams: dict[str, Any], backbone: Backbone, settings: Settings
) -> None:
    method, args = find_method(hparams[ALGORITHM_KEY]), script_arguments("train")
    # A method that fits whole splits in our loop needs many minibatches in any other loop.
    if method.default_steps and method.fit_before_training is Method.fit_before_training:
        dataset.N_STEPS = method.default_steps
    if args:
        method.check_for_stock_train(settings, args.steps or dataset.N_STEPS)
    if CLASSES_KEY in hparams:
        method.check(backbone, hparams[CLASSES_KEY], settings)
    elif method.needs_class_names(settings) and not type(dataset).__name__.startswith("Debug"):
        raise InputError(
            f"{type(dataset).__name__} does not name its classes, so the text tower has nothing to "
            f"read: list them in the order of their labels, as {CLASSES_KEY} in --hparams"
        )
    if args and method.takes_features() and isinstance(getattr(dataset, "datasets", None), list):
        _use_stored_features(dataset, backbone, settings)


def _use_stored_features(dataset: Any, backbone: Backbone, settings: Settings) -> None:
    """Replace each domain's unaugmented images by their stored features."""
    envs = list(dataset)
    plain = [i for i, env in enumerate(envs) if is_stock_folder(env, backbone.image_size, False)]
    device = _device_of_stock_train()
    features = Activations([domain_of(envs[i]) for i in plain], backbone, settings, device)
    for number, i in enumerate(plain):
        labels = torch.tensor([label for _, label in envs[i].samples])
        dataset.datasets[i] = TensorDataset(torch.tensor(features.rows(number)), labels)


def _class_names(domains: list[Any]) -> list[str] | None:
    """Return the class names, if the domains have any. Raise if they differ between domains."""
    if not all(hasattr(domain, "classes") and hasattr(domain, "root") for domain in domains):
        return None
    everywhere = {name for domain in domains for name in domain.classes}
    for domain in domains:
        if missing := sorted(everywhere - set(domain.classes)):
            raise InputError(
                f"{domain.root} lacks the class folders {missing} that other domains have, "
                "so DomainBed would shift its labels: give every domain the same folders"
            )
    return list(domains[0].classes)


def _set_size(domain: Any, size: int) -> bool:
    """Set the output size of the domain's transform, and return whether that was possible."""
    steps = getattr(getattr(domain, "transform", None), "transforms", [])
    sized = [s for s in steps if isinstance(s, transforms.Resize | transforms.RandomResizedCrop)]
    for step in sized:
        step.size = (size, size)
    return bool(sized)


def images_identity(dataset: Any) -> dict[str, str]:
    """Return what a run's `args` record of the images. Only image folders have a digest."""
    if not all(isinstance(env, ImageFolder) for env in dataset):
        return {}
    return {IMAGES_KEY: images_digest([domain_of(env) for env in dataset])}


def _register() -> None:
    base = datasets.MultipleDomainDataset
    for member in set(filter(inspect.isclass, vars(datasets).values())):
        if issubclass(member, base):
            _wrap(member)
    base.__init_subclass__ = classmethod(_wrap)  # datasets that users define later
    wrap_image_folders(datasets)
    with exiting_on_mistakes():
        register_from_environment()


_register()
