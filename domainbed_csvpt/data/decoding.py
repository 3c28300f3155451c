"""Decodes an image into RGB: as an image viewer shows it, or exactly as DomainBed does."""

import io
import os
import stat
import threading
from collections.abc import Iterator
from contextlib import AbstractContextManager, contextmanager, suppress
from importlib import import_module
from typing import Any

import numpy as np
from PIL import Image, ImageCms, ImageFile, ImageOps, PngImagePlugin, UnidentifiedImageError

from ..errors import InputError
from ..overrides import overridden
from .deep import LEVELS, Range, from_values, read_tiff

# The largest pixel-shift photographs have about 400 million. Pillow's own limit refuses a phone's.
MAX_PIXELS = 500_000_000
_PILLOW_SETTINGS = threading.Lock()
_LOADING = threading.Lock()  # two threads may get the same Pillow image, which loads lazily
_TIFF, _ORIENTATION = (b"II*\0", b"MM\0*", b"II+\0", b"MM\0+"), 274


def refusing_truncated_files() -> AbstractContextManager[object]:
    """Make truncated files an error. DomainBed tells Pillow to fill them with grey."""
    return overridden(ImageFile, "LOAD_TRUNCATED_IMAGES", False)


def read_file(path: str) -> bytes:
    try:
        if not stat.S_ISREG(os.stat(path).st_mode):  # opening a pipe would wait for ever
            raise OSError(0, "it is not a regular file")
        with open(path, "rb") as file:
            return file.read()
    except OSError as error:
        raise InputError(f"can't read the image {path} ({error.strerror})") from None


def open_image(
    source: Any, as_domainbed: bool = False, value_range: Range = None, content: bytes | None = None
) -> Image.Image:
    """Decode a path, a Pillow image or an array. `content` is the file, if it is read already."""
    if not isinstance(source, str):
        return _from_memory(source, value_range)
    content = read_file(source) if content is None else content

    def decode() -> Image.Image:
        file = io.BytesIO(content)
        is_tiff = content.startswith(_TIFF) and not as_domainbed
        with (is_tiff and read_tiff(file, value_range, MAX_PIXELS)) or Image.open(file) as image:
            if image.width * image.height > MAX_PIXELS:
                raise Image.DecompressionBombError
            return image.convert("RGB") if as_domainbed else _as_seen(image, value_range, content)

    try:
        if content[128:132] == b"DICM" or source.lower().endswith((".dcm", ".dicom")):
            raise ValueError("it is a DICOM file: save it as a 16-bit PNG or TIFF file")
        with suppress(Exception):
            return decode()
        with _wider_limits(content, as_domainbed):
            return decode()
    except (Image.DecompressionBombError, Image.DecompressionBombWarning):
        cause = f"it has more than {MAX_PIXELS // 10**6} million pixels"
    except UnidentifiedImageError:
        cause = "it is empty, damaged, or in a format that Pillow does not read"
        if source.lower().endswith((".heic", ".heif")) and "HEIF" not in Image.OPEN:
            cause = 'HEIC needs pip install ".[heic]"'
    except MemoryError:
        raise
    except Exception as error:  # each decoder has types of its own
        cause = str(error)
    raise InputError(f"can't read the image {source} ({cause})")


@contextmanager
def _wider_limits(content: bytes, as_domainbed: bool) -> Iterator[None]:
    """Widen Pillow's limits for one file that it refused, since they hold for the whole process."""
    with (
        _PILLOW_SETTINGS,
        overridden(Image, "MAX_IMAGE_PIXELS", MAX_PIXELS // 2),  # it refuses twice this many
        # An editor's history can fill megabytes of a PNG's text.
        overridden(PngImagePlugin, "MAX_TEXT_CHUNK", PngImagePlugin.MAX_TEXT_MEMORY),
        overridden(ImageFile, "LOAD_TRUNCATED_IMAGES", as_domainbed),
    ):
        if content[4:8] == b"ftyp":
            with suppress(ModuleNotFoundError):
                import_module("pillow_heif").register_heif_opener()
        yield


def _from_memory(image: Any, value_range: Range) -> Image.Image:
    """Convert a Pillow image, or an array of [height, width(, channels)], as its file would be."""
    try:
        # Pillow would lose bits, or garble the bands, of a file that it has not loaded yet.
        is_unread = getattr(image, "format", "") in ("PNG", "TIFF") and image.tile
        if is_unread and not image.tell() and os.path.isfile(image.filename):
            return open_image(os.fsdecode(image.filename), False, value_range)
        if isinstance(image, Image.Image):
            with _LOADING:
                return _as_seen(image, value_range)
        values = np.asarray(image)
        if values.ndim < 2 or values.shape[2:] not in ((), (1,), (3,), (4,)) or not values.size:
            raise ValueError(
                f"its shape is {values.shape}, not [height, width] and 1, 3 or 4 channels"
            )
        if values.dtype in (np.int32, np.int64) and 0 <= values.min() <= values.max() <= 255:
            values = values.astype(np.uint8)  # as NumPy makes it of a list
        return _as_seen(from_values(values, value_range), None)
    except (OSError, ValueError, TypeError) as error:
        raise InputError(f"can't read an image in memory ({error})") from error


def _as_seen(image: Any, value_range: Range, content: bytes = b"") -> Image.Image:
    """Return the image upright, in 8-bit RGB, and on white where it is transparent."""
    image.load()  # which turns a TIFF upright
    seen = image
    if image.format == "PNG" and content[24:25] == b"\x10" and image.mode != "I;16":
        # Pillow keeps only 8 of the 16 bits of a colour.
        seen = from_values(import_module("imagecodecs").png_decode(content), value_range)
    elif image.mode.startswith(("I", "F")):
        seen = from_values(values := np.asarray(image), value_range)
        if "transparency" in image.info:
            seen.putalpha(Image.fromarray(values != image.info["transparency"]))
    elif image.mode == "CMYK" and (profile := image.info.get("icc_profile")):
        with suppress(OSError, ImageCms.PyCMSError):  # it is damaged, or not for inks
            inks, screen = io.BytesIO(profile), ImageCms.createProfile("sRGB")
            seen = ImageCms.profileToProfile(image, inks, screen, outputMode="RGB")
    levels = seen.info.get(LEVELS)
    if seen.has_transparency_data:
        seen = Image.alpha_composite(Image.new("RGBA", seen.size, "white"), seen.convert("RGBA"))
    seen = seen.convert("RGB")
    seen.info = {LEVELS: levels}  # without the other tags, of which one may be faulty
    with suppress(Exception):  # a faulty EXIF block can raise any type
        seen.getexif()[_ORIENTATION] = int(image.getexif()[_ORIENTATION])
        ImageOps.exif_transpose(seen, in_place=True)
    return seen
