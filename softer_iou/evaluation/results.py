"""The COCO results file: a JSON list with one entry per detection."""

import io
import json
import re
from array import array
from collections.abc import Callable, Iterable, Iterator, Sequence
from contextlib import contextmanager
from itertools import chain, repeat
from pathlib import Path
from typing import Any, TextIO

import numpy as np
import torch

from softer_iou.data import Dataset
from softer_iou.errors import UserError
from softer_iou.evaluation.align import align, locate_images
from softer_iou.evaluation.coco import to_xywh
from softer_iou.files import atomic_write
from softer_iou.postprocess import Detections
from softer_iou.postprocess.candidates_file import Candidates

# Each numeric key of an entry: its field in Detections, and how many numbers it holds.
_NUMBERS = {
    "bbox": ("boxes", 4),
    "score": ("scores", 1),
    "class_score": ("class_scores", 1),
    "pred_iou": ("pred_iou", 1),
    "box_std": ("box_std", 4),
}
_EXAMPLE = '[{"image_id": 1, "category_id": 3, "bbox": [x, y, width, height], "score": 0.9}, ...]'
_ROWS_AT_ONCE = 10_000
_LONGEST_ENTRY = 2**24  # characters
_OPENING = re.compile(r"\s*\[\s*(?P<end>\])?")
_SEPARATOR = re.compile(r"\s*(,\s*|(?P<end>\]))")


def write_results(path: str | Path, detections: Detections, dataset: Dataset) -> None:
    """Write `detections` under the dataset's own image and category ids, unrounded.

    Beside COCO's keys, an entry has `category_name` and `class_score`, and `pred_iou` and `box_std`
    (of x1, y1, x2, y2, in pixels) where the detections have them.
    """
    image_ids = [image.id for image in dataset.images]
    with results_writer(path) as write:
        for start in range(0, len(detections), _ROWS_AT_ONCE):
            part = detections[torch.arange(start, min(start + _ROWS_AT_ONCE, len(detections)))]
            write(result_entries(part, image_ids, dataset.category_ids, dataset.class_names))


def result_entries(
    detections: Detections, image_ids: Sequence[Any], category_ids: Sequence[Any], class_names: Sequence[str]
) -> list[dict[str, Any]]:
    """The entries of a results file, under the ids that `images` and `classes` index."""
    detections = detections.to("cpu")
    columns = {
        "image_id": [image_ids[index] for index in detections.images.tolist()],
        "category_id": [category_ids[index] for index in detections.classes.tolist()],
        "category_name": [class_names[index] for index in detections.classes.tolist()],
    }
    for key, (name, _) in _NUMBERS.items():
        if (column := getattr(detections, name)) is not None:
            values = column.detach().double().numpy()
            columns[key] = (to_xywh(values) if key == "bbox" else values).tolist()
    return [dict(zip(columns, row, strict=True)) for row in zip(*columns.values(), strict=True)]


@contextmanager
def results_writer(path: str | Path) -> Iterator[Callable[[Iterable[dict[str, Any]]], None]]:
    """Yield a function that appends entries. The file appears, whole, when the block ends."""
    separators = chain([b"\n"], repeat(b",\n"))
    with atomic_write(path) as file:
        file.write(b"[")
        yield lambda entries: file.writelines(next(separators) + json.dumps(e).encode() for e in entries)
        file.write(b"\n]\n")


def read_results(path: str | Path, dataset: Dataset) -> Detections:
    """Read a results file as detections that index `dataset`'s images and classes.

    Classes match by `category_name` where every entry has one, and otherwise by `category_id`. Raises
    UserError for a malformed file, and for an image or class that the dataset does not have.
    """
    candidates = parse_results(path)
    found = locate_images(candidates, dataset)
    if unknown := [candidates.image_ids[index] for index in np.flatnonzero(found < 0)]:
        raise UserError(
            f"{len(unknown)} of the {len(found)} images in {path} are not in the split {dataset.split!r}, "
            f"such as {unknown[0]!r}; the split's ids look like {dataset.images[0].id!r}. "
            "Name the split that these results are for with --split."
        )
    return align(candidates, dataset)


def read_candidates(path: Path) -> Candidates:
    """Read a candidates file or, under any other suffix, a COCO results file."""
    return Candidates.load(path) if path.suffix.lower() == ".npz" else parse_results(path)


def parse_results(path: str | Path) -> Candidates:
    """Read a results file under its own ids. Entries go straight into arrays, so large files stay small."""
    columns = _Columns()
    try:
        with Path(path).open("rb") as file:
            for entry in _entries(io.TextIOWrapper(file, json.detect_encoding(file.peek()[:4]))):
                columns.take(entry)
        return columns.finish()
    except (ValueError, RecursionError) as error:
        broken = isinstance(error, json.JSONDecodeError)  # whose position counts from the window's start
        cause = f"its JSON breaks off or is invalid at entry {len(columns) + 1}" if broken else error
        raise UserError(f"{path} is not a COCO results file: {cause}. Expected {_EXAMPLE}") from error


def _entries(file: TextIO) -> Iterator[Any]:
    """The items of a JSON list, holding only a window of its text."""
    text, decoder = file.read(_LONGEST_ENTRY), json.JSONDecoder()
    if not (mark := _OPENING.match(text)):
        raise ValueError("it does not hold a list")
    while not mark["end"]:
        position = mark.end()
        if len(text) - position < _LONGEST_ENTRY and (more := file.read(_LONGEST_ENTRY)):
            text, position = text[position:] + more, 0
        entry, position = decoder.raw_decode(text, position)
        yield entry
        if not (mark := _SEPARATOR.match(text, position)):
            raise json.JSONDecodeError("no separator", text, position)
    if (text[mark.end() :] + file.read(_LONGEST_ENTRY)).strip():
        raise ValueError("more text follows the list")


class _Columns:
    """Gathers entries into one array per key."""

    def __init__(self) -> None:
        self.numbers = {key: array("d") for key in _NUMBERS}
        self.images, self.classes = array("q"), array("q")
        self.image_ids: dict[Any, int] = {}
        self.categories: dict[tuple[Any, Any], int] = {}

    def __len__(self) -> int:
        return len(self.images)

    def take(self, entry: Any) -> None:
        if not isinstance(entry, dict):
            raise ValueError(f"entry {len(self) + 1} is not an object")
        key = "image_id"
        try:
            image = self.image_ids.setdefault(entry[key], len(self.image_ids))
            name = entry.get("category_name")
            key = "category_id"
            category = (entry[key] if name is None else entry.get(key), name)
            self.classes.append(self.categories.setdefault(category, len(self.categories)))
            for key, (_, width) in _NUMBERS.items():
                value: Any = entry[key] if key in ("bbox", "score") else entry.get(key)
                if value is None and key not in ("bbox", "score"):
                    continue
                if width == 1:
                    self.numbers[key].append(value)
                elif len(value) == width:
                    self.numbers[key].extend(value)
                else:
                    raise TypeError
        except KeyError:
            raise ValueError(f"entry {len(self) + 1} has no {key!r}") from None
        except (TypeError, OverflowError):
            raise ValueError(f"entry {len(self) + 1} has the {key} {entry[key]!r:.80}") from None
        self.images.append(image)

    def finish(self) -> Candidates:
        fields = {}
        for key, (name, width) in _NUMBERS.items():
            values = np.frombuffer(self.numbers[key]).reshape(-1, width)
            if len(values) not in (0, len(self)):
                raise ValueError(f"only {len(values)} of its {len(self)} entries have {key!r}")
            if key in ("bbox", "score") and len(bad := np.flatnonzero(~np.isfinite(values).all(axis=1))):
                raise ValueError(f"entry {bad[0] + 1} has the {key} {values[bad[0]].squeeze().tolist()}")
            if key == "bbox":
                values[:, 2:] += values[:, :2]
            if len(values) or key in ("bbox", "score"):
                fields[name] = torch.from_numpy(values[:, 0] if width == 1 else values)
        images, classes = (torch.from_numpy(np.frombuffer(a, np.int64)) for a in (self.images, self.classes))
        named = all(name is not None for _, name in self.categories)
        return Candidates(
            Detections(**fields, classes=classes, images=images),
            image_ids=[str(image_id) for image_id in self.image_ids],
            class_names=[str(name) for _, name in self.categories] if named else [],
            category_ids=[str(category_id) for category_id, _ in self.categories],
        )
