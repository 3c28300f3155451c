"""What a run keeps of its training features, for `check`, `adapt` and unfamiliar images."""

from dataclasses import dataclass, replace
from functools import cached_property

import numpy as np
import torch
from torch import Tensor, nn
from torch.nn import functional as F

from .heads import class_moments
from .sampling import even_order
from .sets import FeatureSet

SAMPLE_SIZE = 2000
FLAGGED_SHARE = 0.05  # of the training domains' own images
SITE = -1  # the domain number of the site that a model was adapted to
_NEIGHBOURS = 3


@dataclass(frozen=True)
class Statistics:
    """Summarises the training images' features, which are scaled to unit length."""

    means: Tensor  # [classes, features]
    counts: Tensor  # [classes]
    covariance: Tensor  # [features, features], pooled within the classes
    sample: FeatureSet
    text: Tensor | None  # [classes, features]: the class names' embeddings
    calibrated: bool = False  # the model's temperature was fitted on domains that it never saw
    blanks: Tensor | None = None  # [frames, features]: of a black, a grey and a white frame

    @classmethod
    def of(
        cls,
        features: FeatureSet,
        n_classes: int,
        text: Tensor | None = None,
        calibrated: bool = False,
    ) -> "Statistics":
        groups = np.arange(len(features)) if features.groups is None else features.groups
        features = replace(features, x=features.unit, groups=groups, paths=())
        sample = features[even_order(features.y.numpy(), features.domains)[:SAMPLE_SIZE]]
        sample = replace(sample, x=sample.x.half().float())  # as it is stored
        return cls(*class_moments(features.x, features.y, n_classes), sample, text, calibrated)

    @property
    def sources(self) -> FeatureSet:
        """The sample's training images, without those of a site."""
        return self.sample[self.sample.domains != SITE]

    @cached_property
    def unfamiliarity(self) -> "Unfamiliarity":
        return Unfamiliarity(self.sample, self.blanks)

    def tensors(self) -> dict[str, Tensor]:
        tensors = {"means": self.means, "counts": self.counts, "covariance": self.covariance}
        tensors |= {"sample": self.sample.x.half(), "calibrated": torch.tensor(self.calibrated)}
        for name in ("labels", "domains", "groups"):
            tensors[f"sample_{name}"] = torch.tensor(getattr(self.sample, name))
        optional = {"text": self.text, "blanks": self.blanks}
        return tensors | {name: t.contiguous() for name, t in optional.items() if t is not None}

    @classmethod
    def from_tensors(cls, tensors: dict[str, Tensor]) -> "Statistics":
        columns = [tensors[f"sample_{name}"].numpy() for name in ("labels", "domains", "groups")]
        sample = FeatureSet(tensors["sample"].float(), columns[0], columns[1], columns[2])
        moments = tensors["means"], tensors["counts"], tensors["covariance"]
        text, blanks = tensors.get("text"), tensors.get("blanks")
        return cls(*moments, sample, text, bool(tensors["calibrated"]), blanks)


class Unfamiliarity(nn.Module):
    """Scores features by their cosine distance from the sample. Above 1 is unfamiliar.

    The scale is set on the site's images if the sample has any, and else on all of its images.
    A backbone may put a blank frame near real images, such as sketches. So an image is also
    unfamiliar if it is much nearer to a blank frame than to the sample.
    """

    threshold = 1.0
    sample: Tensor
    blanks: Tensor | None

    def __init__(self, sample: FeatureSet, blanks: Tensor | None = None) -> None:
        super().__init__()
        self.register_buffer("sample", sample.x)
        own = sample.domains == SITE if SITE in sample.domains else np.ones(len(sample), bool)
        # An image is not compared with its own group, such as its copies, if enough others remain.
        groups = np.arange(len(sample)) if sample.groups is None else sample.groups
        if (groups[own, None] != groups).sum(1).min() <= _NEIGHBOURS:
            groups = np.arange(len(sample))
        is_same = torch.from_numpy(groups[own, None] == groups)
        self.neighbours = min(_NEIGHBOURS + 1, len(sample) - 1)
        distances = self._distance((sample.x[own] @ sample.x.T).masked_fill_(is_same, -1))
        self.scale = max(float(distances.quantile(1 - FLAGGED_SHARE, interpolation="higher")), 1e-6)
        if blanks is not None:  # those that are like more than a few of its own images are dropped
            is_near = distances[:, None] > _from_blanks(sample.x[own], blanks)
            blanks = blanks[is_near.float().mean(0) <= FLAGGED_SHARE / 5]
        self.register_buffer("blanks", blanks if blanks is not None and len(blanks) else None)

    def forward(self, features: Tensor) -> Tensor:
        x = F.normalize(features, dim=1)
        distances = self._distance(x @ self.sample.T)
        if self.blanks is None:
            return distances / self.scale
        return distances / _from_blanks(x, self.blanks).amin(1).clamp(max=self.scale)

    def _distance(self, cosines: Tensor) -> Tensor:
        # The nearest image is skipped, because it may be the scored image itself.
        return 1 - cosines.topk(self.neighbours, dim=1).values[:, -_NEIGHBOURS:].mean(1)


def _from_blanks(x: Tensor, blanks: Tensor) -> Tensor:
    """Return twice each image's cosine distance from each blank frame, and never 0."""
    return (2 * (1 - x @ blanks.T)).clamp(min=1e-3)
