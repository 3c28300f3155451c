"""Builds a federated task, and the header of its records, from a user's arguments."""

from collections.abc import Mapping, Sequence
from typing import Any

from ..errors import InputError
from ..methods.registry import find_method
from ..methods.rounds import FederatedTask
from ..methods.settings import configure
from ..runs.folder import Record
from ..training.prepare import header_of
from .server import first_state


def make_task(
    algorithm: str,
    classes: Sequence[str],
    given: Mapping[str, Any],
    sources: Sequence[str],
    *,
    rounds: int,
    seed: int,
) -> FederatedTask:
    """Return the checked task. `sources` names the clients' domains, if they are known."""
    method = find_method(algorithm, federated=True)
    settings = configure(method, given, federated=True)
    if "clients_per_round" in given and settings.clients_per_round > settings.n_clients:
        raise InputError(
            f"setting clients_per_round is {settings.clients_per_round}, "
            f"but n_clients is only {settings.n_clients}"
        )
    task = FederatedTask(method, classes, settings, rounds, seed)
    completed = task.steps.complete(task, given, sources)
    if method.takes_features():
        completed["data_augmentation"] = False
    task.settings = task.backbone.resolve(settings.changed(**completed))
    method.check(task.backbone, classes, task.settings)
    first_state(task)
    return task


def federated_header(
    task: FederatedTask, given: Mapping[str, Any], domains: Sequence[str], **args: Any
) -> Record:
    """Return the `args` and `hparams` of every record."""
    args |= {"algorithm": task.kind.__name__, "rounds": task.rounds, "seed": task.seed}
    header = header_of(task.settings, task.backbone, task.classes, domains, **args)
    # Recorded as given, so that the runs of all test domains have the same settings.
    header["hparams"]["domain_words"] = given.get("domain_words", [])
    return header
