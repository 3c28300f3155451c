"""Prints the summaries that end `fit` and `auto`."""

import json
import textwrap
from collections.abc import Mapping
from pathlib import Path
from typing import Any

from ..automl.wording import findings_in_words, tried_in_words
from ..data.names import split_roles
from ..display import text_table, visible
from ..runs.folder import CARD, DESCRIPTION, RunFolder
from ..runs.official_splits import find_test_rows, whole_accuracy
from ..runs.records import select, validation_accuracy
from ..training.confusion import PICTURE, class_totals, read_confusion

_MOST_ROWS = 10


def print_summary(run: RunFolder) -> None:
    record = select(run.read_records())
    description = json.loads((run.path / DESCRIPTION).read_bytes())
    unit = "round" if "rounds" in record["args"] else "step"
    score = f"with {validation_accuracy(record):.1%} on the training domains' held-out images"
    print(
        f"{record['args']['algorithm']} on {record['hparams']['backbone']}: kept {unit} "
        f"{record['step']}, {score if record['args'].get('holdout_fraction') != 0 else 'the last'}"
    )
    domains = [visible(name) for name in description["domains"]]
    width = max(map(len, domains))
    tests, rows_of = record["args"]["test_envs"], find_test_rows(record)
    test = "test split" if split_roles(description["domains"]) and not rows_of else "test domain"
    roles = {n: test if i in tests else "test rows of a seen domain" for i, n in rows_of.items()}
    for i, name in enumerate(domains):
        accuracy: float | None
        if i in roles:
            accuracy, role = whole_accuracy(record, i), roles[i]
        elif i in tests:
            accuracy, role = record[f"env{i}_in_acc"], "its other rows" if i in rows_of else test
        else:
            accuracy, role = record.get(f"env{i}_out_acc"), "held out"
        print(f"  {name:<{width}}  {'  none' if accuracy is None else f'{accuracy:6.1%}'}  {role}")
    if confusion := read_confusion(run.path):
        totals = [(counts, class_totals(counts)) for counts in confusion.values()]
        rows = [
            [name, *(_share(counts[c, c], total[c]) for counts, total in totals)]
            for c, name in enumerate(description["classes"])
        ]
        print("\nAccuracy by class on those images, and how many there are:")
        print(text_table(["class", *confusion], rows))
        print(f"\nThe confusion matrix is {run.path / PICTURE}")
    print(f"The model is in {run.path}")


def _share(hits: int, total: int) -> str:
    return f"{hits / total:.0%} of {total}" if total else "none"


def print_findings(found: Mapping[str, Any], run: Path) -> None:
    """Print what `auto` tried and measured. Of many domains, only the worst are listed."""
    rows = [[trial["name"], tried_in_words(trial)] for trial in found["tried"]]
    print(text_table(["tried", "balanced accuracy"], rows, left=2), end="\n\n")
    if by_domain := found["by_domain"]:
        # The first release did not record how many images it scored.
        column, counts = (
            ("scored", found["scored"]) if "scored" in found else ("listed", found["images"])
        )
        rows = [
            [name, f"{counts[name]:,}", f"{by_domain[name]:.1%}"]
            for name in sorted(by_domain, key=by_domain.get)[:_MOST_ROWS]
        ]
        print(text_table(["domain left out", f"images {column}", "accuracy"], rows))
        if len(by_domain) > _MOST_ROWS:
            print(f"and {len(by_domain) - _MOST_ROWS} more, which do no worse")
        print()
    for sentence in [*findings_in_words(found), *(f"Warning: {w}" for w in found["warnings"])]:
        print(textwrap.fill(visible(sentence), 100))
    print(f"The model is in {run}, and its card is {run / CARD}")
