"""`csvpt evaluate`."""

from collections.abc import Iterator, Mapping, Sequence
from json import dumps
from typing import Annotated, Any

from typer import Option

from ..display import text_table
from ..errors import InputError
from .options import AnyData, Assignments, Columns, Images, StoredRun, assigned, named_columns

_READING = ("skip_unreadable", "bit_depth")


def evaluate(
    run: StoredRun,
    data: AnyData,
    json: Annotated[bool, Option("--json", help="One JSON object a domain, then all.")] = False,
    only_present_classes: Annotated[
        bool, Option("--only-present-classes", help="Never predict a class that DATA lacks.")
    ] = False,
    allow_unknown_classes: Annotated[
        bool, Option("--allow-unknown-classes", help="Report classes that the model lacks apart.")
    ] = False,
    columns: Columns = None,
    images: Images = None,
    assignments: Assignments = None,
) -> None:
    """Score a stored model on labelled images, by domain and by class.

    Example: csvpt evaluate run new_site
    """
    if others := sorted((given := assigned(assignments)).keys() - {*_READING}):
        raise InputError(f"evaluate takes the settings {' and '.join(_READING)}, not {others[0]}")
    from ..config import Settings, parse_as
    from ..methods.settings import typed
    from ..training.scoring import score_run

    reading = parse_as(Settings, typed(given))
    switches = {"only_present": only_present_classes, "allow_unknown": allow_unknown_classes}
    lines = score_run(run, data, named_columns(columns), images, reading, **switches)
    if json:
        print(*map(dumps, lines), sep="\n")
    else:
        print(*_paragraphs(lines), sep="\n\n")


def _paragraphs(lines: Sequence[Mapping[str, Any]]) -> Iterator[str]:
    def accuracy(scores: Mapping[str, Any]) -> list[str]:
        interval = "{:.1%} to {:.1%}".format(*scores["interval"])
        return [f"{scores['images']:,}", f"{scores['accuracy']:.1%}", interval]

    total, header = lines[-1], ["images", "accuracy", "95% interval"]
    others = ("balanced_accuracy", "macro_f1", "ece")
    rows = [[s["domain"], *accuracy(s), *(f"{s[key]:.1%}" for key in others)] for s in lines]
    yield text_table(["domain", *header, "balanced", "macro F1", "ECE"], rows)
    rows = [[name, *accuracy(scores)] for name, scores in total["by_class"].items()]
    yield text_table(["class", *header], rows)
    for key, title in (
        ("confusions", "commonest confusions"),
        ("unknown_classes", "unknown class"),
    ):
        if rows := [
            [row["label"], row["predicted"], f"{row['images']:,} of {row['class_images']:,}"]
            for row in total[key]
        ]:
            yield text_table([title, "taken for", "images"], rows, left=2)
    if (promised := total["expected_accuracy"]) is not None:
        ends = total["expected_range"]
        between = " ({:.1%} to {:.1%})".format(*ends) if ends else ""
        yield (
            f"The model scored {total['accuracy']:.1%} here. "
            f"It promised {promised:.1%}{between} on {total['expected_on']}."
        )
