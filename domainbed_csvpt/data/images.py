"""Turns images into the pixels that training, evaluation and the search for copies read."""

import math
from typing import Any, NamedTuple

import numpy as np
import torch
from PIL import Image
from torch import Tensor

from ..config import IMAGENET_MEAN, IMAGENET_STD
from .augment import CROP_AREA
from .deep import LEVELS


class Plane(NamedTuple):
    """An image, resized to a square with no crop. DomainBed evaluates with the bilinear filter."""

    side: int
    filter: int = Image.Resampling.BILINEAR.value

    @property
    def row(self) -> np.dtype:
        """The pixels, the file's width and height, and its `LEVELS`, or zeros if it has 8 bits."""
        shape = self.side, self.side, 3
        return np.dtype([("pixels", "u1", shape), ("extent", "<i4", 2), ("levels", "<f4", 3)])

    def of(self, image: Image.Image) -> Any:
        pixels = np.asarray(image.resize((self.side, self.side), self.filter)) if self.side else 0
        return np.array((pixels, image.size, image.info.get(LEVELS) or 0), self.row)


FACTS, THUMBNAIL = Plane(0), Plane(48)


def large_plane(size: int) -> Plane:
    """Return what random crops are cut from. The smallest square crop is not magnified."""
    return Plane(math.ceil(size / math.sqrt(CROP_AREA[0])), Image.Resampling.LANCZOS.value)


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
