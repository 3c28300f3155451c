"""What a run keeps of its training images, for `check`, `adapt` and unfamiliar images."""

from dataclasses import dataclass, replace

import numpy as np
import torch
from torch import Tensor

from ..data.copies import distinct
from ..data.splits import Indices
from ..data.store import Rows
from .familiar import FEWEST, Familiar, cells_of
from .heads import class_moments
from .sampling import even_order
from .sets import FeatureSet

SAMPLE_SIZE = 2000
_COLUMNS = ("labels", "domains", "groups")


@dataclass(frozen=True)
class Sources:
    """What `adapt` needs of the training features, which are scaled to unit length."""

    means: Tensor  # [classes, features]
    counts: Tensor  # [classes]
    covariance: Tensor  # [features, features], pooled within the classes
    sample: FeatureSet

    @classmethod
    def of(cls, features: FeatureSet, n_classes: int) -> "Sources":
        groups = np.arange(len(features)) if features.groups is None else features.groups
        features = replace(features, x=features.unit, groups=groups, paths=())
        sample = features[even_order(features.y.numpy(), features.domains)[:SAMPLE_SIZE]]
        sample = replace(sample, x=sample.x.half().float())  # as it is stored
        return cls(*class_moments(features.x, features.y, n_classes), sample)


@dataclass(frozen=True)
class Statistics:
    """The first two parts sum up several images each. The others describe single images."""

    familiar: Familiar | None = None
    held_out: Tensor | None = None  # for each cell: its number, right answers and held-out images
    sources: Sources | None = None
    seen: tuple[Rows, Indices] | None = None  # the sketch and label of each image that it learned

    @classmethod
    def of(cls, features: FeatureSet, sketches: Rows, n: int, blanks: Tensor) -> "Statistics":
        """Summarise the features of `n` classes. The copies of an image count once."""
        sources = Sources.of(features[distinct(sketches)], n)
        has_enough = len(sources.sample) >= FEWEST
        return cls(Familiar.of(sources.sample, blanks) if has_enough else None, None, sources)

    def tensors(self) -> dict[str, Tensor]:
        """Return all but `seen`."""
        found = {"held_out": self.held_out, **(self.familiar.state_dict() if self.familiar else {})}
        if own := self.sources:
            found |= vars(own) | {"sample": own.sample.x.half()}
            found |= {f"sample_{n}": torch.tensor(getattr(own.sample, n)) for n in _COLUMNS}
        return {name: t.contiguous() for name, t in found.items() if t is not None}

    @classmethod
    def from_tensors(cls, tensors: dict[str, Tensor]) -> "Statistics":
        familiar = sources = None
        if "centres" in tensors:
            familiar = Familiar(*(tensors[name] for name in Familiar.names))
        if "sample" in tensors:
            labels, domains, groups = (tensors[f"sample_{name}"].numpy() for name in _COLUMNS)
            both = FeatureSet(tensors["sample"].float(), labels, domains, groups)
            moments = tensors["means"], tensors["counts"], tensors["covariance"]
            sources = Sources(*moments, sample := both[domains >= 0])
            if not familiar and len(sample) >= FEWEST:  # earlier releases stored only the sample
                blanks = tensors.get("blanks", sample.x[:0])
                familiar = Familiar.of(sample, blanks).with_site(both[domains < 0])
        return cls(familiar, tensors.get("held_out"), sources)


def tally(labels: Indices, domains: Indices, is_right: Rows) -> Tensor:
    """Return `Statistics.held_out` for these held-out images."""
    cells, members = np.unique(cells_of(labels, domains), return_inverse=True)
    return torch.tensor(np.c_[cells, np.bincount(members, is_right), np.bincount(members)])
