"""`auto.json` -> the sentences that the terminal and the card share."""

from collections.abc import Iterator, Mapping
from typing import Any

from .assessing import RANGE


def findings_in_words(found: Mapping[str, Any]) -> Iterator[str]:
    yield f"Chose {found['recipe']} on {found['backbone']} at {found['image_size']} px."
    worst = found["worst_class"]
    worst_class = f"the worst class is {worst}, at {found['by_class'][worst]:.1%}."
    if found["expected_accuracy"] is None:
        yield (
            "Accuracy at a new domain can't be estimated: that takes images from two or more. "
            f"Held-out images of the same source scored {found['left_out']['accuracy']:.1%} "
            f"({found['left_out']['balanced_accuracy']:.1%} balanced), and {worst_class} "
            "A new domain may score far less."
        )
    else:
        low, high = found["expected_range"]
        yield (
            f"Expect {found['expected_accuracy']:.1%} at a new domain "
            f"({found['expected_balanced_accuracy']:.1%} balanced). If they differ as these do, "
            f"{RANGE:.0%} of new domains fall between {low:.1%} and {high:.1%}."
        )
        worst = found["worst_domain"]
        yield f"The worst domain is {worst}, at {found['by_domain'][worst]:.1%}, and {worst_class}"
    for name, scores in found["test"].items():
        yield (
            f"The test domain {name} scored {scores['accuracy']:.1%} on {scores['images']:,} "
            f"images ({scores['balanced_accuracy']:.1%} balanced)."
        )
