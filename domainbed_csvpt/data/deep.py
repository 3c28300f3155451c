"""Reads images of more than 8 bits, and finds the range of their values that is black to white."""

import math
from collections.abc import Sequence
from typing import Any, BinaryIO

import numpy as np
from PIL import Image

from ..errors import InputError

Range = Sequence[float] | None  # None is all of 16 bits or, for floats, 0 to 1
LEVELS = "csvpt_levels"  # in a deep image's `info`: its low value, its high value and its white
_ALPHA, _MIN_IS_WHITE, _RGB, _NO_DATA = (1, 2), 0, 2, "GDAL_NODATA"  # as TIFF has them
_OUTLIERS = 0.5  # percent at each end: of an image's values, and of the images


def read_tiff(file: BinaryIO, value_range: Range, most_pixels: int) -> Image.Image | None:
    """Return the first frame, or None if Pillow reads it as well, as it does plain 8-bit files."""
    import tifffile

    with tifffile.TiffFile(file) as tiff:
        page: Any = tiff.pages.first
        series = tiff.series[0]
        sizes = zip(series.axes, series.shape, strict=True)
        if (bands := math.prod(size for axis, size in sizes if axis in "SCEQ")) > 4:
            raise ValueError("it has more than four bands: save one or three of them")
        is_plain = page.dtype in (np.uint8, bool) and bands == page.samplesperpixel in (1, 3)
        if is_plain or page.photometric > _RGB:
            return None
        if page.imagewidth * page.imagelength > most_pixels:
            raise Image.DecompressionBombError
        source = series if series.axes in ("CYX", "QYX") else page
        values = source.asarray()
        values = values if source.axes.startswith("YX") else np.moveaxis(values, 0, -1)
        if _NO_DATA in page.tags and values.dtype != np.uint8:
            values = np.where(values == page.nodata, np.nan, values).astype(np.float32)
        has_alpha = any(kind in _ALPHA for kind in page.extrasamples)
        if values.shape[2:] == (2,) and not has_alpha:
            values = np.dstack([values, values[..., 0]])
        elif values.shape[2:] in ((2,), (4,)):
            # Programs tag an infrared band as alpha. A true one is mostly opaque where it is not 0.
            shown = values[..., -1][values[..., -1] > 0]
            if not has_alpha or 2 * (shown >= _white_of(values)).sum() < shown.size:
                values = values[..., :-1]
        image = from_values(values, value_range, page.photometric == _MIN_IS_WHITE)
        image.getexif()[274] = int(page.tags.valueof("Orientation", 1))
        return image


def from_values(values: np.ndarray, value_range: Range, negative: bool = False) -> Image.Image:
    """Return [height, width(, bands)] values in 8 bits. A second or a fourth band is alpha."""
    values, white, levels = np.atleast_3d(values), _white_of(values), None
    colours, alpha = np.split(values, [1 if values.shape[2] < 3 else 3], axis=2)
    if values.dtype not in (np.uint8, bool):
        step = math.isqrt(colours.size // 2**18) + 1
        if (known := (few := colours[::step, ::step])[np.isfinite(few)]).size:
            levels = [*np.percentile(known, [_OUTLIERS, 100 - _OUTLIERS]), white]
    low, high = _range_for(value_range, *levels[1:]) if levels else (0, white)
    scaled = np.nan_to_num((colours - np.float32(low)) * np.float32(255 / (high - low)))
    planes = np.dstack([255 - scaled if negative else scaled, alpha * np.float32(255 / white)])
    pixels = np.nan_to_num(planes).clip(0, 255).round().astype(np.uint8)
    image = Image.fromarray(pixels[..., 0] if pixels.shape[2] == 1 else pixels)
    image.info[LEVELS] = levels
    return image


def _white_of(values: np.ndarray) -> int:
    return 1 if values.dtype.kind in "fb" else 255 if values.dtype == np.uint8 else 2**16 - 1


def _range_for(value_range: Range, high: float, white: float) -> Sequence[float]:
    """Return the range for one image. Floats up to 1 keep theirs beside images of whole numbers."""
    is_fraction = white == 1 and 0 <= high <= 1
    return (0, white) if not value_range or (is_fraction and value_range[1] >= 255) else value_range


def range_of(levels: np.ndarray) -> list[float] | None:
    """Return the range for training images of these `LEVELS`. 8-bit images have zeros there."""
    levels = levels[levels[:, 1] > 1] if (levels[:, 1] > 1).any() else levels[levels[:, 2] > 0]
    if not levels.size:
        return None
    low = float(np.percentile(levels[:, 0], _OUTLIERS, method="higher"))
    high = float(np.percentile(levels[:, 1], 100 - _OUTLIERS, method="lower"))
    # A camera's whole range gives the pixels that its 8-bit files have.
    for white in (1, 255, 2**10 - 1, 2**12 - 1, 2**14 - 1, 2**16 - 1):
        if low >= 0 and low + white / 4 <= high <= white:
            return None if (levels[:, 2] == white).all() else [0, white]
    return [low, high] if low < high else None


def outside(levels: Sequence[float], value_range: Range) -> str | None:
    """Return the cause if the range would cut off or flatten an image with these `LEVELS`."""
    low, high = _range_for(value_range, *levels[1:])
    # A narrow band has no natural ends, so warmer and colder images are to be expected.
    is_flat = not value_range and levels[0] > high / 16 and 0 < levels[1] - levels[0] < high / 64
    if (
        max(low - levels[0], levels[1] - high) <= (3 if low else 0.25) * (high - low)
        and not is_flat
    ):
        return None
    return (
        f"its values run from {levels[0]:g} to {levels[1]:g}, and black to white is {low:g} to "
        f"{high:g}: give another bit_depth or value_range"
    )


def refuse_faint(levels: np.ndarray, value_range: Range, place: str, names: Sequence[str]) -> None:
    """Raise if over a quarter of these images are deep, and all of those would be dark or flat.

    `names` are how the user gives the bit depth and the range.
    """
    if 4 * len(deep := levels[levels[:, 2] > 0]) > len(levels):
        low, high = deep[:, 0].min(), deep[:, 1].max()
        black, white = _range_for(value_range, high, deep[:, 2].max())
        if black == 0 and low < high and (high < white / 4 or high - low < white / 32):
            bits = next((bits for bits in (8, 10, 12, 14) if high < 2**bits), 16)
            raise InputError(
                f"the deep images in {place} have values from {low:g} to {high:g}, and black to "
                f"white is 0 to {white:g}, so little would be seen. Give {names[0]}{bits} for a "
                f"{bits}-bit camera, or {names[1]}{low:g},{high:g} for a narrow band"
            )
