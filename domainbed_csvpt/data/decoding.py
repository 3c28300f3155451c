"""An image file -> an RGB image: as a person sees it, or exactly as DomainBed reads it."""

import io
import warnings
from contextlib import AbstractContextManager

import numpy as np
from PIL import Image, ImageCms, ImageFile, ImageOps, UnidentifiedImageError

from ..errors import InputError
from ..swapping import swapped

# The largest pixel-shift photographs have about 400 million. Pillow's own limit refuses a phone's.
MAX_PIXELS = 500_000_000
if Image.MAX_IMAGE_PIXELS is not None:
    Image.MAX_IMAGE_PIXELS = max(Image.MAX_IMAGE_PIXELS, MAX_PIXELS)
warnings.filterwarnings("error", category=Image.DecompressionBombWarning)

_GLANCE = (64, 64)
_TOO_LARGE = f"it has more than {MAX_PIXELS // 10**6} million pixels"


def refusing_truncated_files() -> AbstractContextManager[object]:
    """DomainBed has Pillow fill a cut-off file up with grey, in the whole process."""
    return swapped(ImageFile, "LOAD_TRUNCATED_IMAGES", False)


def open_image(path: str, as_domainbed: bool = False, *, glance: bool = False) -> Image.Image:
    """With `glance` all of the file is read, but a JPEG is made small, which is quicker."""
    if as_domainbed:
        ImageFile.LOAD_TRUNCATED_IMAGES = True  # as DomainBed has it
    try:
        # Given a path, Pillow maps the file into memory, and then garbles a rotated TIFF.
        with open(path, "rb") as file, Image.open(file) as image:
            if image.width * image.height > MAX_PIXELS:
                raise Image.DecompressionBombError
            if glance:
                image.draft(None, _GLANCE)
            return image.convert("RGB") if as_domainbed else _as_seen(image)
    except (Image.DecompressionBombError, Image.DecompressionBombWarning):
        cause = _TOO_LARGE
    except UnidentifiedImageError:
        cause = "it is empty, damaged, or in a format that Pillow does not read"
    except Exception as error:  # each decoder has types of its own
        cause = getattr(error, "strerror", None) or str(error)
    raise InputError(f"can't read the image {path} ({cause})")


def _as_seen(image: Image.Image) -> Image.Image:
    profile = image.info.get("icc_profile")
    ImageOps.exif_transpose(image, in_place=True)
    if image.mode.startswith(("I", "F")):
        return _eight_bits(image).convert("RGB")
    if image.mode == "CMYK" and profile:  # inks have no colour without one
        inks, screen = ImageCms.ImageCmsProfile(io.BytesIO(profile)), ImageCms.createProfile("sRGB")
        return ImageCms.profileToProfile(image, inks, screen, outputMode="RGB") or image
    if image.has_transparency_data:
        paper = Image.new("RGBA", image.size, "white")
        image = Image.alpha_composite(paper, image.convert("RGBA"))
    return image.convert("RGB")


def _eight_bits(image: Image.Image) -> Image.Image:
    """Pillow would clip these at 255, which leaves a 16-bit image white."""
    values, white = np.asarray(image), 1 if image.mode == "F" else 65535
    if not 0 <= values.min() <= values.max() <= white:
        raise ValueError(f"its values run from {values.min()} to {values.max()}, not 0 to {white}")
    grey = (values * np.float32(255 / white)).round().astype(np.uint8)
    if "transparency" in image.info:
        grey[values == image.info["transparency"]] = 255
    return Image.fromarray(grey)
