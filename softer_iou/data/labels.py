"""What a format's reader hands to the checks: labels as written, before any image is opened."""

import math
import unicodedata
from collections.abc import Sequence
from dataclasses import dataclass, field
from pathlib import Path
from typing import Any, NamedTuple, Protocol

from softer_iou.data.problems import Problems
from softer_iou.data.records import Format

NO_LABEL_FILE = "image without a label file; kept as background"
NOT_THERE = "listed in a split, but neither its image nor its labels are there; skipped"
BAD_OBJECT = "object that cannot be read; correct or delete it"
BAD_FILE = "file that cannot be read; correct it or export it again"

Box = tuple[float, float, float, float]  # (x1, y1, x2, y2)


@dataclass(slots=True)
class Label:
    """One object."""

    where: str  # how a message points to it within its file
    name: str
    box: Box  # in the file's own convention
    crowd: bool = False
    difficult: bool = False
    area: float | None = None
    segmentation: Any = None
    keypoints: Any = None


@dataclass(slots=True)
class LabelledImage:
    """One image's labels. `path` is where the image should be if it is not `found`."""

    id: int | str
    path: Path
    label_file: Path
    found: bool = True
    size: tuple[int, int] | None = None  # (width, height), where the labels state it
    labels: list[Label] = field(default_factory=list)


class Move(NamedTuple):
    """A change to one object's box, in continuous pixels of an image of `size`, (width, height)."""

    where: str
    old: Box
    new: Box
    size: tuple[int, int]

    def starts_at(self, box: Sequence[float]) -> bool:
        """Whether a file's plain box is the one that was read, so is not turned or made from a polygon."""
        return all(math.isclose(a, b, abs_tol=1e-6) for a, b in zip(box, self.old, strict=True))


class Reader(Protocol):
    """A dataset in one format. It notes the whole set's faults when it is made, and a split's in `read`."""

    format: Format
    root: Path

    @property
    def splits(self) -> Sequence[str]: ...

    @property
    def class_names(self) -> tuple[str, ...]: ...

    def category_ids(self, split: str) -> tuple[int | str, ...]: ...

    def read(self, split: str, problems: Problems) -> list[LabelledImage]: ...


def number(value: Any) -> float:
    """A finite number, which may be written as text; `ValueError` otherwise."""
    try:
        result = float(value)
    except (TypeError, ValueError, OverflowError):
        result = math.nan
    if not math.isfinite(result):
        raise ValueError(f"{value!r:.40} is not a finite number with a decimal point")
    if abs(result) > 1e12:
        raise ValueError(f"{result:g} is too large for any image")
    return result


def flag(value: Any) -> bool:
    """A yes or no as labelling tools write it; absent means no."""
    word = str(value).strip().lower()
    if word in ("0", "0.0", "", "none", "false", "no", "unspecified"):
        return False
    if word in ("1", "1.0", "true", "yes"):
        return True
    raise ValueError(f"{value!r:.40} is neither 0 nor 1")


def stated_size(width: Any, height: Any) -> tuple[int, int] | None:
    """(width, height), or None where a tool left them out, blank or zero."""
    try:
        size = round(number(width)), round(number(height))
    except ValueError:
        return None
    return size if min(size) > 0 else None


def class_name(value: Any) -> str:
    """A class name in one Unicode form, with single spaces inside and none around."""
    text = str(value) if isinstance(value, str | int) else ""
    name = " ".join(unicodedata.normalize("NFC", text).split())
    if not name:
        raise ValueError("no class name")
    if any(unicodedata.category(letter) in ("Cc", "Cs") for letter in name):
        raise ValueError(f"the class name {name!r} holds a control character")
    return name


def enclosing_box(polygons: Sequence[Sequence[Any]]) -> Box:
    """The (x1, y1, x2, y2) around polygons, each given as x, y, x, y..."""
    xs, ys = ([number(value) for polygon in polygons for value in polygon[axis::2]] for axis in (0, 1))
    return min(xs), min(ys), max(xs), max(ys)


def turned_box(box: Box, degrees: Any) -> Box:
    """The upright box around `box` once it is turned about its centre, as CVAT's `rotation` asks."""
    x1, y1, x2, y2 = box
    angle = math.radians(number(degrees or 0))
    if not angle or x2 <= x1 or y2 <= y1:
        return box
    cos, sin = round(abs(math.cos(angle)), 12), round(abs(math.sin(angle)), 12)
    x, y, half_width, half_height = (x1 + x2) / 2, (y1 + y2) / 2, (x2 - x1) / 2, (y2 - y1) / 2
    dx, dy = half_width * cos + half_height * sin, half_width * sin + half_height * cos
    return x - dx, y - dy, x + dx, y + dy


def read_lines(file: Path, problems: Problems) -> list[tuple[int, str]]:
    """A text file's stripped lines with their numbers, without the blank ones."""
    try:
        text = file.read_text(encoding="utf-8-sig")
    except (OSError, UnicodeDecodeError) as error:
        problems.error(file, "text file that cannot be read; save it as UTF-8", str(error))
        return []
    return [(row, line.strip()) for row, line in enumerate(text.split("\n"), 1) if line.strip()]
