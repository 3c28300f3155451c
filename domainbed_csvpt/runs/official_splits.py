"""Reads a run on a CSV file that has both domains and splits.

Such a run holds a domain's test rows as a further test domain, such as `art (test)`. Those of a
source domain say nothing about a new domain, so they must never be averaged with one.
"""

from collections.abc import Sequence

from ..config import DOMAINS_KEY, HOLDOUT_FRACTION
from ..data.csv_files import domains_of_test_rows
from .folder import Record
from .identity import DOMAIN_SIZES_KEY, SHARED_KEY, SIZES_KEY, SPLIT_KEY

TEST_ROWS_KEY = (
    "test_rows"  # in the `args` of `merge_test_rows`: each domain's test rows, by number
)


def find_test_rows(record: Record) -> dict[int, int]:
    """Return, for each domain that has test rows, the number that they have in the record."""
    found = domains_of_test_rows(record["hparams"].get(DOMAINS_KEY, ()))
    return {domain: rows for rows, domain in found.items() if rows in record["args"]["test_envs"]}


def whole_accuracy(record: Record, number: int) -> float:
    """Return a test domain's accuracy on all its images, those of `in` and of `out`."""
    if SPLIT_KEY in record["args"]:
        return record[f"env{number}_in_acc"]
    share = HOLDOUT_FRACTION
    if sizes := record["args"].get(DOMAIN_SIZES_KEY):
        share = int(sizes[number] * share) / sizes[number]
    return (1 - share) * record[f"env{number}_in_acc"] + share * record[f"env{number}_out_acc"]


def merge_test_rows(records: Sequence[Record]) -> list[Record]:
    """Return the records with one number for each true domain.

    A domain's `in` accuracy becomes that of all its test rows. Its `out` accuracy stays that of
    its held-out training rows, so no rule selects on the images that it scores.
    """
    last = records[-1]
    if not (rows := find_test_rows(last)):
        return list(records)
    names, args = last["hparams"][DOMAINS_KEY], dict(last["args"])
    kept = [i for i in range(len(names)) if i not in rows.values()]
    args["test_envs"] = [new for new, i in enumerate(kept) if i in args["test_envs"]]
    args[TEST_ROWS_KEY] = {new: rows[i] for new, i in enumerate(kept) if i in rows}
    if len(sizes := args.get(SIZES_KEY, ())) == len(names):
        sizes = args.get(DOMAIN_SIZES_KEY) or [round(n / HOLDOUT_FRACTION) for n in sizes]
        args[SIZES_KEY] = [args[SIZES_KEY][i] for i in kept]
        args[DOMAIN_SIZES_KEY] = [sizes[rows.get(i, i)] for i in kept]  # of the scored images
    if shared := args.get(SHARED_KEY):
        args[SHARED_KEY] = [shared[rows.get(i, i)] for i in kept]
    header = {"args": args, "hparams": last["hparams"] | {DOMAINS_KEY: [names[i] for i in kept]}}

    def renumbered(record: Record) -> Record:
        result = {key: value for key, value in record.items() if not key.startswith("env")}
        for new, i in enumerate(kept):
            result[f"env{new}_out_acc"] = record.get(f"env{i}_out_acc")
            inner = whole_accuracy(record, rows[i]) if i in rows else record.get(f"env{i}_in_acc")
            result |= {} if inner is None else {f"env{new}_in_acc": inner}
        return result | header

    return list(map(renumbered, records))
