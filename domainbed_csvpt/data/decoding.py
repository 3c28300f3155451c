"""An image file -> an RGB image: as a person sees it, or exactly as DomainBed reads it."""

import io
import os
import stat
import sys
import warnings
from contextlib import AbstractContextManager, suppress
from typing import Any, BinaryIO

import numpy as np
from PIL import ExifTags, Image, ImageCms, ImageFile, PngImagePlugin, UnidentifiedImageError

from ..errors import InputError
from ..overrides import overridden

with suppress(ModuleNotFoundError):
    from pillow_heif import register_heif_opener

    register_heif_opener()

# The largest pixel-shift photographs have about 400 million. Pillow's own limit refuses a phone's.
MAX_PIXELS = 500_000_000
if Image.MAX_IMAGE_PIXELS is not None:
    Image.MAX_IMAGE_PIXELS = max(Image.MAX_IMAGE_PIXELS, MAX_PIXELS)
warnings.filterwarnings("error", category=Image.DecompressionBombWarning)
# An editor's history fills megabytes. This is what Pillow allows all of a PNG's text together.
PngImagePlugin.MAX_TEXT_CHUNK = max(PngImagePlugin.MAX_TEXT_CHUNK, PngImagePlugin.MAX_TEXT_MEMORY)

PEAK = "csvpt_peak"  # in the `info` of an image from a 16-bit file: its highest value
_GLANCE = (64, 64)
_TOO_LARGE = f"it has more than {MAX_PIXELS // 10**6} million pixels"
_TURN = Image.Transpose
_UPRIGHT = {2: _TURN.FLIP_LEFT_RIGHT, 3: _TURN.ROTATE_180, 4: _TURN.FLIP_TOP_BOTTOM}
_UPRIGHT |= {5: _TURN.TRANSPOSE, 6: _TURN.ROTATE_270, 7: _TURN.TRANSVERSE, 8: _TURN.ROTATE_90}
_OTHER_BYTE = {"B": "L", "L": "B", "N": "B" if sys.byteorder == "little" else "L"}


def refusing_truncated_files() -> AbstractContextManager[object]:
    """DomainBed has Pillow fill a cut-off file up with grey, in the whole process."""
    return overridden(ImageFile, "LOAD_TRUNCATED_IMAGES", False)


def open_image(
    path: str, as_domainbed: bool = False, bit_depth: int | None = None, *, glance: bool = False
) -> Image.Image:
    """`bit_depth` is how many of a 16-bit file's bits are in use.

    With `glance` all of the file is read, but a JPEG is made small, which is quicker.
    """
    if as_domainbed:
        ImageFile.LOAD_TRUNCATED_IMAGES = True  # as DomainBed has it
    try:
        if not stat.S_ISREG(os.stat(path).st_mode):  # a pipe would be waited on for ever
            raise ValueError("it is no regular file")
        # Given a path, Pillow maps the file into memory, and then garbles a rotated TIFF.
        with open(path, "rb") as file, Image.open(file) as image:
            if image.width * image.height > MAX_PIXELS:
                raise Image.DecompressionBombError
            if glance:
                image.draft(None, _GLANCE)
            return image.convert("RGB") if as_domainbed else _as_seen(image, file, bit_depth or 16)
    except (Image.DecompressionBombError, Image.DecompressionBombWarning):
        cause = _TOO_LARGE
    except UnidentifiedImageError:
        cause = "it is empty, damaged, or in a format that Pillow does not read"
        if path.lower().endswith((".heic", ".heif")) and "HEIF" not in Image.OPEN:
            cause = 'HEIC needs pip install ".[heic]"'
    except MemoryError:
        raise
    except Exception as error:  # each decoder has types of its own
        cause = getattr(error, "strerror", None) or str(error)
    raise InputError(f"can't read the image {path} ({cause})")


def from_memory(image: Any, bit_depth: int | None) -> Image.Image:
    """A Pillow image, or an array of [height, width] and perhaps channels, as its file would be."""
    try:
        if isinstance(image, Image.Image):
            return _as_seen(image, None, bit_depth or 16)
        values = np.asarray(image)
        values = values[..., 0] if values.shape[2:] == (1,) else values
        if values.ndim < 2 or values.shape[2:] not in ((), (3,), (4,)) or not values.size:
            raise ValueError(
                f"its shape is {values.shape}, not [height, width] and 1, 3 or 4 channels"
            )
        peak = int(values.max()) if values.dtype == np.uint16 else None
        if values.dtype != np.uint8:
            white = 2 ** (bit_depth or 16) - 1 if peak is not None else 255
            values = _eight_bits(values, 1 if values.dtype.kind in "fb" else white)
        seen = _as_seen(Image.fromarray(values), None, 16)
    except (OSError, ValueError, TypeError) as error:
        raise InputError(f"can't read an image in memory ({error})") from error
    seen.info[PEAK] = peak
    return seen


def looks_shallow(image_peak: int | None) -> bool:
    """As 10-, 12- or 14-bit data in a 16-bit file do."""
    return image_peak is not None and image_peak < 2**14


def shallow_error(place: str, peak: int, setting: str = "set bit_depth=") -> InputError:
    bits = next(bits for bits in (8, 10, 12, 14) if peak < 2**bits)
    return InputError(
        f"the 16-bit images in {place} have no value above {peak}, so they would be nearly black: "
        f"{setting}{bits} for a {bits}-bit camera, or 16 if they are that dark"
    )


def _as_seen(image: Any, file: BinaryIO | None, bits: int) -> Image.Image:
    is_deep_colour = file and any(";16" in _raw_mode(tile) for tile in image.tile)
    image.load()  # which turns a TIFF upright
    peak, seen = None, image
    if image.mode.startswith(("I", "F")):
        values = np.asarray(image)
        grey = _eight_bits(values, 1 if image.mode == "F" else 2**bits - 1)
        if "transparency" in image.info:
            grey[values == image.info["transparency"]] = 255
        peak, seen = None if image.mode == "F" else int(values.max()), Image.fromarray(grey)
    elif file and is_deep_colour and image.mode in ("RGB", "RGBA"):
        pixels = np.array(image)  # Pillow has kept each value's high byte
        peak = 256 * int(pixels[..., :3].max()) + 255
        if bits < 16:
            values = 256 * pixels[..., :3].astype(np.int32) + _low_bytes(file)[..., :3]
            pixels[..., :3] = _eight_bits(values, 2**bits - 1)
            seen = Image.fromarray(pixels)
    elif image.mode == "CMYK" and (profile := image.info.get("icc_profile")):
        with suppress(OSError, ImageCms.PyCMSError):  # it is damaged, or not for inks
            inks, screen = (
                ImageCms.ImageCmsProfile(io.BytesIO(profile)),
                ImageCms.createProfile("sRGB"),
            )
            seen = ImageCms.profileToProfile(image, inks, screen, outputMode="RGB")
    if seen.has_transparency_data:
        seen = Image.alpha_composite(Image.new("RGBA", seen.size, "white"), seen.convert("RGBA"))
    seen = seen.convert("RGB")
    with suppress(Exception):  # a faulty EXIF block raises whatever its parser meets
        seen = seen.transpose(_UPRIGHT[int(image.getexif()[ExifTags.Base.Orientation])])
    seen.info[PEAK] = peak
    return seen


def _eight_bits(values: np.ndarray, white: int) -> np.ndarray:
    """Pillow would clip these at 255, which leaves a 16-bit image white."""
    if not 0 <= values.min() <= values.max() <= white:
        raise ValueError(f"its values run from {values.min()} to {values.max()}, not 0 to {white}")
    return (values * np.float32(255 / white)).round().astype(np.uint8)


def _low_bytes(file: BinaryIO) -> np.ndarray:
    """Pillow has no 16-bit colour. Told the other byte order, it keeps the other half."""
    image: Any = Image.open(file)
    for i, tile in enumerate(image.tile):
        other = _raw_mode(tile)[:-1] + _OTHER_BYTE[_raw_mode(tile)[-1]]
        image.tile[i] = tile._replace(
            args=other if isinstance(tile.args, str) else (other, *tile.args[1:])
        )
    return np.asarray(image)


def _raw_mode(tile: Any) -> str:
    return str(tile.args[0] if isinstance(tile.args, tuple) and tile.args else tile.args)
