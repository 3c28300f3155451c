"""Finds images that are not independent evidence: copies, near copies and members of a group.

Images are numbered through all the domains, in order. A set of pairs has the shape [pairs, 2].
"""

import math
from collections.abc import Iterator, Sequence
from concurrent.futures import ThreadPoolExecutor
from itertools import product

import numpy as np
import torch
from numpy.typing import NDArray
from scipy.sparse import coo_array
from scipy.sparse.csgraph import connected_components
from torch import Tensor
from torch.nn import functional as F

from ..files import file_digest
from ..hardware import usable_cores
from .decoding import open_image
from .domains import Domain
from .images import plain_pixels
from .splits import Indices

_NEIGHBOURS = 32
_SIDE, _COARSE = 48, 12  # of a thumbnail, and of one in which a small shift changes little
_BATCH = 64
# A distance is one minus a correlation. Simple drawings lie close together and photographs far
# apart, so a pair's distance is compared with the distance to the image's furthest neighbour.
_SHARE_OF_FURTHEST = 0.4
_ALWAYS_NEAR = 0.08
# Scaling or compressing a drawing changes its features much, and its thumbnail not at all.
_SAME_THUMBNAIL, _RELATED_FEATURES = 0.003, 0.6

_CENTRE = 0.7  # the share of each side that is compared, which a light crop or turn keeps
_ALIGNED = 2  # how many of an image's neighbours are aligned with it
# The least correlations of two copies: before aligning, and then of their detail and colours.
_WORTH_ALIGNING, _SAME_DETAIL, _SAME_COLOURS = 0.8, 0.92, 0.95
_MOST_COPIES = 32  # more images than this that all align are plain shapes, and not copies


def near_copies(domains: Sequence[Domain], features: Tensor) -> Indices:
    """Return the pairs that are equal, resized, mirrored, turned or lightly cropped copies."""
    x = F.normalize(features.float(), dim=1)
    x = F.normalize(x - x.mean(0), dim=1)
    digests, thumbnails = _read(domains)
    coarse = torch.cat([F.adaptive_avg_pool2d(t.float(), _COARSE) for t in thumbnails.split(512)])
    patterns, colours = _unit(coarse - coarse.mean((2, 3), keepdim=True)), _unit(coarse)
    grey = _unit(coarse.mean(1))
    near, transformed = [_with_first_equal(digests)], [np.zeros((0, 2), np.int64)]
    count = min(_NEIGHBOURS, len(x) // 2)
    for rows in torch.arange(len(x)).split(_BATCH) if count else ():
        by_features, others = _nearest(x[rows] @ x.T, rows, count)
        alike = [torch.einsum("rp,rnp->rn", t[rows], t[others]) for t in (patterns, colours)]
        by_pixels = 1 - torch.minimum(*alike)
        limit = (_SHARE_OF_FURTHEST * by_features[:, -1:]).clamp(min=_ALWAYS_NEAR)
        is_near = by_features + by_pixels <= limit
        is_near |= (by_pixels <= _SAME_THUMBNAIL) & (by_features <= _RELATED_FEATURES)
        near.append(torch.stack([rows[is_near.nonzero()[:, 0]], others[is_near]], dim=1).numpy())
        # A turn can change the features much, so the thumbnails propose neighbours as well.
        turned = _symmetries(grey[rows].view(-1, _COARSE, _COARSE)).flatten(2)
        more = _nearest((turned @ grey.T).amax(1), rows, min(count, 4))[1]
        transformed.append(_aligned_pairs(thumbnails, rows, torch.cat([others, more], dim=1)))
    clusters = clusters_of(len(x), pairs := np.concatenate(transformed))
    is_few = np.bincount(clusters)[clusters[pairs[:, 0]]] <= _MOST_COPIES
    return np.concatenate([*near, pairs[is_few]])


def group_mates(domains: Sequence[Domain]) -> Indices:
    """Return pairs that link the images of each group of a CSV file."""
    return _with_first_equal([d.groups.get(path) for d in domains for path in d.paths])


def clusters_of(count: int, *pairs: Indices) -> Indices:
    """Return a number for each image. Images that the pairs link have the same number."""
    first, second = np.concatenate(pairs).astype(np.int32).T  # SciPy 1.11 misreads 64 bits
    links = coo_array((np.ones(len(first)), (first, second)), shape=(count, count))
    return connected_components(links.tocsr(), directed=False)[1].astype(np.int64)


def members_of(clusters: Indices) -> Iterator[Indices]:
    """Yield the images of each cluster that has more than one."""
    order = clusters.argsort(kind="stable")
    parts = np.split(order, np.flatnonzero(np.diff(clusters[order])) + 1)
    return (part for part in parts if len(part) > 1)


def _with_first_equal(keys: Sequence[object]) -> Indices:
    firsts: dict[object, int] = {}
    pairs = [(firsts.setdefault(key, i), i) for i, key in enumerate(keys) if key is not None]
    return np.array([pair for pair in pairs if pair[0] != pair[1]], np.int64).reshape(-1, 2)


def _read(domains: Sequence[Domain]) -> tuple[Sequence[bytes], Tensor]:
    """Return each file's digest, and its thumbnail as bytes, [images, 3, side, side]."""

    def read(domain: Domain, path: str) -> tuple[bytes, NDArray[np.uint8]]:
        image = open_image(path, domain.as_domainbed, domain.bit_depth, glance=True)
        return file_digest(path), plain_pixels(image, _SIDE)

    with ThreadPoolExecutor(usable_cores()) as pool:
        rows = [row for d in domains for row in pool.map(read, [d] * len(d.paths), d.paths)]
    digests, pixels = zip(*rows, strict=True)
    return digests, torch.from_numpy(np.stack(pixels)).permute(0, 3, 1, 2)


def _unit(images: Tensor, start: int = 1) -> Tensor:
    """Flatten from the axis `start`, and scale so that a dot product is a correlation."""
    flat = images.flatten(start)
    return F.normalize(flat - flat.mean(-1, keepdim=True), dim=-1, eps=1e-2)


def _nearest(similarities: Tensor, rows: Tensor, count: int) -> tuple[Tensor, Tensor]:
    """Return the distances and the numbers of each row's nearest other images."""
    closest, others = similarities.scatter(1, rows[:, None], -2).topk(count)
    return 1 - closest, others


def _symmetries(images: Tensor) -> Tensor:
    """Return the eight mirror images and quarter turns of each square, along a new axis 1."""
    sides = images, images.flip(-1)
    return torch.stack([side.rot90(k, (-2, -1)) for side in sides for k in range(4)], dim=1)


def _centres(images: Tensor, maps: Tensor, side: int) -> Tensor:
    """Return the centre of each image under its affine map. `maps` is [images, 2, 3]."""
    grid = F.affine_grid(_CENTRE * maps, [len(maps), 1, side, side], align_corners=False)
    return F.grid_sample(images, grid, padding_mode="border", align_corners=False)


def _blurred(images: Tensor, width: int) -> Tensor:
    """Return the means over boxes. Two matrix products are much faster than pooling on a CPU."""
    places = torch.arange(images.shape[-1])
    means = F.normalize(((places[:, None] - places).abs() <= width // 2).float(), p=1)
    return means @ images @ means.T


def _starting_maps() -> Tensor:
    """Return affine maps that cover small turns, zooms and shifts. The first changes nothing."""
    angles, zooms, shifts = (0, -0.15, 0.15, -0.3, 0.3), (1, 0.83, 1.2), (0, -0.15, 0.15)
    return torch.tensor(
        [
            [[z * math.cos(a), -z * math.sin(a), u], [z * math.sin(a), z * math.cos(a), v]]
            for a, z, u, v in product(angles, zooms, shifts, shifts)
        ]
    )


def _aligned_pairs(thumbnails: Tensor, rows: Tensor, others: Tensor) -> Indices:
    """Return the pairs of a row and one of its `others` that show the same detail once aligned.

    A coarse search finds the most promising neighbours, each with a symmetry and an affine map.
    """
    maps, own = _starting_maps(), thumbnails[rows].float()
    distinct, places = others.unique(return_inverse=True)
    smooth = _blurred(thumbnails[distinct].float().mean(1, keepdim=True), 3)
    targets = _centres(smooth, maps[:1].expand(len(smooth), 2, 3), _COARSE)[:, 0]
    targets = _unit(_symmetries(targets), 2)[places]
    views = _centres(_blurred(own.mean(1), 3).expand(len(maps), -1, -1, -1), maps, _COARSE)
    scores, best = torch.einsum("rnsp,mrp->rnsm", targets, _unit(views, 2)).flatten(2).max(2)
    is_repeat = (others[:, :, None] == others[:, None]).tril(-1).any(2)
    scores, chosen = scores.masked_fill(is_repeat, -2).topk(_ALIGNED)
    firsts, ranks = (scores >= _WORTH_ALIGNING).nonzero().T
    seconds, best = (values[firsts, chosen[firsts, ranks]] for values in (others, best))
    pairs = torch.stack([rows[firsts], seconds], dim=1)
    if len(pairs):
        turned = _symmetries(thumbnails[seconds])[range(len(best)), best // len(maps)].float()
        pairs = pairs[_same_detail(own[firsts], turned, maps[best % len(maps)])]
    return pairs.numpy()


def _same_detail(first: Tensor, second: Tensor, maps: Tensor) -> Tensor:
    """Refine each map by Lucas and Kanade's method, and say which pairs then match."""
    side, identity = round(_CENTRE * _SIDE), torch.eye(3).expand(len(maps), 3, 3)
    second = _centres(second, identity[:, :2], side)
    grid = F.affine_grid(identity[:1, :2], [1, 1, side, side], align_corners=False).view(-1, 2)
    points = F.pad(grid, (0, 1), value=1)
    grey = first.mean(1, keepdim=True)
    for width in (5, 5, 3, 3, 1, 1):
        moved, fixed = (
            _unit(_blurred(image, width))
            for image in (_centres(grey, maps, side), second.mean(1, keepdim=True))
        )
        down, across = torch.gradient(moved.view(-1, side, side), spacing=2 / side, dim=(1, 2))
        slopes = torch.cat([g.flatten(1)[..., None] * points for g in (across, down)], dim=2)
        normal = slopes.mT @ slopes + 1e-2 * torch.eye(6)
        step = torch.linalg.solve(normal, slopes.mT @ (fixed - moved)[..., None]).view(-1, 2, 3)
        maps = maps + maps[:, :, :2] @ step
    pair = _centres(first, maps, side), second
    one, other = (_unit(_blurred(image, 3) - _blurred(image, 7)) for image in pair)
    colours = (_unit(pair[0]) * _unit(pair[1])).sum(1)
    return ((one * other).sum(1) >= _SAME_DETAIL) & (colours >= _SAME_COLOURS)
