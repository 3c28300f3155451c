"""Defines the rules that choose a checkpoint and its settings. Ties break as in DomainBed."""

from collections import defaultdict
from collections.abc import Callable, Sequence
from dataclasses import dataclass, replace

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
    domain: int  # that is scored
    step: int
    validation: float
    accuracy: float  # on that domain's `scored_splits`
    draws: int = 1  # that it was chosen from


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
    # The `out` split of a test domain that is scored whole would select on the scored images.
    records = [] if run.has_own_splits and test not in run.test_rows else run.records
    return [(record[f"env{test}_out_acc"], record) for record in records]


def _oracle(run: Run, test: int, pairs: Sequence[Run]) -> Scored:
    return _test_domain(run, test, pairs)[-1:]


def _last(run: Run, test: int, pairs: Sequence[Run]) -> Scored:
    return [(validation_accuracy(run.records[-1]), run.records[-1])]


def _seen(run: Run, test: int, pairs: Sequence[Run]) -> Scored:
    return (_last if run.is_federated else _training_domain)(run, test, pairs)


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


SEEN = "seen-domains"  # it scores source domains, and every other rule a test domain
LAST = "last"  # a report shows it for federated runs, and on request
POOLED = "pooled"  # a report shows it only on request
RULES: dict[str, Rule] = {
    "training-domain": _training_domain,
    POOLED: _pooled,
    "test-domain": _test_domain,
    "oracle": _oracle,
    "leave-one-out": _leave_one_out,
    LAST: _last,
    SEEN: _seen,
}
NEEDS_WHOLE_RUNS = ("oracle", "leave-one-out", LAST)
MEANINGS = {
    "training-domain": "the best checkpoint on the source domains' held-out images",
    POOLED: "the best checkpoint on all the source domains' held-out images as one set",
    "test-domain": "the best checkpoint on the test domain's held-out images, as in the paper",
    "oracle": "the best last checkpoint on the test domain's held-out images, as in DomainBed",
    "leave-one-out": "the best checkpoint on source domains that were left out in turn",
    LAST: "the last round or checkpoint",
    SEEN: "the last round of a federated run, or the stored checkpoint of any other. The scores "
    "are of domains that it trained on: their test rows, or else their held-out images",
}


def choose(rule: str, runs: Sequence[Run], test: int) -> list[Choice]:
    """Return the checkpoint that `rule` chooses among the runs of one row, dataset and trial.

    A seen domain has one for each set of source domains that it was in.
    """
    pairs, by_sources = defaultdict(list), defaultdict(list)
    for run in runs if rule == "leave-one-out" else ():
        if len(tests := set(run.args["test_envs"])) == 2 and test in tests:
            pairs[run.args["hparams_seed"]].append(run)
    for run in runs:
        is_scored = test in (run.seen_domains if rule == SEEN else run.scored_domains)
        if scored := is_scored and RULES[rule](run, test, pairs[run.args["hparams_seed"]]):
            score, record = max(scored, key=lambda pair: pair[0])
            split = "out" if rule == SEEN and not run.test_rows else "in"
            choice = Choice(run, test, record["step"], score, record[f"env{test}_{split}_acc"])
            by_sources[frozenset(run.args["test_envs"])].append(choice)
    # A tie within a run goes to the first checkpoint, and a tie between runs to the last draw.
    return [
        replace(max(own, key=lambda c: (c.validation, c.run.args["hparams_seed"])), draws=len(own))
        for own in by_sources.values()
    ]
