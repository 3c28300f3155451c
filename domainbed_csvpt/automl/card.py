"""`card.html`: one file, with no script and no link, that says what the model is worth."""

import base64
import io
import os
from collections.abc import Mapping, Sequence
from typing import Any

import numpy as np
from jinja2 import Environment, PackageLoader, StrictUndefined
from markupsafe import Markup

from ..data.decoding import open_image
from ..data.splits import Indices
from ..display import duration, visible
from ..runs.predictions import Predictions
from .pool import Pool
from .wording import findings_in_words

_MISTAKES = 12
_SIDE = 200


def card_of(found: Mapping[str, Any], mistakes: Sequence[Mapping[str, Any]]) -> bytes:
    pages = Environment(
        loader=PackageLoader(__name__.rpartition(".")[0], "."),
        autoescape=True,
        undefined=StrictUndefined,
        trim_blocks=True,
        finalize=lambda value: value if isinstance(value, Markup) else visible(str(value)),
    )
    pages.filters |= {"percent": "{:.1%}".format, "number": "{:,}".format, "duration": duration}
    page = pages.get_template("card.html")
    return page.render(**found, sentences=[*findings_in_words(found)], mistakes=mistakes).encode()


def surest_mistakes(
    pool: Pool, images: Indices, found: Predictions, clusters: Indices, classes: Sequence[str]
) -> list[dict[str, Any]]:
    """`found` and `clusters` are those of `images`. A cluster is shown once."""
    wrong = np.flatnonzero(found.predicted != found.labels)
    wrong = wrong[np.argsort(-found.confidences.numpy()[wrong], kind="stable")]
    firsts = np.sort(np.unique(clusters[wrong], return_index=True)[1])
    mistakes = []
    for i in wrong[firsts[:_MISTAKES]]:
        path, domain = pool.paths[images[i]], pool.domains[pool.owners[images[i]]]
        picture, file = open_image(path, domain.as_domainbed, domain.bit_depth), io.BytesIO()
        picture.thumbnail((_SIDE, _SIDE))
        picture.info.clear()  # a camera's notes are not for the card's readers
        picture.save(file, "JPEG", quality=80)
        mistakes.append(
            {
                "picture": base64.b64encode(file.getvalue()).decode(),
                "path": os.sep.join(path.split(os.sep)[-3:]),
                "label": classes[int(found.labels[i])],
                "guess": classes[int(found.predicted[i])],
                "confidence": float(found.confidences[i]),
            }
        )
    return mistakes
