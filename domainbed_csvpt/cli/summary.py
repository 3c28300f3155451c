"""What `csvpt fit` prints at its end."""

import json

from ..training.loop import select, validation_accuracy
from ..training.run_folder import DESCRIPTION, RunFolder


def print_summary(run: RunFolder) -> None:
    record = select(run.read_records())
    domains = json.loads((run.path / DESCRIPTION).read_bytes())["domains"]
    print(
        f"{record['args']['algorithm']} on {record['hparams']['backbone']}: kept step "
        f"{record['step']}, with {validation_accuracy(record):.1%} on the training domains' "
        "held-out images"
    )
    width = max(map(len, domains))
    for i, name in enumerate(domains):
        is_test = i in record["args"]["test_envs"]
        accuracy = record[f"env{i}_in_acc" if is_test else f"env{i}_out_acc"]
        print(f"  {name:<{width}}  {accuracy:6.1%}  {'test domain' if is_test else 'held out'}")
    print(f"The model is in {run.path}")
