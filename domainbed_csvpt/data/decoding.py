"""Decodes an image file into RGB: as an image viewer shows it, or exactly as DomainBed does."""

import io
import os
import stat
import sys
import threading
from collections.abc import Iterator
from contextlib import AbstractContextManager, contextmanager, suppress
from importlib import import_module
from typing import Any, BinaryIO

import numpy as np
from PIL import ExifTags, Image, ImageCms, ImageFile, PngImagePlugin, UnidentifiedImageError

from ..errors import InputError
from ..overrides import overridden

# The largest pixel-shift photographs have about 400 million. Pillow's own limit refuses a phone's.
MAX_PIXELS = 500_000_000
_PILLOW_SETTINGS = threading.Lock()

PEAK = "csvpt_peak"  # in the `info` of an image from a 16-bit file: its highest value
_GLANCE = (64, 64)
_TOO_LARGE = f"it has more than {MAX_PIXELS // 10**6} million pixels"
_TURN = Image.Transpose
_UPRIGHT = {2: _TURN.FLIP_LEFT_RIGHT, 3: _TURN.ROTATE_180, 4: _TURN.FLIP_TOP_BOTTOM}
_UPRIGHT |= {5: _TURN.TRANSPOSE, 6: _TURN.ROTATE_270, 7: _TURN.TRANSVERSE, 8: _TURN.ROTATE_90}
_OTHER_BYTE = {"B": "L", "L": "B", "N": "B" if sys.byteorder == "little" else "L"}


def refusing_truncated_files() -> AbstractContextManager[object]:
    """Make truncated files an error. DomainBed tells Pillow to fill them with grey."""
    return overridden(ImageFile, "LOAD_TRUNCATED_IMAGES", False)


def open_image(
    path: str,
    as_domainbed: bool = False,
    bit_depth: int | None = None,
    *,
    glance: bool = False,
    content: bytes | None = None,
) -> Image.Image:
    """Decode a file, or its `content` if that is given, into an RGB image.

    `bit_depth` is how many of a 16-bit file's bits are in use. With `glance`, all of the file is
    read, but a JPEG is decoded at a small size, which is quicker.
    """

    def decode(file: BinaryIO) -> Image.Image:
        # Given a path, Pillow maps the file into memory, and then garbles a rotated TIFF.
        with Image.open(file) as image:
            if image.width * image.height > MAX_PIXELS:
                raise Image.DecompressionBombError
            if glance:
                image.draft(None, _GLANCE)
            return image.convert("RGB") if as_domainbed else _as_seen(image, file, bit_depth or 16)

    try:
        # Opening a pipe would wait for ever.
        if content is None and not stat.S_ISREG(os.stat(path).st_mode):
            raise ValueError("it is not a regular file")
        with open(path, "rb") if content is None else io.BytesIO(content) as file:
            with suppress(Exception):
                return decode(file)
            with _wider_limits(file, as_domainbed):
                return decode(file)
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


@contextmanager
def _wider_limits(file: BinaryIO, as_domainbed: bool) -> Iterator[None]:
    """Widen Pillow's limits for one file that it refused, since they hold for the whole process."""
    with (
        _PILLOW_SETTINGS,
        overridden(Image, "MAX_IMAGE_PIXELS", MAX_PIXELS // 2),  # it refuses twice this many
        # An editor's history can fill megabytes of a PNG's text.
        overridden(PngImagePlugin, "MAX_TEXT_CHUNK", PngImagePlugin.MAX_TEXT_MEMORY),
        overridden(ImageFile, "LOAD_TRUNCATED_IMAGES", as_domainbed),
    ):
        file.seek(4)
        if file.read(4) == b"ftyp":
            with suppress(ModuleNotFoundError):
                import_module("pillow_heif").register_heif_opener()
        yield


def from_memory(image: Any, bit_depth: int | None) -> Image.Image:
    """Convert a Pillow image, or an array of [height, width(, channels)], as its file would be."""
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
    """Return whether this highest value suggests 10-, 12- or 14-bit data in a 16-bit file."""
    return image_peak is not None and image_peak < 2**14


def shallow_error(place: str, peak: int, setting: str = "set bit_depth=") -> InputError:
    bits = next(bits for bits in (8, 10, 12, 14) if peak < 2**bits)
    return InputError(
        f"the 16-bit images in {place} have no value above {peak}, so they would be nearly black: "
        f"{setting}{bits} for a {bits}-bit camera, or 16 if they are that dark"
    )


def _as_seen(image: Any, file: BinaryIO | None, bits: int) -> Image.Image:
    """Return the image upright, in 8-bit RGB, and on white where it is transparent."""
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
    with suppress(Exception):  # a faulty EXIF block can raise any type
        seen = seen.transpose(_UPRIGHT[int(image.getexif()[ExifTags.Base.Orientation])])
    seen.info[PEAK] = peak
    return seen


def _eight_bits(values: np.ndarray, white: int) -> np.ndarray:
    """Scale values from 0..`white` to 0..255. Pillow would clip them instead."""
    if not 0 <= values.min() <= values.max() <= white:
        raise ValueError(f"its values run from {values.min()} to {values.max()}, not 0 to {white}")
    return (values * np.float32(255 / white)).round().astype(np.uint8)


def _low_bytes(file: BinaryIO) -> np.ndarray:
    """Return the low bytes of a 16-bit colour image, by decoding it in the other byte order."""
    image: Any = Image.open(file)
    for i, tile in enumerate(image.tile):
        other = _raw_mode(tile)[:-1] + _OTHER_BYTE[_raw_mode(tile)[-1]]
        image.tile[i] = tile._replace(
            args=other if isinstance(tile.args, str) else (other, *tile.args[1:])
        )
    return np.asarray(image)


def _raw_mode(tile: Any) -> str:
    return str(tile.args[0] if isinstance(tile.args, tuple) and tile.args else tile.args)
