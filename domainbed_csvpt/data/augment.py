"""Applies DomainBed's augmentation to a whole batch, with separate random draws for each image.

The draws are made on the CPU. They are applied on the batch's device, without waiting for it.
"""

from collections.abc import Collection
from typing import NamedTuple

import numpy as np
import torch
from numpy.typing import NDArray
from torch import Tensor
from torch.nn import functional as F

from ..config import AUGMENTATIONS

CROP_AREA = (0.7, 1.0)
CROP_RATIO = (3 / 4, 4 / 3)
CROP_ATTEMPTS = 10
JITTER = 0.3
GRAY_CHANCE = 0.1
BRIGHTNESS, CONTRAST, SATURATION, HUE = range(4)


class Draws(NamedTuple):
    box: Tensor  # [B, 4]: left, top, width and height, as fractions of the image
    flip: Tensor  # [B]
    order: Tensor  # [B, 4]: the order of the colour changes
    factors: Tensor  # [B, 4]: for brightness, contrast and saturation, and the shift in hue
    gray: Tensor  # [B]


def draw(
    random: np.random.Generator, extents: NDArray[np.int32], kinds: Collection[str] = AUGMENTATIONS
) -> Draws:
    """Draw the random values for images whose widths and heights are `extents`, [B, 2].

    All values are drawn for any `kinds`, so that switching one kind off changes no other.
    """
    n = len(extents)
    jitter, boxes = random.uniform(-JITTER, JITTER, (n, 4)), _draw_boxes(random, extents)
    return Draws(
        box=torch.from_numpy(np.where("crop" in kinds, boxes, [0, 0, 1, 1])).float(),
        flip=torch.from_numpy((random.random(n) < 0.5) & ("flip" in kinds)),
        order=torch.from_numpy(random.random((n, 4)).argsort(axis=1)),
        factors=torch.from_numpy(jitter * ("colour" in kinds) + np.array([1, 1, 1, 0])).float(),
        gray=torch.from_numpy((random.random(n) < GRAY_CHANCE) & ("grey" in kinds)),
    )


def apply(images: Tensor, draws: Draws, size: int) -> Tensor:
    """Augment images with values from 0 to 1, and resize them to [B, 3, size, size]."""
    images = _crop(images, draws.box, draws.flip, size)
    # Hue is the costly change, so it is made once for all, between two rounds of the others.
    past_hue = (draws.order == HUE).cumsum(dim=1) > 0
    for slot in (0, 1, 2):
        images = _blend(images, torch.where(past_hue[:, slot], HUE, draws.order[:, slot]), draws)
    images = _shift_hue(images, _per_image(draws.factors[:, HUE]))
    for slot in (1, 2, 3):
        images = _blend(images, torch.where(past_hue[:, slot], draws.order[:, slot], HUE), draws)
    return torch.where(_per_image(draws.gray), _luminance(images), images)


def _draw_boxes(random: np.random.Generator, extents: NDArray[np.int32]) -> NDArray[np.float64]:
    """Draw crops as RandomResizedCrop does: the first attempt that fits, or a central crop."""
    shape = (len(extents), CROP_ATTEMPTS)
    area = extents.prod(axis=1, keepdims=True) * random.uniform(*CROP_AREA, shape)
    ratio = np.exp(random.uniform(np.log(CROP_RATIO[0]), np.log(CROP_RATIO[1]), shape))
    attempts = np.sqrt(np.stack([area * ratio, area / ratio], axis=2)).round()
    fits = ((attempts > 0) & (attempts <= extents[:, None])).all(axis=2)
    found = fits.any(axis=1, keepdims=True)
    central = np.minimum(extents, (extents[:, ::-1] * CROP_RATIO[1]).round())
    sides = np.where(found, attempts[np.arange(len(extents)), fits.argmax(axis=1)], central)
    slack = (extents - sides).astype(np.int64)
    corners = np.where(found, random.integers(slack + 1), slack // 2)
    return np.concatenate([corners / extents, sides / extents], axis=1)


def _crop(images: Tensor, box: Tensor, flip: Tensor, size: int) -> Tensor:
    left, top, width, height = (side[:, None] for side in box.unbind(1))
    centres = (torch.arange(size, device=images.device) + 0.5) / size
    across = left + width * torch.where(flip[:, None], 1 - centres, centres)
    down = top + height * centres
    grid = torch.stack(torch.broadcast_tensors(across[:, None], down[:, :, None]), dim=3)
    # Clamped by hand, because MPS lacks the "border" padding mode.
    edge = 1 - 1 / images.shape[-1]
    return F.grid_sample(images, (2 * grid - 1).clamp(-edge, edge), align_corners=False)


def _blend(images: Tensor, change: Tensor, draws: Draws) -> Tensor:
    """Change each image's brightness, contrast or saturation. HUE leaves an image as it is."""
    factor = _per_image(
        torch.where(change == HUE, 1.0, draws.factors.gather(1, change[:, None])[:, 0])
    )
    gray = _luminance(images)
    mean = gray.mean(dim=(2, 3), keepdim=True)
    towards = gray * _per_image(change == SATURATION) + mean * _per_image(change == CONTRAST)
    return torch.addcmul(towards * (1 - factor), images, factor).clamp_(0, 1)


def _shift_hue(images: Tensor, shift: Tensor) -> Tensor:
    red, green, blue = images.split(1, dim=1)
    value = images.amax(dim=1, keepdim=True)
    chroma = value - images.amin(dim=1, keepdim=True)
    not_red = torch.where(value == green, blue - red + 2 * chroma, red - green + 4 * chroma)
    sixths = torch.where(value == red, green - blue, not_red) / chroma.clamp(min=1e-12) + 6 * shift
    phase = torch.cat([sixths + 5, sixths + 3, sixths + 1], dim=1).remainder_(6)
    return value - chroma * torch.minimum(phase, 4 - phase).clamp_(0, 1)


def _luminance(images: Tensor) -> Tensor:
    red, green, blue = images.split(1, dim=1)
    return (0.299 * red).add_(green, alpha=0.587).add_(blue, alpha=0.114)


def _per_image(values: Tensor) -> Tensor:
    return values[:, None, None, None]
