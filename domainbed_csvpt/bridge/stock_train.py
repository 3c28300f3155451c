"""Gives a run under DomainBed's own `train` script the checks and records that our loop has."""

from collections.abc import Sequence
from pathlib import Path
from typing import Any

import torch
from torch.utils.data import TensorDataset

from ..backbones import Backbone
from ..config import ALGORITHM_KEY, DOMAINS_KEY, Settings
from ..data.splits import check_splits
from ..errors import InputError
from ..hardware import asked_device, default_device
from ..methods.registry import find_method
from ..runs.costs import write_costs
from ..runs.folder import PLAN_KEY
from ..runs.identity import SIZES_KEY
from ..sweep.agreement import join_sweep
from ..sweep.jobs import is_named_by_sweep
from ..training.activations import Activations
from ..training.plan import check_unlabeled
from .feeds import describe_dataset, domain_of, is_stock_folder
from .names import running_script
from .settings import loop_settings

_OUR_LAUNCHER = "csvpt sweep, or sweep launch --command_launcher csvpt"


def device_of_script() -> torch.device:
    """Check the device that the running `train` script has chosen, or give it CSVPT_DEVICE."""
    script = running_script("train")
    if asked_device() or torch.cuda.is_available():
        script["device"] = str(default_device())
    return torch.device(script.get("device", "cpu"))


def begin_run(dataset: Any, test_envs: Sequence[int], hparams: dict[str, Any], args: Any) -> None:
    """Refuse what `train` would hang on or ignore, and add to the `args` that it records."""
    names = hparams.get(DOMAINS_KEY) or [f"number {i}" for i in range(len(dataset))]
    sizes = dict(zip(names, map(len, dataset), strict=False))
    holdout, batch_size = args.holdout_fraction, hparams["batch_size"]
    check_splits(sizes, holdout, test_envs, batch_size)
    check_unlabeled(
        *(sizes, holdout, args.uda_holdout_fraction, test_envs),
        adapts=args.task == "domain_adaptation",
        batch_size=1 if hparams.get("class_balanced") else batch_size,  # that sampler fills a batch
    )
    asked = loop_settings(args.algorithm, hparams)
    if asked.get("patience"):
        raise InputError(f"stock train can't end a run early: patience needs {_OUR_LAUNCHER}")
    if not asked.get("score_step_0", True):
        raise InputError(f"stock train always scores step 0: score_step_0 needs {_OUR_LAUNCHER}")
    length = {
        "steps": args.steps or dataset.N_STEPS,
        "checkpoint_freq": args.checkpoint_freq or dataset.CHECKPOINT_FREQ,
    }
    held_out = [int(size * holdout) for size in sizes.values()]
    vars(args).update(
        describe_dataset(dataset, test_envs), **{SIZES_KEY: held_out, PLAN_KEY: length}
    )
    if is_named_by_sweep(folder := Path(args.output_dir)):
        join_sweep(folder, {"args": vars(args), "hparams": hparams})
    write_costs(folder, {})


def prepare_method(
    dataset: Any, hparams: dict[str, Any], args: Any, backbone: Backbone, settings: Settings
) -> None:
    """Tell the method the run's length, and give it stored features where it can use them."""
    method = find_method(hparams[ALGORITHM_KEY])
    method.check_for_stock_train(settings)
    # A method that is fitted at once records one step under every launcher, so its hparams agree.
    steps = args.steps or (1 if method.default_steps == 1 else dataset.N_STEPS)
    hparams["total_steps"] = settings.with_steps(steps).total_steps
    if not (method.takes_features() and isinstance(getattr(dataset, "datasets", None), list)):
        return
    envs = list(dataset)
    plain = [i for i, env in enumerate(envs) if is_stock_folder(env, backbone.image_size, False)]
    features = Activations(
        [domain_of(envs[i]) for i in plain], backbone, settings, device_of_script()
    )
    for number, i in enumerate(plain):
        labels = torch.tensor([label for _, label in envs[i].samples])
        dataset.datasets[i] = TensorDataset(torch.tensor(features.rows(number)), labels)
