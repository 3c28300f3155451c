"""The features of some images, with what is known about each image."""

from collections.abc import Sequence
from dataclasses import dataclass

import numpy as np
import torch
from numpy.typing import NDArray
from torch import Tensor
from torch.nn import functional as F

from ..data.splits import Indices


@dataclass(frozen=True)
class FeatureSet:
    x: Tensor  # [images, features], on the CPU
    labels: Indices | None
    domains: Indices
    groups: Indices | None = None  # images with the same number stay in the same split
    paths: Sequence[str] = ()

    def __len__(self) -> int:
        return len(self.x)

    def __getitem__(self, images: Indices | NDArray[np.bool_] | slice) -> "FeatureSet":
        images = np.arange(len(self))[images]
        labels, groups = (None if a is None else a[images] for a in (self.labels, self.groups))
        paths = [self.paths[i] for i in images] if len(self.paths) else ()
        return FeatureSet(self.x[images], labels, self.domains[images], groups, paths)

    def __add__(self, other: "FeatureSet") -> "FeatureSet":
        """Join two sets. Their labels, domains and groups must be numbered in the same way."""
        labels, groups = (
            None if a is None or b is None else np.concatenate([a, b])
            for a, b in ((self.labels, other.labels), (self.groups, other.groups))
        )
        domains = np.concatenate([self.domains, other.domains])
        paths = [*self.paths, *other.paths] if len(self.paths) and len(other.paths) else ()
        return FeatureSet(torch.cat([self.x, other.x]), labels, domains, groups, paths)

    @property
    def unit(self) -> Tensor:
        """The features, scaled to unit length."""
        return F.normalize(self.x.float(), dim=1)

    @property
    def y(self) -> Tensor:
        """The labels, as a tensor."""
        assert self.labels is not None
        return torch.tensor(self.labels, dtype=torch.long)
