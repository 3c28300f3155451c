"""Draws `card.html`: one file, with no script and no link, that says how good the model is."""

import base64
import io
import os
from collections.abc import Mapping, Sequence
from typing import Any

import numpy as np

from ..data.decoding import open_image
from ..data.domains import Domain
from ..features.sets import FeatureSet
from ..runs.predictions import Predictions
from ..templates import render
from .wording import findings_in_words, tried_in_words

_MISTAKES = 12
_SIDE = 200


def card_of(found: Mapping[str, Any], mistakes: Sequence[Mapping[str, Any]] | None) -> bytes:
    values = {"scored": {}, **found, "sentences": [*findings_in_words(found)]}
    return render(
        __package__, "card.html", **values, mistakes=mistakes, score=tried_in_words
    ).encode()


def card_without_pictures(found: Mapping[str, Any]) -> bytes:
    """Return the card of an `auto.json`, without the pictures and paths of its mistakes."""
    return card_of(found, None)


def surest_mistakes(
    found: Predictions, images: FeatureSet, files: Domain, classes: Sequence[str]
) -> list[dict[str, Any]]:
    """Return the most confident wrong predictions, with at most one of each group."""
    assert images.groups is not None
    wrong = np.flatnonzero(found.predicted != found.labels)
    wrong = wrong[np.argsort(-found.confidences.numpy()[wrong], kind="stable")]
    mistakes = []
    for i in wrong[np.sort(np.unique(images.groups[wrong], return_index=True)[1])[:_MISTAKES]]:
        picture = open_image(images.paths[i], *files.reading)
        picture.thumbnail((_SIDE, _SIDE))
        picture.info.clear()  # a camera's metadata are private
        picture.save(file := io.BytesIO(), "JPEG", quality=80)
        mistakes.append(
            {
                "picture": base64.b64encode(file.getvalue()).decode(),
                "path": os.sep.join(images.paths[i].split(os.sep)[-3:]),
                "label": classes[int(found.labels[i])],
                "predicted": classes[int(found.predicted[i])],
                "confidence": float(found.confidences[i]),
            }
        )
    return mistakes
