"""What `csvpt fit` prints at its end."""

import json

from ..display import text_table, visible
from ..runs.folder import DESCRIPTION, RunFolder
from ..runs.records import select, validation_accuracy
from ..training.confusion import PICTURE, class_totals, read_confusion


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
