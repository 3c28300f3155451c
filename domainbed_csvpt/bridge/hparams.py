"""Gives our algorithms their defaults and search ranges in DomainBed's registry."""

from functools import wraps
from typing import Any

import numpy as np
from domainbed import hparams_registry

from ..config import ALGORITHM_KEY, BATCH_SIZE, Settings, draw_lr
from ..data.splits import seed_hash
from .names import is_ours
from .settings import Unset

_stock_hparams = hparams_registry._hparams


@wraps(_stock_hparams)
def _hparams(algorithm: str, dataset: str, random_seed: int) -> dict[str, tuple[Any, Any]]:
    hparams = _stock_hparams(algorithm, dataset, random_seed)
    if not is_ours(algorithm):
        return hparams
    defaults = Settings().for_algorithm(algorithm).model_dump()
    defaults |= {"batch_size": Unset(BATCH_SIZE), ALGORITHM_KEY: algorithm}
    hparams.update({name: (value, value) for name, value in defaults.items()})
    random = np.random.RandomState(seed_hash(random_seed, "lr"))
    hparams["lr"] = defaults["lr"], draw_lr(algorithm, random)
    return hparams


hparams_registry._hparams = _hparams
