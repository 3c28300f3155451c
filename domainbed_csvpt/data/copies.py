"""Which images are no independent evidence: copies, near copies, and the members of a group."""

from collections.abc import Iterator, Sequence
from concurrent.futures import ThreadPoolExecutor

import numpy as np
import torch
from numpy.typing import NDArray
from scipy.sparse import coo_array
from scipy.sparse.csgraph import connected_components
from torch import Tensor
from torch.nn import functional as F

from ..hardware import usable_cores
from .cache import ImageCache
from .decoding import open_image
from .domains import Domain
from .images import plain_pixels
from .splits import Indices

_NEIGHBOURS = 32
_SIDE = 12  # of a thumbnail, in which a shift by a few per cent is little
_MOST_CELLS = 2**24  # in memory at a time
# Distances are one less a correlation. Simple drawings lie close together and photographs far
# apart, so a pair's two distances are set against that to the image's furthest neighbour.
_SHARE_OF_FURTHEST = 0.4
_ALWAYS_NEAR = 0.08
# Scaling or compressing a drawing moves its features far, and its thumbnail not at all.
_SAME_THUMBNAIL, _RELATED_FEATURES = 0.003, 0.6


def near_copies(domains: Sequence[Domain], features: Tensor) -> Indices:
    """Pairs, [n, 2], of the domains' images counted through. Features propose, pixels confirm."""
    x = F.normalize(features.float(), dim=1)
    x = F.normalize(x - x.mean(0), dim=1)
    digests = np.concatenate([ImageCache.from_environment().digests(d) for d in domains])
    pairs = [_with_first_equal(digests.tolist())]
    count, thumbnails = min(_NEIGHBOURS, len(x) // 2), _thumbnails(domains)
    cells = max(len(x), count * thumbnails[0].numel())
    for rows in torch.arange(len(x)).split(max(_MOST_CELLS // cells, 1)) if count else ():
        similar = x[rows] @ x.T
        similar[torch.arange(len(rows)), rows] = -2
        closest, others = similar.topk(count)
        by_features = 1 - closest
        by_pixels = 1 - torch.einsum("rvp,rnvp->rnv", thumbnails[rows], thumbnails[others]).amin(2)
        limit = (_SHARE_OF_FURTHEST * by_features[:, -1:]).clamp(min=_ALWAYS_NEAR)
        near = by_features + by_pixels <= limit
        near |= (by_pixels <= _SAME_THUMBNAIL) & (by_features <= _RELATED_FEATURES)
        pairs.append(torch.stack([rows[near.nonzero()[:, 0]], others[near]], dim=1).numpy())
    return np.concatenate(pairs)


def group_mates(domains: Sequence[Domain]) -> Indices:
    """Pairs as well, from a CSV file's groups."""
    return _with_first_equal([d.groups.get(path) for d in domains for path in d.paths])


def clusters_of(count: int, *pairs: Indices) -> Indices:
    """A number for each image, which is the same for those that pairs link."""
    first, second = np.concatenate(pairs).astype(np.int32).T  # SciPy 1.11 misreads 64 bits
    links = coo_array((np.ones(len(first)), (first, second)), shape=(count, count))
    return connected_components(links.tocsr(), directed=False)[1].astype(np.int64)


def members_of(clusters: Indices) -> Iterator[Indices]:
    """The images of each cluster that has several."""
    order = clusters.argsort(kind="stable")
    parts = np.split(order, np.flatnonzero(np.diff(clusters[order])) + 1)
    return (part for part in parts if len(part) > 1)


def _with_first_equal(keys: Sequence[object]) -> Indices:
    firsts: dict[object, int] = {}
    pairs = [(firsts.setdefault(key, i), i) for i, key in enumerate(keys) if key is not None]
    return np.array([pair for pair in pairs if pair[0] != pair[1]], np.int64).reshape(-1, 2)


def _thumbnails(domains: Sequence[Domain]) -> Tensor:
    """[images, 2, pixels], of unit length: one for the pattern, and one that keeps the colour."""

    def read(domain: Domain, path: str) -> NDArray[np.uint8]:
        image = open_image(path, domain.as_domainbed, domain.bit_depth, glance=True)
        return plain_pixels(image, _SIDE)

    with ThreadPoolExecutor(usable_cores()) as pool:
        rows = [row for d in domains for row in pool.map(read, [d] * len(d.paths), d.paths)]
    x = torch.from_numpy(np.stack(rows)).float()
    both = [x - x.mean(axes, keepdim=True) for axes in ((1, 2), (1, 2, 3))]
    return F.normalize(torch.stack(both, dim=1).flatten(2), dim=2)
