"""Reads an image file as it displays."""

import io
import re
from collections.abc import Iterator, Mapping
from contextlib import contextmanager
from typing import Any, cast

import numpy as np
from PIL import Image, ImageCms, ImageOps, ImageSequence, UnidentifiedImageError

from ..errors import RunError, is_out_of_memory
from .files import File
from .levels import to_bytes

MAX_PIXELS = 80_000_000
FORMATS = ("JPEG", "PNG", "WEBP", "BMP", "GIF", "TIFF", "PPM", "AVIF", "JPEG2000", "TGA")
# Pillow cannot read the last three. They are listed so that they are named, and not skipped.
SUFFIXES = (
    *(".jpg", ".jpeg", ".jpe", ".jfif", ".png", ".apng", ".webp", ".bmp", ".gif", ".tif", ".tiff"),
    *(".ppm", ".pgm", ".pbm", ".pnm", ".avif", ".jp2", ".tga", ".heic", ".heif", ".jxl"),
)
# TIFF's tags, and the bits of the first that mark a thumbnail or a mask.
PAGE_KIND, BITS, PHOTOMETRIC, DESCRIPTION, THUMBNAIL_OR_MASK = 254, 258, 262, 270, 0b101
DEEP_COLOUR = "16-bit colour"  # of which Pillow reads the upper 8 bits


def is_picture(file: File) -> bool:
    return file.base.endswith(SUFFIXES)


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
        if isinstance(error, RunError) or is_out_of_memory(error):
            raise
        cause = (
            "it is not in a supported format"
            if isinstance(error, UnidentifiedImageError)
            else error
        )
        raise RunError(f"{file.place} cannot be read as an image: {cause}") from error


def tag(image: Image.Image, number: int, default: Any) -> Any:
    return getattr(image, "tag_v2", {}).get(number, default)


def pages(image: Image.Image) -> Iterator[Image.Image]:
    """Every page of a TIFF stack, and the first frame of anything else."""
    if image.format != "TIFF":
        yield image
        return
    description, sizes, count = str(tag(image, DESCRIPTION, "")), set(), 0
    for number, page in enumerate(ImageSequence.Iterator(image)):
        if number == 0 or not tag(page, PAGE_KIND, 0) & THUMBNAIL_OR_MASK:
            sizes.add(tuple(sorted(page.size)))
            if len(sizes) > 1:
                raise ValueError("its pages differ in size, so they may be one image at each scale")
            # As ImageJ and OME describe their stacks.
            if count and len(page.getbands()) == 1 and has_channels(description):
                raise ValueError("its pages are the channels of images; save those as RGB")
            count += 1
            yield page
    if (stated := re.search(r"^images=(\d+)", description, re.M)) and int(stated[1]) > count:
        raise ValueError(f"only {count} of its {stated[1]} images have a page; save them as .npy")


def has_channels(description: str) -> bool:
    return any(int(n) > 1 for n in re.findall(r'(?:^channels=|SizeC=")(\d+)', description, re.M))


def displayed_size(page: Image.Image) -> tuple[int, int]:
    """Height and width, mostly from the header alone."""
    if page.width != page.height and max(page.size) <= 256:  # or else a turn changes no decision
        page = upright(page)
    return page.height, page.width


def upright(page: Image.Image) -> Image.Image:
    page.load()  # which turns a TIFF page
    return ImageOps.exif_transpose(page)


def stated_white(page: Image.Image) -> int | None:
    """Of a deep page that is not loaded yet, if its header gives more than the container's size."""
    if page.format == "PPM" and page.mode != "F":
        codec, _, _, settings = cast(Any, page).tile[0]
        return 65535 if codec != "raw" and settings[-1] != 65535 else None  # as Pillow scales it
    return 4095 if tag(page, BITS, ()) == (12,) else None


def depth_of(page: Image.Image) -> str | None:
    """The type of a page's values, if they have more than 8 bits. Ask before it is loaded."""
    if page.mode == "F" or page.mode.startswith("I"):
        return "floats" if page.mode == "F" else "integers"
    if page.mode not in ("RGB", "RGBA") or page.format not in ("PNG", "PPM", "TIFF"):
        return None
    settings = str(cast(Any, page).tile[0][3])
    return DEEP_COLOUR if 16 in tag(page, BITS, ()) or re.search(";16|65535", settings) else None


def deep_values(page: Image.Image) -> np.ndarray:
    """Those that bear on its range."""
    if page.mode in ("RGB", "RGBA"):
        return np.asarray(page.convert("RGB"), np.uint16) * np.uint16(257)
    values = np.asarray(page)
    return np.where(values == page.info.get("transparency", np.nan), 0, values)


def read_page(page: Image.Image, ranges: Mapping[str, tuple[int, int]]) -> Image.Image:
    """`ranges` has black and white for each `depth_of`."""
    if (depth := depth_of(page)) in (None, DEEP_COLOUR):
        return displayed(upright(page))
    black, white = (0, stated) if (stated := stated_white(page)) else ranges[str(depth)]
    # Pillow follows "white is zero" only up to 8 bits.
    ends = (white, black) if tag(page, PHOTOMETRIC, 1) == 0 else (black, white)
    values = np.asarray(upright(page), np.float64)
    values = np.where(values == page.info.get("transparency", np.nan), white, values)
    grey = Image.fromarray(to_bytes(values, *ends))
    grey.info["icc_profile"] = page.info.get("icc_profile")
    return displayed(grey)


def displayed(image: Image.Image) -> Image.Image:
    """An 8-bit image in sRGB, with anything transparent on white."""
    profile = image.info.get("icc_profile")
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
