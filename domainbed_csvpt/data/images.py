"""Turns image files into the pixels that training and evaluation read."""

import math
from collections.abc import Sequence

import numpy as np
import torch
from numpy.typing import NDArray
from PIL import Image
from torch import Tensor

from ..config import IMAGENET_MEAN, IMAGENET_STD
from .augment import CROP_AREA
from .decoding import open_image
from .domains import Domain


def row_type(size: int) -> np.dtype:
    """Return the NumPy type of one decoded image.

    `plain` is what evaluation sees. `large` is what random crops are cut from: large enough
    that the smallest square crop is not magnified. `extent` is the file's width and height.
    The cache fills `checksums`, with one for each of those three.
    """
    large = math.ceil(size / math.sqrt(CROP_AREA[0]))
    planes = [("plain", "u1", (size, size, 3)), ("large", "u1", (large, large, 3))]
    return np.dtype([*planes, ("extent", "<i4", 2), ("checksums", "<u4", 3)])


def plain_pixels(image: Image.Image, size: int) -> NDArray[np.uint8]:
    """Resize to a square with the bilinear filter and no crop, as DomainBed evaluates."""
    return np.asarray(image.resize((size, size), Image.Resampling.BILINEAR))


def decode(
    path: str,
    size: int,
    domain: Domain,
    planes: Sequence[str] = ("plain", "large"),
    content: bytes | None = None,
) -> NDArray[np.void]:
    """Return an image as a `row_type`. `content` is the file's bytes, if they are read already."""
    image = open_image(path, domain.as_domainbed, domain.bit_depth, content=content)
    row = np.zeros((), row_type(size))
    if "plain" in planes:
        row["plain"] = plain_pixels(image, size)
    if "large" in planes:
        row["large"] = image.resize(row["large"].shape[:2], Image.Resampling.LANCZOS)
    row["extent"] = image.size
    return row


def to_floats(pixels: Tensor) -> Tensor:
    """Convert bytes of shape [B, H, W, 3] to values from 0 to 1 of shape [B, 3, H, W]."""
    return pixels.permute(0, 3, 1, 2).contiguous() / 255


def as_rgb(images: Tensor) -> Tensor:
    """Return [B, 3, H, W] images. Grey is repeated, and two channels are red and green."""
    if images.shape[1] == 2:
        return torch.cat([images, torch.zeros_like(images[:, :1])], dim=1)
    return images.expand(-1, 3, -1, -1) if images.shape[1] == 1 else images


def normalise(images: Tensor) -> Tensor:
    """Normalise by ImageNet's mean and deviation, as DomainBed does for its algorithms."""
    # Channel by channel, because making a tensor of the constants would wait for the device.
    channels = zip(images.unbind(1), IMAGENET_MEAN, IMAGENET_STD, strict=True)
    return torch.stack([(channel - mean) / std for channel, mean, std in channels], dim=1)
