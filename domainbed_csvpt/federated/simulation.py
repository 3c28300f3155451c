"""Simulates all clients in one process, one after another."""

from collections.abc import Callable, Mapping, Sequence
from pathlib import Path
from typing import Any

import numpy as np

from ..config import HOLDOUT_FRACTION
from ..data.domains import Domain
from ..data.splits import Split, split_domain
from ..display import notify
from ..errors import Diverged
from ..methods.registry import find_method
from ..methods.rounds import FederatedTask, Tensors, Update
from ..methods.settings import configure, refuse_ignored
from ..model.class_text import as_words
from ..runs.folder import RunFolder
from ..runs.identity import SPLIT_KEY, as_begun, first_record, is_finished
from ..runs.predictions import Predictions
from ..training.prepare import prepare
from .client import ClientResult, feed_of, score, train_client
from .partition import check_clients, partition
from .server import Server, fault_in
from .setup import federated_header, make_task


class Simulation:
    """A federated run. Creating it checks the arguments and the data, and trains nothing."""

    def __init__(
        self,
        source: Path,
        out: Path,
        given: Mapping[str, Any],
        *,
        test_domains: Sequence[str],
        algorithm: str,
        rounds: int,
        checkpoint_freq: int,
        seed: int,
        dataset: str | None = None,
        images: Path | None = None,
        columns: Mapping[str, str] | None = None,
    ) -> None:
        configure(method := find_method(algorithm, federated=True), given, federated=True)
        if dataset is None and not RunFolder(out).has_begun:  # a sweep shares its settings
            refuse_ignored(method, given, federated=True)
        counts: dict[str, Any] = {"rounds": rounds, "checkpoint_freq": checkpoint_freq}
        data = prepare(
            source, out, test_domains, columns or None, images=images, seed=seed, **counts
        )
        is_own = dataset is None and not data.domains[0].as_domainbed
        given = as_begun(algorithm, given, RunFolder(out), own_images=is_own)
        # The splits are DomainBed's, as those of Flower's clients are, unless there are groups.
        first = first_record(RunFolder(out))
        has_groups = SPLIT_KEY in first["args"] if first else bool(data.domains[0].groups)
        sources = [name for i, name in enumerate(data.names) if i not in data.tests]
        self.task = make_task(algorithm, data.classes, given, sources, rounds=rounds, seed=seed)
        self.data = data = data.checked(
            self.task.settings, 1, dataset, seed=seed if has_groups else None
        )
        self.task.settings = data.with_range(self.task.settings)
        self._splits = data.splits or [
            split_domain(len(domain.paths), i, seed, HOLDOUT_FRACTION, i in data.tests)
            for i, domain in enumerate(data.domains)
        ]
        training = {
            name: len(split.inner) for name, split in zip(data.names, self._splits, strict=True)
        }
        check_clients([training[name] for name in sources], self.task.settings)
        args = data.args(out) | ({"dataset": dataset} if dataset else {})
        args |= {
            "checkpoint_freq": checkpoint_freq,
            "smallest_training_split": min(training.values()),
        }
        self.header = federated_header(self.task, given, data.names, **args)

    def train(
        self, run: RunFolder, on_round: Callable[[int], object], until: int | None = None
    ) -> bool:
        """Return True once training has ended. The caller locks `run` and marks it done."""
        if is_finished(run, self.header):
            return True
        for note in self.data.notes:
            notify(note)
        clients = SimulatedClients(self.task, self.data.domains, self.data.tests, self._splits)
        return Server(self.task, clients, run, self.header).train(on_round, until)


class SimulatedClients:
    def __init__(
        self,
        task: FederatedTask,
        domains: Sequence[Domain],
        tests: Sequence[int],
        splits: Sequence[Split],
    ) -> None:
        self._task, self._tests, self._feed = task, tests, feed_of(task, domains)
        self._splits = splits
        pools = {i: split.inner for i, split in enumerate(self._splits) if i not in tests}
        self._rows = partition(pools, self._feed.labels, task.settings, task.seed)
        self._sources = np.array(list(pools))
        # A choice is right or wrong only where each domain prompt stands for a source domain.
        words = getattr(task.settings, "domain_words", None)
        self._scores_choices = words == [as_words(domains[i].name) for i in pools]
        self._results: dict[int, ClientResult] = {}
        self.names: Sequence[str] = [str(number) for number in range(len(self._rows))]
        self.private: dict[int, Tensors] = {}

    def train(self, round_: int, chosen: Sequence[int], shared: Tensors) -> Mapping[int, Update]:
        self._results = {
            n: train_client(
                self._task, self._feed, self._rows[n], n, round_, shared, self.private.get(n, {})
            )
            for n in chosen
        }
        for number, result in self._results.items():  # only the settings can be at fault here
            if fault := fault_in(result.update, shared):
                raise Diverged(
                    f"in round {round_}, client {number} diverged ({fault}): lower lr, or set "
                    "precision to fp32"
                )
        self.private |= {n: result.private for n, result in self._results.items() if result.private}
        return {n: result.update for n, result in self._results.items()}

    def score(self, stored: Tensors) -> dict[str, Predictions]:
        parts = {f"env{i}_out_acc": (i, split.outer) for i, split in enumerate(self._splits)}
        parts |= {f"env{i}_in_acc": (i, self._splits[i].inner) for i in self._tests}
        return {k: score(self._task, self._feed, stored, *p) for k, p in parts.items() if len(p[1])}

    def measures(self) -> dict[str, float]:
        if not self._scores_choices:
            return {}
        choices = np.concatenate([result.choices for result in self._results.values()])
        domains = np.concatenate([result.domains for result in self._results.values()])
        return {
            "query_acc": float(np.mean(self._sources[choices] == domains)),
            "query_top_share": float(np.bincount(choices).max() / len(choices)),
        }
