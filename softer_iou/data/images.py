"""Decoding images, and checking them without decoding."""

import io
import re
import warnings
from collections.abc import Iterable, Iterator
from contextlib import contextmanager, suppress
from pathlib import Path
from typing import NamedTuple

import numpy as np
import pillow_heif
import simplejpeg
from PIL import ExifTags, Image, UnidentifiedImageError

from softer_iou.errors import UserError

pillow_heif.register_heif_opener()

IMAGE_SUFFIXES = frozenset({
    ".avif", ".bmp", ".gif", ".heic", ".heif", ".jfif", ".jp2", ".jpe", ".jpeg", ".jpg", ".mpo", ".pgm",
    ".png", ".ppm", ".tif", ".tiff", ".webp",
})  # fmt: skip
MAX_PIXELS = 150_000_000
MAX_ASPECT_RATIO = 100
FULL_RANGE = 65535

_FORMATS = ("JPEG", "PNG", "BMP", "TIFF", "WEBP", "GIF", "PPM", "JPEG2000", "AVIF", "HEIF")
_JPEG_FORMATS = ("JPEG", "MPO")  # Pillow's name for a phone's JPEG with further pictures attached
_WHITE_LEVELS = (255, 1023, 4095, 16383, FULL_RANGE)  # sensors of 8, 10, 12, 14 and 16 bits
_DAMAGE = re.compile(r"corrupt|premature|marker|progression", re.IGNORECASE)  # in libjpeg's messages
_UNUSED_DATA = re.compile(r"(\d+) extraneous bytes before marker 0x(\w\w)")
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


def read_image(
    path: str | Path, apply_exif: bool = True, white_level: int = FULL_RANGE, *, page: int = 0
) -> np.ndarray:
    """Decode an image to writable RGB uint8 of shape (H, W, 3). Alpha is dropped.

    Args:
        path: The file.
        apply_exif: Turn the pixels upright, as a viewer would. TIFF and HEIC files are always upright.
        white_level: The 16-bit value that becomes 255, such as `Dataset.white_level`. It does not affect
            8-bit files.
        page: Which of a TIFF file's pages or an animation's frames, from 0.

    Raises:
        ImageError: The file is missing, damaged or past a limit.
    """
    with _opened(path, page) as image:
        _check_jpeg(image, path)
        orientation = _orientation(image) if apply_exif else 1
        # Of 16-bit colour, Pillow itself keeps the high byte.
        if image.mode.startswith("I") or (white_level != FULL_RANGE and _is_deep(image)):
            values = _deep_values(image, path).clip(0, white_level).astype(np.uint32)
            image = Image.fromarray((values * 256 // (white_level + 1)).astype(np.uint8))
        if orientation in _TO_UPRIGHT:
            image = image.transpose(_TO_UPRIGHT[orientation])
        return np.array(image if image.mode == "RGB" else image.convert("RGB"))


def inspect_image(path: Path, thorough: bool = False) -> ImageHeader:
    """Measure an image and make sure that it is whole.

    A PNG is checked by its checksums, and unless `thorough`, a JPEG by its end marker. Others are decoded.
    """
    with _opened(path) as image:
        size, orientation = image.size, _orientation(image)
        if thorough:
            _check_jpeg(image, path)
        if image.format == "PNG":
            image.verify()
        elif image.format not in _JPEG_FORMATS or not _has_end_marker(path):
            image.draft(None, (1, 1))
            image.load()
    return ImageHeader(size, (size[1], size[0]) if orientation >= 5 else size, orientation != 1)


def count_pages(path: Path) -> int:
    """How many pages or frames an image file has. A photograph's previews and depth maps do not count."""
    with _opened(path) as image:
        return 1 if image.format in (*_JPEG_FORMATS, "HEIF") else getattr(image, "n_frames", 1)


def is_plain(path: Path) -> bool:
    """Whether every tool reads this file alike: an 8-bit JPEG or PNG that EXIF does not turn."""
    with _opened(path) as image:
        suffixes = {"JPEG": (".jpg", ".jpeg"), "PNG": (".png",)}.get(str(image.format), ())
        is_usual = path.suffix.lower() in suffixes and image.mode in ("RGB", "L")
        return is_usual and _orientation(image) == 1 and not _is_deep(image)


def may_be_deep(path: Path) -> bool:
    """Whether a file of this type can hold 16-bit values."""
    return path.suffix.lower() in (".jp2", ".pgm", ".png", ".tif", ".tiff")


def find_white_level(paths: Iterable[Path], if_none: int = FULL_RANGE) -> int:
    """The top of the smallest sensor range that holds all the 16-bit files; `if_none` without any."""
    brightest = -1
    for path in filter(may_be_deep, paths):
        with suppress(ImageError), _opened(path) as image:  # the checks report such a file
            if _is_deep(image):
                brightest = max(brightest, int(_deep_values(image, path).max()))
        if brightest > _WHITE_LEVELS[-2]:
            return FULL_RANGE
    return if_none if brightest < 0 else next(level for level in _WHITE_LEVELS if level >= brightest)


@contextmanager
def _opened(path: str | Path, page: int = 0) -> Iterator[Image.Image]:
    """Open within the limits, and turn whatever goes wrong while it is open into an `ImageError`."""
    try:
        with warnings.catch_warnings(action="ignore"), Image.open(path, formats=_FORMATS) as image:
            if page:
                image.seek(page)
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
    except (OSError, SyntaxError, ValueError, LookupError, EOFError, RuntimeError, TypeError) as error:
        # Pillow's decoders raise all of these.
        raise ImageError(path, getattr(error, "strerror", None) or str(error)) from None


def _orientation(image: Image.Image) -> int:
    if image.format == "TIFF":  # Pillow turns these upright itself
        return 1
    # The base method reads the header only; PNG's own would decode the pixels.
    orientation = Image.Image.getexif(image).get(ExifTags.Base.Orientation)
    return orientation if orientation in _TO_UPRIGHT else 1


def _has_end_marker(jpeg: Path) -> bool:
    with jpeg.open("rb") as file:
        file.seek(-2, io.SEEK_END)
        return file.read() == b"\xff\xd9"


def _is_deep(image: Image.Image) -> bool:
    """Whether an image that is not yet loaded has 16-bit values."""
    if image.mode.startswith("I"):
        return True
    return image.format in ("PNG", "TIFF") and any(
        ";16" in str(tile.args) for tile in getattr(image, "tile", ())
    )


def _deep_values(image: Image.Image, path: str | Path) -> np.ndarray:
    """A 16-bit image's values, (H, W) or RGB (H, W, 3)."""
    if image.mode.startswith("I"):
        return np.asarray(image)
    import cv2  # Pillow has no mode for 16-bit colour

    page = image.tell()
    whole, pages = cv2.imdecodemulti(
        np.fromfile(path, np.uint8), cv2.IMREAD_UNCHANGED, None, (page, page + 1)
    )
    if not whole:
        raise ValueError("its 16-bit colours cannot be decoded")
    return pages[0][..., 2::-1]


def _check_jpeg(image: Image.Image, path: str | Path) -> None:
    """Raise `ValueError` for a JPEG whose compressed data is damaged, which Pillow would decode in silence.

    This decodes at an eighth of the size. Oddities in the header harm no pixel, and pass.
    """
    if image.format not in _JPEG_FORMATS:
        return
    data = Path(path).read_bytes()
    try:
        simplejpeg.decode_jpeg_header(data)
    except ValueError:
        return
    try:
        simplejpeg.decode_jpeg(data, "CMYK" if image.mode == "CMYK" else "GRAY", min_width=1, min_height=1)
    except ValueError as warning:
        # Cameras pad with zeros. Any other bytes are left over because the decoder lost its place.
        unused = _UNUSED_DATA.search(str(warning))
        is_padding = unused and bytes(int(unused[1])) + bytes.fromhex(f"ff{unused[2]}") in data
        if _DAMAGE.search(str(warning)) and not is_padding:
            raise ValueError(f"damaged ({warning})") from None
