"""Puts `auto.json` into the sentences that the terminal and the card share."""

from collections.abc import Iterator, Mapping
from typing import Any

from .estimate import RANGE


def findings_in_words(found: Mapping[str, Any]) -> Iterator[str]:
    """Yield what was measured first, then what is estimated, and then what the model is."""
    for name, scores in found["test"].items():
        low, high = scores["interval"]
        yield (
            f"The {'test split' if found.get('test_is_split') else 'test domain'} {name} scored "
            f"{scores['accuracy']:.1%} ({scores['balanced_accuracy']:.1%} balanced) on "
            f"{scores['images']:,} of its {found['images'][name]:,} images. "
            f"The 95% interval is {low:.1%} to {high:.1%}."
        )
    if (left_out := found["left_out"]) is None:
        yield "Accuracy can't be estimated: there are too few labelled images to hold any out."
    elif found["expected_accuracy"] is None:
        yield (
            f"Held-out images of the same source scored {left_out['accuracy']:.1%} "
            f"({left_out['balanced_accuracy']:.1%} balanced). Accuracy at a new domain can't be "
            "estimated without two training domains, and may be far lower."
        )
    else:
        (low, high), worst = found["expected_range"], found["worst_domain"]
        yield (
            f"Left out in turn, the training domains scored {found['expected_accuracy']:.1%} on "
            f"average ({found['expected_balanced_accuracy']:.1%} balanced). The worst is {worst}, "
            f"at {found['by_domain'][worst]:.1%}."
        )
        yield (
            f"Expect {found['expected_accuracy']:.1%} at a new domain only if it differs as these "
            f"do: {RANGE:.0%} of such domains fall between {low:.1%} and {high:.1%}."
        )
    if worst := found["worst_class"]:
        yield f"The worst class is {worst}, at {found['by_class'][worst]:.1%}."
    listed = sum(found["class_images"].values())
    used = found.get("images_used", listed)  # the first release used them all
    source = f"{used:,} of the {listed:,} training images" if used else "the class names alone"
    yield "Chose {recipe} on {backbone} at {image_size} px, from {}.".format(source, **found)


def tried_in_words(trial: Mapping[str, Any]) -> str:
    """Return a recipe's balanced accuracy, or why it has none."""
    if trial["skipped"]:
        return f"skipped: {trial['skipped']}"
    return "not scored" if (score := trial["balanced_accuracy"]) is None else f"{score:.1%}"
