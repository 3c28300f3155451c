"""Finds images that are not independent evidence: copies, near copies and members of a group.

It reads pixels alone, so every command finds the same copies. Images are numbered through all the
domains, in order. A set of pairs has the shape [pairs, 2].
"""

import math
from collections import defaultdict
from collections.abc import Iterator, Sequence
from functools import partial
from itertools import product
from typing import Any

import numpy as np
import torch
from scipy.fft import dctn
from scipy.sparse import coo_array
from scipy.sparse.csgraph import connected_components
from scipy.spatial import KDTree
from torch import Tensor
from torch.nn import functional as F

from ..hardware import usable_cores
from .cache import ImageCache
from .domains import Domain
from .images import THUMBNAIL
from .splits import Indices
from .store import Rows

_NEIGHBOURS, _BATCH = 12, 128
_SIDE, _SKETCH, _COARSE = THUMBNAIL.side, 16, 12  # the sides of three ever smaller pictures
# Simple drawings lie close together and photographs far apart. So two sketches show one picture if
# no grey level differs by more than the first limit, or by the second where the others lie far off.
_ALWAYS_SAME, _MOST_DIFFERENCE, _SHARE_OF_FURTHEST = 4, 24, 0.35
_FAINT_PATTERN, _SAME_PATTERN = 0.6, 0.9  # the least correlation that goes with each limit
_BLANK = 8  # the spread of a blank frame's values

_CENTRE = 0.7  # the share of each side that is compared, which a light crop or turn keeps
_ALIGNED = 2  # how many of an image's neighbours are aligned with it
# The least correlations of two copies: before aligning, and then of their detail and colours.
_WORTH_ALIGNING, _SAME_DETAIL, _SAME_COLOURS = 0.8, 0.92, 0.95
# More images than this are plain shapes if they all align, or parts with small defects if they are
# the same but for their labels.
_MOST_COPIES = 32


def sketches_of(thumbnails: Rows) -> Rows:
    """Return [images, 16, 16, 3] bytes, which are enough to know a picture again."""
    cells = thumbnails.reshape(-1, *[_SKETCH, _SIDE // _SKETCH] * 2, 3)
    return (cells.sum((2, 4), np.uint16) // (_SIDE // _SKETCH) ** 2).astype(np.uint8)


def is_blank(sketches: Rows) -> Rows:
    return np.ptp(sketches, axis=(1, 2, 3)) <= _BLANK


def clusters_in(
    pictures: Rows, labels: Indices | None = None, groups: Sequence[object] = ()
) -> Indices:
    """Number the images, so that the copies of a picture and the members of a group share a number.

    Sketches give the copies that were saved again or resized and, where the `labels` are equal,
    mirrored or turned by quarters. Thumbnails also give light crops and turns, and burst shots.
    """
    sketches = sketches_of(pictures) if pictures.shape[1] == _SIDE else pictures
    labels = np.zeros(len(pictures), np.int64) if labels is None else labels
    equal = with_first_equal([sketch.tobytes() for sketch in sketches])
    kept = np.setdiff1d(np.arange(len(sketches)), equal[:, 1])
    same, near = [equal[:0]], [equal[:0]]
    for rows, others in _candidates(sketches[kept], pictures is not sketches):
        rows, others = kept[rows], kept[others]
        if pictures is not sketches:
            near.append(_aligned_pairs(pictures, rows, others))
        others = others[:, : _NEIGHBOURS + 1]
        is_same, is_turned = _compare(_planes(sketches[rows]), _planes(sketches[others]))
        found, ranks = (is_same & (~is_turned | (labels[rows, None] == labels[others]))).nonzero()
        same.append(np.c_[rows[found], others[found, ranks]])
    links, aligned = [equal, with_first_equal(groups)], np.concatenate(near)
    aligned = aligned[labels[aligned[:, 0]] == labels[aligned[:, 1]]]
    for pairs in (np.concatenate(same), aligned):
        own = (clusters := _linked(len(pictures), pairs))[pairs[:, 0]]
        is_mixed = np.isin(own, own[labels[pairs[:, 0]] != labels[pairs[:, 1]]])
        is_many = np.bincount(clusters)[own] > _MOST_COPIES
        links.append(pairs[~(is_many & (is_mixed | (pairs is aligned)))])
    return _linked(len(pictures), *links)


def distinct(sketches: Rows) -> Indices:
    """Return the first image of each picture, in their order."""
    return np.sort(np.unique(clusters_in(sketches), return_index=True)[1])


def groups_of(domains: Sequence[Domain]) -> list[str | None]:
    return [domain.groups.get(path) for domain in domains for path in domain.paths]


def members_of(clusters: Indices) -> Iterator[Indices]:
    """Yield the images of each cluster that has more than one."""
    order = clusters.argsort(kind="stable")
    parts = np.split(order, np.flatnonzero(np.diff(clusters[order])) + 1)
    return (part for part in parts if len(part) > 1)


def files_in_two_domains(domains: Sequence[Domain]) -> list[list[tuple[int, str]]]:
    """Return groups of files with the same bytes. A file is its domain's number and its path."""
    cache, by_content = ImageCache.from_environment(), defaultdict(list)
    for number, domain in enumerate(domains):
        for path, digest in zip(domain.paths, cache.digests(domain).tolist(), strict=True):
            by_content[digest].append((number, path))
    return [files for files in by_content.values() if files[0][0] != files[-1][0]]


def with_first_equal(keys: Sequence[object]) -> Indices:
    """Pair each key with the first that equals it. None equals nothing."""
    firsts: dict[object, int] = {}
    pairs = [(firsts.setdefault(key, i), i) for i, key in enumerate(keys) if key is not None]
    return np.array([pair for pair in pairs if pair[0] != pair[1]], np.int64).reshape(-1, 2)


def _linked(count: int, *pairs: Indices) -> Indices:
    first, second = np.concatenate(pairs).astype(np.int32).T  # SciPy 1.11 misreads 64 bits
    links = coo_array((np.ones(len(first)), (first, second)), shape=(count, count))
    return connected_components(links.tocsr(), directed=False)[1].astype(np.int64)


def _candidates(sketches: Rows, changed: bool) -> Iterator[tuple[Indices, Indices]]:
    """Yield batches of images with their neighbours. Trees find those in near linear time."""
    if (count := len(sketches)) < 2:
        return
    batches, found = np.array_split(np.arange(count), math.ceil(count / _BATCH)), []
    ranks, whole = range(1, min(_NEIGHBOURS + 1, count) + 1), partial(_colours, 2)
    searches: list[Any] = [(_layout, _layout), (whole, whole), (whole, partial(_colours, 3))]
    for search in searches if changed else searches[:1]:
        points, asked = (np.vstack([f(1.0 * sketches[b]) for b in batches]) for f in search)
        nearest = KDTree(points).query(asked, ranks, eps=2, workers=usable_cores())[1]
        # An image is among its own nearest, or else a further one takes its place.
        found.append(np.where(nearest == np.arange(count)[:, None], nearest[:, -1:], nearest))
    others = np.hstack(found)
    yield from ((rows, others[rows]) for rows in batches)


def _layout(sketches: Rows) -> Rows:
    """Describe the coarse pattern and the mean colour, alike for mirrored and turned images."""
    waves = np.abs(dctn(sketches.mean(3), axes=(1, 2), norm="ortho")[:, :5, :5])
    waves = (waves + waves.transpose(0, 2, 1))[:, *np.triu_indices(5)][:, 1:]
    waves /= np.linalg.norm(waves, axis=1, keepdims=True) + _BLANK
    return np.hstack([waves, sketches.mean((1, 2)) / 510])


def _colours(margin: int, sketches: Rows) -> Rows:
    """Describe the middle's colours, which a light turn keeps. A wider margin finds crops."""
    middle = sketches[:, margin:-margin, margin:-margin].reshape(len(sketches), -1, 3)
    red, green, blue = middle.transpose(2, 0, 1)
    channels = np.sort([green, 3 * (red - green), 3 * (blue - green)], axis=2)
    return np.hstack([*channels[:, :, np.arange(1, 10, 2) * middle.shape[1] // 10]])


def _planes(pictures: Rows) -> Tensor:
    return torch.from_numpy(pictures).movedim(-1, -3).float()


def _compare(own: Tensor, others: Tensor) -> tuple[Rows, Rows]:
    """Say which of each sketch's neighbours are the same picture, and which had to be turned."""
    views = _symmetries(own)
    scores = _unit(others.mean(2), 2) @ _unit(views.mean(2), 2).mT
    best = (scores + 0.02 * (torch.arange(8) == 0)).argmax(2)  # a picture may be symmetric
    own = views[torch.arange(len(own))[:, None], best]
    greys = [sketch.mean(2, keepdim=True) for sketch in (own, others)]
    # Compression keeps the grey levels, and blurs the colours.
    tints = (own - greys[0] - others + greys[1]).unflatten(3, (4, 4)).unflatten(5, (4, 4))
    parts = greys[0] - greys[1], tints.mean((4, 6))
    largest = torch.maximum(*(part.flatten(2).abs().amax(2) for part in parts))
    alike = (_unit(greys[0], 2) * _unit(greys[1], 2)).sum(2)
    distances = (2 - 2 * alike).clamp(min=0).sqrt()
    stands_out = distances <= _SHARE_OF_FURTHEST * distances.amax(1, keepdim=True)
    is_same = (largest <= _ALWAYS_SAME) & (alike >= _FAINT_PATTERN)
    is_same |= (largest <= _MOST_DIFFERENCE) & (alike >= _SAME_PATTERN) & stands_out
    return is_same.numpy(), (best > 0).numpy()


def _unit(images: Tensor, start: int = 1) -> Tensor:
    """Flatten from the axis `start`, and scale so that a dot product is a correlation."""
    flat = images.flatten(start)
    return F.normalize(flat - flat.mean(-1, keepdim=True), dim=-1, eps=1e-2)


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
    a, z, u, v = torch.tensor([*product(angles, zooms, shifts, shifts)]).T
    return torch.stack([z * a.cos(), -z * a.sin(), u, z * a.sin(), z * a.cos(), v]).T.view(-1, 2, 3)


def _aligned_pairs(thumbnails: Rows, images: Indices, neighbours: Indices) -> Indices:
    """Return the pairs of an image and a neighbour that show the same detail once aligned.

    A coarse search finds the most promising neighbours, each with a symmetry and an affine map.
    """
    rows, others = torch.from_numpy(images), torch.from_numpy(neighbours)
    maps, own = _starting_maps(), _planes(thumbnails[images])
    compared, places = others.unique(return_inverse=True)
    smooth = _blurred(_planes(thumbnails[compared.numpy()]).mean(1, keepdim=True), 3)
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
        turned = _symmetries(_planes(thumbnails[seconds.numpy()]))
        turned = turned[range(len(best)), best // len(maps)]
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
