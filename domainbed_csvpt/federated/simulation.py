"""All the clients in one process, taking turns."""

from collections.abc import Callable, Mapping, Sequence
from dataclasses import dataclass
from pathlib import Path
from typing import Any

import numpy as np

from ..config import HOLDOUT_FRACTION, FederatedSettings
from ..data.domains import Domain, digest, sizes_of
from ..data.feeds import Feed, ImageFeed
from ..data.names import find_name
from ..data.reading import check_outside, list_data, readable
from ..data.splits import check_splits, check_test_domains, split_domain
from ..display import notify
from ..training.features import FeatureFeed
from ..training.fitting import check_counts, leaks
from ..training.loop import check_same_run
from ..training.run_folder import Record, RunFolder
from ..words import as_words
from .client import Turn, scorer, take_turn
from .methods import find_steps
from .partition import check_clients, partition
from .preparing import header_of, make_task
from .server import Server
from .task import Task, Tensors, Update


@dataclass(frozen=True)
class Simulation:
    """A run that has been checked, and has done no long work yet."""

    task: Task
    domains: Sequence[Domain]
    header: Record
    notes: Sequence[str]

    def train(self, run: RunFolder, on_round: Callable[[int], object]) -> None:
        """The caller must have claimed `run`, and marks it done."""
        run.refuse_foreign()
        for note in self.notes:
            notify(note)
        clients = SimulatedClients(self.task, self.domains, self.header["args"]["test_envs"])
        Server(self.task, clients, run, self.header).train(on_round)

    def is_done(self, run: RunFolder) -> bool:
        if run.is_done:
            check_same_run(run.read_records()[0], self.header, run)
        return run.is_done


def prepare(
    data: Path,
    out: Path,
    settings: FederatedSettings,
    *,
    test_domains: Sequence[str],
    algorithm: str,
    rounds: int,
    checkpoint_freq: int,
    seed: int,
    dataset: str | None = None,
) -> Simulation:
    find_steps(algorithm)
    check_counts(
        {"rounds": (rounds, 1), "checkpoint_freq": (checkpoint_freq, 1), "seed": (seed, 0)}
    )
    domains, classes = list_data(data)
    names = [domain.name for domain in domains]
    tests = sorted({find_name("test domain", name, names) for name in test_domains})
    check_test_domains(tests, len(domains))
    check_outside(out, data)
    sources = [name for i, name in enumerate(names) if i not in tests]
    task = make_task(algorithm, classes, settings, sources, rounds=rounds, seed=seed)
    domains, notes = readable(domains, classes, settings.skip_unreadable)
    check_splits(sizes_of(domains), HOLDOUT_FRACTION, tests, 1)
    training = {name: n - int(n * HOLDOUT_FRACTION) for name, n in sizes_of(domains).items()}
    check_clients([training[name] for name in sources], settings)
    args: dict[str, Any] = {
        "checkpoint_freq": checkpoint_freq,
        "test_envs": tests,
        "dataset": dataset or data.resolve().name,
        "data_dir": str(data.parent),
        "data_digest": digest(domains),
        "smallest_training_split": min(training.values()),
        "output_dir": str(out),
    }
    return Simulation(
        task, domains, header_of(task, settings, names, args), [*notes, *leaks(domains)]
    )


class SimulatedClients:
    def __init__(self, task: Task, domains: Sequence[Domain], tests: Sequence[int]) -> None:
        self._task, self._tests = task, tests
        images = ImageFeed(domains, task.backbone.image_size, task.device)
        self._feed: Feed = images
        if not find_steps(task.algorithm).reads_images:
            self._feed = FeatureFeed(images, task.backbone, task.settings)
        self._splits = [
            split_domain(len(domain.paths), i, task.seed, HOLDOUT_FRACTION, i in tests)
            for i, domain in enumerate(domains)
        ]
        pools = {i: split.inner for i, split in enumerate(self._splits) if i not in tests}
        self._rows = partition(pools, images.labels, task.settings, task.seed)
        self._sources = np.array(list(pools))
        # A choice is right or wrong only where each domain prompt stands for a source domain.
        self._judged = task.settings.domain_words == [as_words(domains[i].name) for i in pools]
        self._turns: dict[int, Turn] = {}
        self.names: Sequence[str] = [str(number) for number in range(len(self._rows))]
        self.private: dict[int, Tensors] = {}

    def train(self, round_: int, chosen: Sequence[int], shared: Tensors) -> Mapping[int, Update]:
        self._turns = {
            n: take_turn(
                self._task, self._feed, self._rows[n], n, round_, shared, self.private.get(n, {})
            )
            for n in chosen
        }
        self.private |= {n: turn.private for n, turn in self._turns.items() if turn.private}
        return {n: turn.update for n, turn in self._turns.items()}

    def score(self, stored: Tensors) -> dict[str, float]:
        score = scorer(self._task, self._feed, stored)
        scores = {f"env{i}_out_acc": score(i, split.outer) for i, split in enumerate(self._splits)}
        return scores | {f"env{i}_in_acc": score(i, self._splits[i].inner) for i in self._tests}

    def measures(self) -> dict[str, float]:
        if not self._judged:
            return {}
        choices = np.concatenate([turn.choices for turn in self._turns.values()])
        domains = np.concatenate([turn.domains for turn in self._turns.values()])
        return {
            "query_acc": float(np.mean(self._sources[choices] == domains)),
            "query_top_share": float(np.bincount(choices).max() / len(choices)),
        }
