"""What a run keeps of its training features, for `check`, `adapt` and unfamiliar images."""

from dataclasses import dataclass, replace

import numpy as np
import torch
from torch import Tensor, nn
from torch.nn import functional as F

from .heads import class_moments
from .sampling import even_order
from .sets import FeatureSet

SAMPLE_SIZE = 2000
FLAGGED_SHARE = 0.05  # of the training domains' own images
_NEIGHBOURS = 3


@dataclass(frozen=True)
class Statistics:
    """All are of features scaled to unit length."""

    means: Tensor  # [classes, features]
    counts: Tensor  # [classes]
    covariance: Tensor  # [features, features], pooled within the classes
    sample: FeatureSet
    text: Tensor | None  # [classes, features]: the class names' embeddings

    @classmethod
    def of(cls, features: FeatureSet, n_classes: int, text: Tensor | None = None) -> "Statistics":
        groups = np.arange(len(features)) if features.groups is None else features.groups
        features = replace(features, x=features.unit, groups=groups, paths=())
        sample = features[even_order(features.y.numpy(), features.domains)[:SAMPLE_SIZE]]
        sample = replace(sample, x=sample.x.half().float())  # as it is stored
        return cls(*class_moments(features.x, features.y, n_classes), sample, text)

    def tensors(self) -> dict[str, Tensor]:
        tensors = {"means": self.means, "counts": self.counts, "covariance": self.covariance}
        tensors["sample"] = self.sample.x.half()
        for name in ("labels", "domains", "groups"):
            tensors[f"sample_{name}"] = torch.tensor(getattr(self.sample, name))
        return tensors if self.text is None else tensors | {"text": self.text.contiguous()}

    @classmethod
    def from_tensors(cls, tensors: dict[str, Tensor]) -> "Statistics":
        columns = [tensors[f"sample_{name}"].numpy() for name in ("labels", "domains", "groups")]
        sample = FeatureSet(tensors["sample"].float(), columns[0], columns[1], columns[2])
        moments = tensors["means"], tensors["counts"], tensors["covariance"]
        return cls(*moments, sample, tensors.get("text"))


class Unfamiliarity(nn.Module):
    """Scores features by their distance from the training images. Above 1 is unfamiliar."""

    threshold = 1.0
    sample: Tensor

    def __init__(self, statistics: Statistics) -> None:
        super().__init__()
        sample = statistics.sample
        self.register_buffer("sample", sample.x)
        self.neighbours = min(_NEIGHBOURS, len(sample) - 1)
        cosines = (sample.x @ sample.x.T).fill_diagonal_(-1)
        self.scale = max(float(self._distance(cosines).quantile(1 - FLAGGED_SHARE)), 1e-6)

    def forward(self, features: Tensor) -> Tensor:
        return self._distance(F.normalize(features, dim=1) @ self.sample.T) / self.scale

    def _distance(self, cosines: Tensor) -> Tensor:
        return 1 - cosines.topk(self.neighbours, dim=1).values.mean(1)
