"""`csvpt evaluate`."""

from collections.abc import Iterator, Mapping, Sequence
from json import dumps
from typing import Annotated, Any

from typer import Option

from ..display import text_table
from .adapt import loaded_for_reading
from .options import AnyData, Assignments, Columns, Images, StoredRun, named_columns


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
    from ..data.reading import list_data
    from ..training.scoring import score_run

    listing = list_data(data, named_columns(columns), trains=False, images=images)
    model, reading = loaded_for_reading(run, assignments)
    lines = score_run(run, model, *listing, reading, only_present_classes, allow_unknown_classes)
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
