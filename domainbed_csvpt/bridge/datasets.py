"""Wraps DomainBed's datasets, since they are the first to receive a run's final `hparams`."""

import inspect
from collections.abc import Sequence
from functools import wraps
from typing import Any

from domainbed import datasets
from torchvision import transforms

from ..backbones import Backbone
from ..config import (
    ALGORITHM_KEY,
    AUGMENTATIONS,
    CLASSES_KEY,
    STEPS_BY_DATASET,
    Settings,
)
from ..data.splits import check_test_domains
from ..errors import InputError
from ..hardware import announce_device, usable_cores
from ..methods.base import Method
from ..methods.registry import find_method
from .feeds import keep_augmentations
from .image_folders import benchmark_of, wrap_image_folders
from .named_datasets import register_from_environment
from .names import exiting_on_mistakes, script_arguments
from .other_datasets import known_classes, to_normalised_rgb
from .settings import resolve, uses_our_backbone
from .stock_train import begin_run, device_of_script, prepare_method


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
        train_args, test_envs = script_arguments("train"), given.get("test_envs", ())
        if not uses_our_backbone(hparams):
            stock_init(self, *args, **kwargs)
            if train_args and hasattr(self, "csvpt_folder"):
                begin_run(self, test_envs, hparams, train_args)
            return
        if benchmark_of(self) and given.get("root", "") is None:
            raise InputError(f"give --data_dir, the folder that holds {benchmark_of(self)}")
        backbone, settings = resolve(hparams)
        if train_args:
            announce_device(device_of_script(), settings.precision)
        stock_init(self, *args, **kwargs)
        _adapt(self, test_envs, hparams)
        if ALGORITHM_KEY in hparams:
            _check_for_method(self, hparams, backbone, settings)
        if train_args:
            begin_run(self, test_envs, hparams, train_args)
        if train_args and ALGORITHM_KEY in hparams:
            prepare_method(self, hparams, train_args, backbone, settings)

    dataset_class.__init__ = __init__


def _adapt(dataset: Any, test_envs: Sequence[int], hparams: dict[str, Any]) -> None:
    domains = list(dataset)
    check_test_domains(test_envs, len(domains))
    if classes := _class_names(domains):
        hparams[CLASSES_KEY] = classes
    elif classes := known_classes(dataset):
        hparams.setdefault(CLASSES_KEY, list(classes))
    to_normalised_rgb(dataset)
    size = hparams["image_size"]
    if all([_set_size(domain, size) for domain in domains]):  # noqa: C419 (all must be set)
        dataset.input_shape = (3, size, size)
    for domain in domains:
        keep_augmentations(domain, hparams.get("augmentations", AUGMENTATIONS))
    dataset.N_STEPS = STEPS_BY_DATASET.get(type(dataset).__name__, dataset.N_STEPS)
    # Each domain has about three loaders, and each loader starts this many processes.
    dataset.N_WORKERS = min(dataset.N_WORKERS, usable_cores() // len(domains))


def _check_for_method(
    dataset: Any, hparams: dict[str, Any], backbone: Backbone, settings: Settings
) -> None:
    method = find_method(hparams[ALGORITHM_KEY])
    # A method that fits whole splits in our loop needs many minibatches in any other loop.
    if method.default_steps and method.fit_before_training is Method.fit_before_training:
        dataset.N_STEPS = method.default_steps
    if CLASSES_KEY in hparams:
        method.check(backbone, hparams[CLASSES_KEY], settings)
    elif method.needs_class_names(settings) and not type(dataset).__name__.startswith("Debug"):
        raise InputError(
            f"{type(dataset).__name__} does not name its classes, so the text tower has nothing to "
            f"read: list them in the order of their labels, as {CLASSES_KEY} in --hparams"
        )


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
