"""Describes what a model has seen by centres, each the mean feature of several images.

No image can be told from them, so they may be exported.
"""

from dataclasses import replace
from typing import Any

import numpy as np
import torch
from scipy.cluster.hierarchy import to_tree, ward
from scipy.optimize import nnls
from torch import Tensor, nn
from torch.nn import functional as F

from ..data.splits import Indices, fifths
from .heads import class_moments
from .sets import FeatureSet

FEWEST = 5  # images in a centre
FLAGGED_SHARE = 0.05  # of fresh images from where the centres' own came
DOMAINS = 2**20  # a cell's number is its class times this, plus its domain
_MIXED, _SITE = -1, -2  # the cells of small classes together, and of a site
_FAR_SHARE = 0.2  # of unfamiliar images. Clearly more than this is drift.
_DRIFT = 0.005  # the least squared shift that counts, as a share of the variance around the centres


class Familiar(nn.Module):
    """Scores features by their cosine distance from the nearest centre. Above 1 is unfamiliar.

    The sources and each site have their own centres and scale, so a site makes nothing unfamiliar.
    A backbone may put a blank frame near real images, such as sketches. So an image is also
    unfamiliar if it is much nearer to a blank frame than to any centre.
    """

    threshold = 1.0
    names = ("centres", "sizes", "scales", "cells", "blanks")
    centres: Tensor
    sizes: Tensor  # each centre's number of images
    scales: Tensor
    cells: Tensor  # the number of each centre's class and domain, or `_SITE`
    blanks: Tensor  # [frames, features]

    def __init__(self, *tensors: Tensor) -> None:
        super().__init__()
        for name, tensor in zip(self.names, tensors, strict=True):
            self.register_buffer(name, tensor)

    @classmethod
    def of(cls, features: FeatureSet, blanks: Tensor) -> "Familiar":
        """`features` has no copies. The scale comes from images that are held out in turn."""
        (centres, sizes, cells), x = _centres(features), features.unit
        folds = fifths(features.y.numpy(), features.domains, features.groups)
        folds = folds if folds.any() else np.arange(len(x)) % 2
        held = (folds == fold for fold in np.unique(folds))
        found = [_distances(x[own], _centres(features[~own])[0]).amin(1) for own in held]
        scale = torch.cat(found).quantile(1 - FLAGGED_SHARE, interpolation="higher").clamp(min=1e-6)
        return cls(centres, sizes, scale.repeat(len(centres)), cells, blanks)

    def with_site(self, site: FeatureSet) -> "Familiar":
        if len(site) < FEWEST:
            return self
        new = Familiar.of(replace(site, labels=np.zeros_like(site.domains)), self.blanks)
        new.cells.fill_(_SITE)
        joined = (torch.cat([getattr(self, n), getattr(new, n)]) for n in self.names[:-1])
        return Familiar(*joined, self.blanks)

    def forward(self, features: Tensor) -> Tensor:
        distances = _distances(x := F.normalize(features, dim=1), self.centres)
        score = (distances / self.scales).amin(1)
        if not self.blanks.shape[0]:
            return score
        from_blank = (2 * _distances(x, self.blanks).amin(1)).clamp(min=1e-3)
        return torch.maximum(score, distances.amin(1) / from_blank)

    def compare(self, features: Tensor) -> tuple[dict[int, float], bool]:
        """Return the source cells' shares that come nearest to a site, and whether it has drifted.

        So a site has not drifted merely because it has few of the classes, or is like one domain.
        """
        kept = (getattr(self, name)[self.cells != _SITE] for name in self.names[:-1])
        own, x = Familiar(*kept, self.blanks), F.normalize(features, dim=1)
        cells, numbers = own.cells.unique(return_inverse=True)
        members = F.one_hot(numbers).T * own.sizes.float()
        means = members @ own.centres / (sizes := members.sum(1))[:, None]
        offsets = (means - x.mean(0)).T.double().numpy()
        system = np.vstack([offsets, np.ones(len(means))])  # the last row makes them sum to about 1
        shares = nnls(system, np.eye(len(system))[-1], maxiter=30 * len(means))[0]
        shares /= shares.sum()
        covariance = (x - means[torch.cdist(x, means).argmin(1)]).T.cov()
        by_chance = 1 / len(x) + shares**2 @ (1 / sizes.numpy())
        variance = float(covariance.trace())
        # By chance, the squared shift goes with the variance, and its deviation with the norm.
        limit = _DRIFT * variance + by_chance * (variance + 3 * float(covariance.norm())) + 1e-10
        is_far = (own(x) > self.threshold).float().mean() > _FAR_SHARE + len(x) ** -0.5
        drifted = bool(is_far or np.square(offsets @ shares).sum() > limit)
        return dict(zip(cells.tolist(), shares.tolist(), strict=True)), drifted


def cells_of(labels: Indices, domains: Indices) -> Indices:
    return labels * DOMAINS + domains


def _distances(x: Tensor, centres: Tensor) -> Tensor:
    return 1 - x @ F.normalize(centres, dim=1).T


def _centres(features: FeatureSet) -> tuple[Tensor, Tensor, Tensor]:
    """Split each cell by Ward's method, as long as both parts keep enough groups of images."""
    x, y, cells = features.unit, features.y.numpy(), cells_of(features.y.numpy(), features.domains)
    groups = np.arange(len(y)) if features.groups is None else features.groups

    def has_enough(images: Any) -> bool:
        return len(set(groups[images].tolist())) >= FEWEST

    # A small cell joins its class's other small ones, then those of all classes, then any cell.
    for wider in (cells_of(y, np.array(DOMAINS - 1)), _MIXED, None):
        is_small = np.isin(cells, [c for c in np.unique(cells) if not has_enough(cells == c)])
        cells = np.where(is_small, cells.max() if wider is None else wider, cells)
    parts, labels = np.zeros(len(y), np.int64), list[int]()
    for kind in np.unique(cells):
        own = np.flatnonzero(cells == kind)
        own = own.repeat(2) if len(own) == 1 else own
        nodes = [to_tree(ward(torch.pdist(x[own]).double().numpy()))]
        for node in nodes:
            halves = [node.left, node.right]
            if all(has_enough(own[half.pre_order()]) for half in halves):
                nodes += halves
            else:
                parts[own[node.pre_order()]] = len(labels)
                labels.append(kind)
    centres, sizes, _ = class_moments(x, torch.from_numpy(parts), len(labels))
    return centres, sizes, torch.tensor(labels)
