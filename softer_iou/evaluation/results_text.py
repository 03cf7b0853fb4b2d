"""Reading results that are text files: Ultralytics' `save_txt` folder, and the PASCAL VOC devkit's files."""

import json
import math
import re
from array import array
from collections.abc import Iterator, Sequence
from pathlib import Path

import numpy as np

from softer_iou.errors import UserError
from softer_iou.postprocess import Detections
from softer_iou.postprocess.candidates_file import Candidates

DEVKIT_NAME = re.compile(r"(?:.*_)?det_[^_]+_(?P<name>.+)\.txt", re.IGNORECASE)
_SAVE_TXT_ROW = "`class x y width height confidence`, with the centre and size as fractions of the image"
_DEVKIT_ROW = "`image score xmin ymin xmax ymax`"
_LARGEST_FRACTION = 2.0  # a box may reach past its image, but not this far


def read_save_txt(files: Sequence[Path], folder: Path) -> Candidates:
    """Read one file per image, named after it. The boxes stay fractions of their image's size."""
    table, images = array("d"), array("q")
    for index, file in enumerate(files):
        for where, words in _rows(file):
            if len(words) not in (6, 7):  # a seventh is the track id
                cause = "has no confidence" if len(words) == 5 else f"has {len(words)} values"
                raise UserError(f"{where} {cause}. Expected {_SAVE_TXT_ROW}, as save_conf=True writes it.")
            label, *box, score = row = _numbers(words[:6], where, _SAVE_TXT_ROW)
            if not 0 <= score <= 1:
                raise UserError(f"{where} has {score:g} for a confidence. Predict with save_conf=True.")
            if not label.is_integer() or max(box) > _LARGEST_FRACTION:
                raise UserError(f"{where} is not {_SAVE_TXT_ROW}.")
            table.extend(row)
            images.append(index)
    rows = np.frombuffer(table).reshape(-1, 6)
    labels, classes = np.unique(rows[:, 0], return_inverse=True)
    centres, half_sizes = rows[:, 1:3], rows[:, 3:5] / 2
    boxes = np.hstack([centres - half_sizes, centres + half_sizes])
    names = [file.relative_to(folder).with_suffix("").as_posix() for file in files]
    return Candidates(
        Detections(boxes, rows[:, 5].copy(), classes, images=np.frombuffer(images, np.int64)),
        image_ids=names,
        file_names=names,
        category_ids=[str(int(label)) for label in labels],
    )


def read_devkit(files: Sequence[Path]) -> Candidates:
    """Read one file per class, named as in `comp4_det_test_CLASS.txt`, whose corners count from 1."""
    table, images, classes = array("d"), array("q"), array("q")
    stems: dict[str, int] = {}
    class_names: dict[str, int] = {}
    first_file: dict[tuple[str, int], Path] = {}
    for file in files:
        name = DEVKIT_NAME.sub(r"\g<name>", file.name)
        label = class_names.setdefault(name, len(class_names))
        for where, words in _rows(file):
            if len(words) < 6:
                raise UserError(f"{where} has {len(words)} values. Expected {_DEVKIT_ROW}.")
            stem = " ".join(words[:-5])
            if (first := first_file.setdefault((stem, label), file)) != file:
                raise UserError(f"{first} and {file} both have {name!r} for {stem!r}. Keep one set of files.")
            table.extend(_numbers(words[-5:], where, _DEVKIT_ROW))
            images.append(stems.setdefault(stem, len(stems)))
            classes.append(label)
    rows = np.frombuffer(table).reshape(-1, 5)
    detections = Detections(
        rows[:, 1:] - (1, 1, 0, 0),
        rows[:, 0].copy(),
        np.frombuffer(classes, np.int64),
        images=np.frombuffer(images, np.int64),
    )
    return Candidates(detections, list(stems), list(class_names), file_names=list(stems))


def _rows(file: Path) -> Iterator[tuple[str, list[str]]]:
    """Each line's place, for messages, and its words; without the blank lines."""
    content = file.read_bytes()
    try:
        text = content.decode(json.detect_encoding(content))
    except UnicodeDecodeError as error:
        raise UserError(f"{file} cannot be read as text ({error}). Save it as UTF-8.") from None
    for number, line in enumerate(text.splitlines(), 1):
        if words := line.split():
            yield f"Line {number} of {file}", words


def _numbers(words: Sequence[str], where: str, expected: str) -> list[float]:
    try:
        values = [float(word) for word in words]
    except ValueError:
        values = [math.nan]
    if not all(map(math.isfinite, values)):
        raise UserError(f"{where} holds {' '.join(words)!r:.80}, not finite numbers. Expected {expected}.")
    return values
