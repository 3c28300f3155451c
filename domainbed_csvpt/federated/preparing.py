"""What a user asked for -> the task, and the header of its records."""

from collections.abc import Sequence
from typing import Any

from ..config import CLASSES_KEY, DOMAINS_KEY, HOLDOUT_FRACTION, FederatedSettings
from ..errors import InputError
from ..training.run_folder import Record
from ..words import as_words, check_words, starts_from_text
from .methods import find_steps
from .server import first_state
from .task import Task


def make_task(
    algorithm: str,
    classes: Sequence[str],
    settings: FederatedSettings,
    sources: Sequence[str],
    *,
    rounds: int,
    seed: int,
) -> Task:
    """`sources` are the names of the domains that the clients hold, where those are known."""
    steps = find_steps(algorithm)
    chooses_head = settings.head_start == "auto" and "head" not in settings.model_fields_set
    settings = settings.for_algorithm(algorithm)
    if "clients_per_round" in settings.model_fields_set and (
        settings.clients_per_round > settings.n_clients
    ):
        raise InputError(
            f"setting clients_per_round is {settings.clients_per_round}, "
            f"but n_clients is only {settings.n_clients}"
        )
    words = _domain_words(settings, sources) if algorithm == "DiPrompT" else []
    resolved = {
        "domain_words": words,
        "data_augmentation": settings.data_augmentation and steps.reads_images,
    }
    task = Task(algorithm, classes, settings.model_copy(update=resolved), rounds, seed)
    task.settings = task.backbone.resolve(task.settings)
    if chooses_head and not starts_from_text(task.backbone, classes, task.settings):
        # Class means, which `fit` would take, would send the clients' features.
        task.settings = task.settings.model_copy(update={"head": "linear"})
    check_words(task.backbone, classes, task.settings)
    first_state(task)
    return task


def header_of(
    task: Task, asked: FederatedSettings, domains: Sequence[str], args: dict[str, Any]
) -> Record:
    """`domain_words` is recorded as it was asked for, so that all test domains' runs are alike."""
    args = args | {
        "algorithm": task.algorithm,
        "rounds": task.rounds,
        "seed": task.seed,
        "trial_seed": task.seed,
        "hparams_seed": 0,
        "holdout_fraction": HOLDOUT_FRACTION,
        "task": "domain_generalization",
    }
    hparams = task.settings.model_dump() | {
        "domain_words": asked.domain_words,
        CLASSES_KEY: list(task.classes),
        DOMAINS_KEY: list(domains),
        **task.backbone.identity,
    }
    return {"args": args, "hparams": hparams}


def _domain_words(settings: FederatedSettings, sources: Sequence[str]) -> list[str]:
    count, given = settings.n_domain_prompts, settings.domain_words
    if given and count not in (None, len(given)):
        raise InputError(f"setting domain_words has {len(given)} names for {count} domain prompts")
    if given or (sources and count in (None, len(sources))):
        return given or [as_words(name) for name in sources]
    if count is None:
        raise InputError("DiPrompT needs the setting n_domain_prompts, or domain_words")
    return [f"number {m + 1}" for m in range(count)]
