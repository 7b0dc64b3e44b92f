"""Reads an image file as it displays."""

import io
import warnings
from collections.abc import Iterator
from contextlib import contextmanager

import numpy as np
from PIL import Image, ImageCms, ImageOps, UnidentifiedImageError

from ..errors import RunError
from .files import File

MAX_PIXELS = 80_000_000
FORMATS = ("JPEG", "PNG", "WEBP", "BMP", "GIF", "TIFF", "PPM", "AVIF", "JPEG2000", "TGA")
# Pillow cannot read the last three. They are listed so that they are named, and not skipped.
SUFFIXES = (
    *(".jpg", ".jpeg", ".jpe", ".jfif", ".png", ".apng", ".webp", ".bmp", ".gif", ".tif", ".tiff"),
    *(".ppm", ".pgm", ".pbm", ".pnm", ".avif", ".jp2", ".tga", ".heic", ".heif", ".jxl"),
)


@contextmanager
def opened(file: File) -> Iterator[Image.Image]:
    Image.init()
    formats = [name for name in FORMATS if name in Image.OPEN]
    try:
        with file.open() as stream, Image.open(stream, formats=formats) as image:
            if image.width * image.height > MAX_PIXELS:
                raise Image.DecompressionBombError
            yield image
    except Image.DecompressionBombError:
        raise RunError(
            f"{file.place} is past the limit of {MAX_PIXELS // 10**6} megapixels"
        ) from None
    except Exception as error:  # decoders raise all kinds
        cause = (
            "it is not in a supported format"
            if isinstance(error, UnidentifiedImageError)
            else error
        )
        raise RunError(f"{file.place} cannot be read as an image: {cause}") from error


def displayed_size(file: File) -> tuple[int, int]:
    """Height and width, mostly from the header alone."""
    with warnings.catch_warnings(action="ignore"), opened(file) as image:
        if image.width == image.height or max(image.size) > 256:  # then a turn changes no decision
            return image.height, image.width
        upright = ImageOps.exif_transpose(image)
        return upright.height, upright.width


def read_picture(file: File) -> Image.Image:
    with opened(file) as image:
        return displayed(ImageOps.exif_transpose(image))


def displayed(image: Image.Image) -> Image.Image:
    """8-bit sRGB, with anything transparent on white."""
    profile = image.info.get("icc_profile")
    if image.mode.startswith("I") or image.mode == "F":
        values, white = np.asarray(image, np.float64), 1 if image.mode == "F" else 65535
        if not 0 <= values.min() <= values.max() <= white:
            raise ValueError(f"its values are outside 0 to {white}, so white is unknown")
        values = np.where(values == image.info.get("transparency", -1), white, values)
        image = Image.fromarray((values * (255 / white)).round().astype(np.uint8))
    alpha = image.convert("RGBA").getchannel("A") if image.has_transparency_data else None
    if image.mode not in ("L", "RGB", "CMYK"):
        image = image.convert("RGBA" if alpha else "RGB").convert("RGB")
    if profile:
        image = in_srgb(image, profile)
    image = image.convert("RGB")
    return Image.composite(image, Image.new("RGB", image.size, "white"), alpha) if alpha else image


def in_srgb(image: Image.Image, profile: bytes) -> Image.Image:
    try:
        source = ImageCms.ImageCmsProfile(io.BytesIO(profile))
        return (
            ImageCms.profileToProfile(
                image, source, ImageCms.createProfile("sRGB"), outputMode="RGB"
            )
            or image
        )
    except (ImageCms.PyCMSError, OSError):
        return image  # viewers, too, ignore a profile that is damaged or for another mode
