"""Decoding images, and checking them without decoding."""

import os
import warnings
from collections.abc import Iterator
from contextlib import contextmanager
from pathlib import Path
from typing import NamedTuple

import numpy as np
from PIL import ExifTags, Image, UnidentifiedImageError

from softer_iou.errors import UserError

IMAGE_SUFFIXES = frozenset(
    {".bmp", ".gif", ".jfif", ".jp2", ".jpeg", ".jpg", ".pgm", ".png", ".ppm", ".tif", ".tiff", ".webp"}
)
MAX_PIXELS = 150_000_000
MAX_ASPECT_RATIO = 100

_FORMATS = ("JPEG", "PNG", "BMP", "TIFF", "WEBP", "GIF", "PPM", "JPEG2000")
_TOO_LARGE = f"more than {MAX_PIXELS // 10**6} megapixels; scale it down or cut it into tiles"
_TO_UPRIGHT = {
    2: Image.Transpose.FLIP_LEFT_RIGHT,
    3: Image.Transpose.ROTATE_180,
    4: Image.Transpose.FLIP_TOP_BOTTOM,
    5: Image.Transpose.TRANSPOSE,
    6: Image.Transpose.ROTATE_270,
    7: Image.Transpose.TRANSVERSE,
    8: Image.Transpose.ROTATE_90,
}


class ImageError(UserError):
    """An image that is missing, damaged or past a limit."""

    def __init__(self, path: str | Path, reason: str = "") -> None:
        # Data loader workers rebuild an exception from its message alone.
        super().__init__(f"Cannot use the image {path}: {reason}" if reason else path)
        self.reason = reason


class ImageHeader(NamedTuple):
    """An image's (width, height) as stored and as shown, and whether EXIF turns or mirrors it."""

    stored: tuple[int, int]
    upright: tuple[int, int]
    turned: bool


def read_image(path: str | Path, apply_exif: bool = True) -> np.ndarray:
    """Decode to writable RGB uint8 (H, W, 3). Alpha is dropped, and 16-bit values keep their high byte."""
    with _opened(path) as image:
        orientation = _orientation(image) if apply_exif else 1
        if image.mode.startswith("I"):
            image = Image.fromarray((np.asarray(image).clip(0, 65535) >> 8).astype(np.uint8))
        if orientation in _TO_UPRIGHT:
            image = image.transpose(_TO_UPRIGHT[orientation])
        return np.array(image if image.mode == "RGB" else image.convert("RGB"))


def inspect_image(path: Path) -> ImageHeader:
    """Measure an image and make sure that it is whole, decoding it only where nothing cheaper can tell."""
    with _opened(path) as image:
        size, orientation = image.size, _orientation(image)
        if image.format == "PNG":
            image.verify()
        elif image.format != "JPEG" or not _has_end_marker(path):
            image.draft(None, (1, 1))
            image.load()
    return ImageHeader(size, (size[1], size[0]) if orientation >= 5 else size, orientation != 1)


@contextmanager
def _opened(path: str | Path) -> Iterator[Image.Image]:
    """Open within the limits, and turn whatever goes wrong while it is open into an `ImageError`."""
    try:
        with warnings.catch_warnings(action="ignore"), Image.open(path, formats=_FORMATS) as image:
            if image.width * image.height > MAX_PIXELS:
                raise ValueError(_TOO_LARGE)
            if max(image.size) > MAX_ASPECT_RATIO * min(image.size):
                raise ValueError(f"one side is over {MAX_ASPECT_RATIO} times the other; cut it into tiles")
            if image.mode == "F":
                raise ValueError("floating-point pixels have no fixed range; save it with 8 or 16 bits")
            yield image
    except Image.DecompressionBombError:
        raise ImageError(path, _TOO_LARGE) from None
    except UnidentifiedImageError:
        raise ImageError(path, f"empty, damaged, or none of {', '.join(_FORMATS)}") from None
    except (OSError, SyntaxError, ValueError, IndexError, EOFError) as error:  # Pillow's decoders raise all
        raise ImageError(path, getattr(error, "strerror", None) or str(error)) from None


def _orientation(image: Image.Image) -> int:
    if image.format == "TIFF":  # Pillow turns these upright itself
        return 1
    # The base method reads the header only; PNG's own would decode the pixels.
    orientation = Image.Image.getexif(image).get(ExifTags.Base.Orientation)
    return orientation if orientation in _TO_UPRIGHT else 1


def _has_end_marker(jpeg: Path) -> bool:
    with jpeg.open("rb") as file:
        file.seek(-2, os.SEEK_END)
        return file.read() == b"\xff\xd9"
