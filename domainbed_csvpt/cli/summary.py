"""What `fit`, `auto` and `evaluate` print at their end."""

import json
import textwrap
from collections.abc import Mapping, Sequence
from pathlib import Path
from typing import Any

from ..automl.wording import findings_in_words
from ..display import text_table, visible
from ..runs.folder import CARD, DESCRIPTION, RunFolder
from ..runs.records import select, validation_accuracy
from ..training.confusion import PICTURE, class_totals, read_confusion

_MOST_ROWS = 10


def print_summary(run: RunFolder) -> None:
    record = select(run.read_records())
    description = json.loads((run.path / DESCRIPTION).read_bytes())
    unit = "round" if "rounds" in record["args"] else "step"
    print(
        f"{record['args']['algorithm']} on {record['hparams']['backbone']}: kept {unit} "
        f"{record['step']}, with {validation_accuracy(record):.1%} on the training domains' "
        "held-out images"
    )
    domains = [visible(name) for name in description["domains"]]
    width = max(map(len, domains))
    for i, name in enumerate(domains):
        is_test = i in record["args"]["test_envs"]
        accuracy = record[f"env{i}_in_acc" if is_test else f"env{i}_out_acc"]
        print(f"  {name:<{width}}  {accuracy:6.1%}  {'test domain' if is_test else 'held out'}")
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
    """Of many domains, the worst are shown."""
    rows = [
        [t["name"], f"skipped: {t['skipped']}" if t["skipped"] else f"{t['balanced_accuracy']:.1%}"]
        for t in found["tried"]
    ]
    print(text_table(["tried", "balanced accuracy"], rows, left=2), end="\n\n")
    if by_domain := found["by_domain"]:
        rows = [
            [name, f"{found['images'][name]:,}", f"{by_domain[name]:.1%}"]
            for name in sorted(by_domain, key=by_domain.get)[:_MOST_ROWS]
        ]
        print(text_table(["domain left out", "images", "accuracy"], rows))
        if len(by_domain) > _MOST_ROWS:
            print(f"and {len(by_domain) - _MOST_ROWS} more, which do no worse")
        print()
    for sentence in [*findings_in_words(found), *(f"Warning: {w}" for w in found["warnings"])]:
        print(textwrap.fill(visible(sentence), 100))
    print(f"The model is in {run}, and its card is {run / CARD}")


def print_scores(lines: Sequence[Mapping[str, Any]]) -> None:
    def accuracy(scores: Mapping[str, Any]) -> list[str]:
        interval = "{:.1%} to {:.1%}".format(*scores["interval"])
        return [f"{scores['images']:,}", f"{scores['accuracy']:.1%}", interval]

    header, others = (
        ["images", "accuracy", "95% interval"],
        ("balanced_accuracy", "macro_f1", "ece"),
    )
    rows = [[s["domain"], *accuracy(s), *(f"{s[key]:.1%}" for key in others)] for s in lines]
    print(text_table(["domain", *header, "balanced", "macro F1", "ECE"], rows), end="\n\n")
    rows = [[name, *accuracy(scores)] for name, scores in lines[-1]["by_class"].items()]
    print(text_table(["class", *header], rows))
