"""Defines the rules that choose a checkpoint and its settings. Ties break as in DomainBed."""

from collections import defaultdict
from collections.abc import Callable, Sequence
from dataclasses import dataclass

import numpy as np

from ..runs.folder import Record
from ..runs.records import validation_accuracy
from .runs import Run

# A rule is given the run that left out a test domain, and scores the checkpoints it may choose.
# `pairs` are the runs with the same settings that left out a second domain too.
Scored = list[tuple[float, Record]]
Rule = Callable[[Run, int, Sequence[Run]], Scored]


@dataclass(frozen=True)
class Choice:
    run: Run
    step: int
    validation: float
    accuracy: float  # on the test domain's `in` split


def _training_domain(run: Run, test: int, pairs: Sequence[Run]) -> Scored:
    return [(validation_accuracy(record), record) for record in run.records]


def _pooled(run: Run, test: int, pairs: Sequence[Run]) -> Scored:
    if (sizes := run.validation_sizes) is None:
        return []
    sources = [i for i in range(run.n_domains) if i not in run.args["test_envs"]]
    accuracies = [[record[f"env{i}_out_acc"] for i in sources] for record in run.records]
    pooled = np.average(accuracies, axis=1, weights=[sizes[i] for i in sources])
    return list(zip(pooled.round(12).tolist(), run.records, strict=True))  # rounding keeps ties


def _test_domain(run: Run, test: int, pairs: Sequence[Run]) -> Scored:
    return [(record[f"env{test}_out_acc"], record) for record in run.records]


def _oracle(run: Run, test: int, pairs: Sequence[Run]) -> Scored:
    return _test_domain(run, test, pairs)[-1:]


def _leave_one_out(run: Run, test: int, pairs: Sequence[Run]) -> Scored:
    by_step: dict[int, dict[int, float]] = defaultdict(dict)
    for pair in pairs:
        [other] = set(pair.args["test_envs"]) - {test}
        for record in pair.records:
            by_step[record["step"]][other] = record[f"env{other}_in_acc"]
    return [
        (float(np.mean([others[i] for i in sorted(others)])), record)
        for record in run.records
        if len(others := by_step[record["step"]]) == run.n_domains - 1
    ]


SEEN = "seen-domains"  # for federated runs that leave no domain out
POOLED = "pooled"  # a report shows it only on request
RULES: dict[str, Rule] = {
    "training-domain": _training_domain,
    POOLED: _pooled,
    "test-domain": _test_domain,
    "oracle": _oracle,
    "leave-one-out": _leave_one_out,
    SEEN: _oracle,
}
NEEDS_WHOLE_RUNS = ("oracle", "leave-one-out")
MEANINGS = {
    "training-domain": "the best checkpoint on the source domains' held-out images",
    POOLED: "the best checkpoint on all the source domains' held-out images as one set",
    "test-domain": "the best checkpoint on the test domain's held-out images, as in the paper",
    "oracle": "the best last checkpoint on the test domain's held-out images, as in DomainBed",
    "leave-one-out": "the best checkpoint on source domains that were left out in turn",
    SEEN: "the last round, and scores held-out images of the domains that it trained on",
}


def choose(rule: str, runs: Sequence[Run], test: int) -> Choice | None:
    """Return the checkpoint that `rule` chooses among the runs of one row, dataset and trial."""
    choices = []
    for run in (run for run in runs if _is_scored(run, rule, test)):
        pairs = [
            other
            for other in runs
            if other.args["hparams_seed"] == run.args["hparams_seed"]
            and len(set(other.args["test_envs"])) == 2
            and test in other.args["test_envs"]
        ]
        if scored := RULES[rule](run, test, pairs):
            score, record = max(scored, key=lambda pair: pair[0])
            accuracy = record[f"env{test}_{'out' if rule == SEEN else 'in'}_acc"]
            choices.append(Choice(run, record["step"], score, accuracy))
    # A tie within a run goes to the first checkpoint, and a tie between runs to the last draw.
    return max(choices, key=lambda c: (c.validation, c.run.args["hparams_seed"]), default=None)


def _is_scored(run: Run, rule: str, test: int) -> bool:
    tests = run.args["test_envs"]
    if rule == SEEN:
        return not tests
    return bool(tests) and test in run.scored_domains
