"""TextLDA: a linear discriminant on frozen features, mixed with the class names' embeddings."""

from collections.abc import Callable, Mapping, Sequence
from functools import partial
from typing import Any

import numpy as np
from torch import Tensor, nn

from ..backbones import Backbone
from ..features.heads import fit_text_lda
from ..features.sets import FeatureSet
from ..model.class_text import TextSettings, text_head, unreadable_classes
from ..model.heads import Head
from .base import Minibatches, joined
from .logistic_probe import LogisticProbe
from .probe import Probe


class _Discriminant(Probe):
    """Fits TextLDA's head, which leaves source domains out and so needs no validation split."""

    not_saved = (*Probe.not_saved, "_text")

    def __init__(self, text: Callable[[], tuple[Tensor, float]] | None) -> None:
        super().__init__()
        self._text = text

    def _fit_images(self, head: nn.Module, gathered: Sequence[tuple[Tensor, Tensor, int]]) -> None:
        domains = sorted({domain for *_, domain in gathered})
        self._solve(head, [joined([i[:2] for i in gathered if i[2] == d]) for d in domains])

    def _solve(self, head: Any, training: Minibatches, *_: Any) -> float:
        x, y = (part.cpu() for part in joined(training))
        domains = np.repeat(range(len(training)), [len(labels) for _, labels in training])
        text = self._text()[0] if self._text else None
        fitted = fit_text_lda(FeatureSet(x, y.numpy(), domains), head.out_features, text)
        head.load_state_dict(fitted.state_dict())
        return 0.0  # it has no penalty


class TextLDA(LogisticProbe):
    """The text has no weight where the backbone has no text tower, or can't read the names."""

    Settings = TextSettings
    baselines = ["ZeroShot", "LogisticProbe"]

    @classmethod
    def reads_text(cls, backbone: Backbone, classes: Sequence[str], settings: Any) -> bool:
        can_read = backbone.has_text_tower and not unreadable_classes(backbone, classes, settings)
        return can_read or bool(settings.class_words)

    @classmethod
    def ignores(cls, values: Mapping[str, Any]) -> set[str]:
        return super().ignores(values) | {"class_balanced"}

    def make_head(self, n_features: int, n_classes: int) -> Head:
        return Head(n_features, n_classes)

    def make_probe(self) -> Probe:
        given = self.backbone, self.model.classes, self.settings
        return _Discriminant(partial(text_head, *given) if self.reads_text(*given) else None)
