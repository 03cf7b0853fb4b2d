"""The rows of YOLO's label files: a class, and a box or a polygon in fractions of the image's size."""

from collections.abc import Iterable, Sequence
from pathlib import Path

import yaml

from softer_iou.data.labels import Label, Move, enclosing_box, number
from softer_iou.data.records import Dataset
from softer_iou.data.yolo_layout import MAX_CLASSES, Layout
from softer_iou.files import write_text

_LARGEST_FRACTION = 2  # a box may reach past its image
_ROUNDING = 0.01


def read_row(where: str, line: str, layout: Layout, tracked: bool) -> Label:
    """The object in a row, or `ValueError`. `tracked` is what `are_tracked` says of the row's split."""
    index, *values = map(number, line.split())
    count = len(layout.names) or MAX_CLASSES
    if not (index.is_integer() and 0 <= index < count):
        raise ValueError(f"class {index:g} is not one of 0 to {count - 1}")
    if layout.has_keypoints or _starts_with_box(values, tracked):
        values = values[:4]
    if len(values) == 4:
        x, y, width, height = values
        box = x - width / 2, y - height / 2, x + width / 2, y + height / 2
    elif len(values) >= 6 and len(values) % 2 == 0:
        box = enclosing_box([values])
    else:
        raise ValueError(
            f"{len(values) + 1} values, but a row is `class x y width height`, or a class and a polygon"
        )
    if max(values) > _LARGEST_FRACTION:
        raise ValueError(f"{max(values):g} is no fraction of the image's size; divide pixels by that size")
    return Label(where, layout.names[int(index)] if layout.names else str(int(index)), box)


def write_yolo(folder: Path, dataset: Dataset) -> None:
    """Write `labels` and `data.yaml` for images that lie in `folder/images`."""
    for image in dataset.images:
        rows = (
            " ".join([str(index), *_fractions(box, (image.width, image.height))]) + "\n"
            for box, index in zip(image.boxes.tolist(), image.classes.tolist(), strict=True)
        )
        write_text(folder / "labels" / f"{image.path.stem}.txt", "".join(rows))
    description = {"train": "images", "nc": len(dataset.class_names), "names": list(dataset.class_names)}
    write_text(folder / "data.yaml", yaml.safe_dump(description, allow_unicode=True, sort_keys=False))


def mend_yolo(content: bytes, moves: Sequence[Move]) -> tuple[bytes, list[Move]]:
    """A label file with these boxes moved, and the moves that were made. A row's repeats move with it."""
    lines, made = content.splitlines(keepends=True), []
    rows = [line.decode("utf-8-sig").split() for line in lines]
    for move in moves:
        words, (width, height) = rows[int(move.where.removeprefix("line ")) - 1], move.size
        x, y, w, h = map(number, words[1:5])
        if move.starts_at(
            [(x - w / 2) * width, (y - h / 2) * height, (x + w / 2) * width, (y + h / 2) * height]
        ):
            moved = list(words)
            for place, fraction in enumerate(_fractions(move.new, move.size)):
                if move.new[place % 2 :: 2] != move.old[place % 2 :: 2]:
                    moved[1 + place] = fraction
            for index in (index for index, row in enumerate(rows) if row == words):
                lines[index] = " ".join(moved).encode() + lines[index][len(lines[index].rstrip()) :]
            made.append(move)
    return b"".join(lines), made


def _fractions(box: Sequence[float], size: tuple[int, int]) -> list[str]:
    (x1, y1, x2, y2), (width, height) = box, size
    values = (x1 + x2) / 2 / width, (y1 + y2) / 2 / height, (x2 - x1) / width, (y2 - y1) / height
    return [f"{value:.8f}" for value in values]


def are_tracked(lines: Iterable[str]) -> bool:
    """Whether a split's rows of seven values are boxes with a confidence and a track id, and no triangles.

    They are if each has a whole number after a box that fits the image, and no row is a longer polygon.
    """
    for words in map(str.split, lines):
        if len(words) > 7:
            return False
        if len(words) == 7:
            try:
                _, x, y, width, height, *rest = map(number, words)
            except ValueError:
                continue  # `read_row` reports it
            fits = all(0 < size / 2 <= min(at, 1 - at) + _ROUNDING for at, size in ((x, width), (y, height)))
            if not _has_track_id(rest) and not (fits and any(each.is_integer() for each in rest)):
                return False
    return True


def _starts_with_box(values: Sequence[float], tracked: bool) -> bool:
    """Whether a box is followed by a confidence, a track id, both, or points with a visibility flag each."""
    rest = values[4:]
    if len(rest) in (1, 2):
        return len(rest) == 1 or tracked or _has_track_id(rest)
    return len(rest) % 3 == 0 and 2 in rest[2::3] and set(rest[2::3]) <= {0, 1, 2}


def _has_track_id(values: Sequence[float]) -> bool:
    return any(each.is_integer() and each > 1 for each in values)
