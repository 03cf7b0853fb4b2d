"""Results files: opening any tool's, and writing COCO's."""

import json
import os
from collections.abc import Callable, Iterable, Iterator, Sequence
from contextlib import contextmanager
from dataclasses import dataclass, replace
from functools import cached_property
from itertools import chain, repeat
from pathlib import Path
from typing import Any, Literal

import numpy as np
import torch

from softer_iou.data import Dataset
from softer_iou.errors import UserError
from softer_iou.evaluation.coco import to_xywh
from softer_iou.evaluation.results_json import NUMBERS, read_json
from softer_iou.evaluation.results_text import DEVKIT_NAME, read_devkit, read_save_txt
from softer_iou.files import atomic_write
from softer_iou.postprocess import Detections
from softer_iou.postprocess.candidates_file import Candidates

_ROWS_AT_ONCE = 10_000
_USUAL_FILES = ("predictions.json", "coco_instances_results.json")


@dataclass
class Results:
    """A detector's boxes under its own names for images and classes, before they are tied to anything.

    Attributes:
        path: The file or folder that they came from.
        candidates: The boxes, as corners.
        stored_as: How the file gives a box. With "fractions", the corners are fractions of the image's size.
    """

    path: Path
    candidates: Candidates
    stored_as: Literal["xywh", "corners", "fractions"] = "corners"

    def rows_of(self, image: int) -> np.ndarray:
        """The rows of one of `candidates.image_ids`, in stored order."""
        order, starts = self._by_image
        return order[starts[image] : starts[image + 1]]

    def forget_boxes(self) -> None:
        """Free the boxes' memory, once all that are needed have been copied out."""
        self.candidates = replace(self.candidates, detections=Detections([], [], []))
        vars(self).pop("_by_image", None)

    @cached_property
    def _by_image(self) -> tuple[np.ndarray, np.ndarray]:
        images = self.candidates.detections.images.numpy()
        counts = np.bincount(images, minlength=len(self.candidates.image_ids))
        return np.argsort(images, kind="stable"), np.append(0, np.cumsum(counts))


def open_results(path: str | Path) -> Results:
    """Read a results file or folder in any of the forms that docs/formats.md lists.

    Raises:
        UserError: It is absent, in none of those forms, or damaged.
    """
    path = Path(path).expanduser()
    if path.is_dir():
        return _open_folder(path)
    if not path.exists():
        raise UserError(f"There is no results file or folder {path}.")
    if path.suffix.lower() == ".npz":
        return Results(path, Candidates.load(path))
    if DEVKIT_NAME.fullmatch(path.name):
        return Results(path, read_devkit([path]))
    return Results(path, read_json(path), "xywh")


def _open_folder(folder: Path) -> Results:
    if usual := next((folder / name for name in _USUAL_FILES if (folder / name).is_file()), None):
        return open_results(usual)
    inner = folder / "labels" if (folder / "labels").is_dir() else folder
    files = [
        file
        for file in sorted(inner.rglob("*"))
        if file.suffix.lower() == ".txt"
        and file.name != "classes.txt"
        and not any(part.startswith(".") for part in file.relative_to(inner).parts)
    ]
    if not files:
        raise UserError(
            f"{folder} holds no results: neither predictions.json, nor a text file per image as Ultralytics' "
            "save_txt writes, nor the VOC devkit's comp4_det_*.txt. Name the results file itself."
        )
    if devkit := [
        file for file in files if DEVKIT_NAME.fullmatch(file.name) and file.name.startswith("comp")
    ]:
        return Results(folder, read_devkit(devkit))
    return Results(folder, read_save_txt(files, inner), "fractions")


def write_results(path: str | Path, detections: Detections, dataset: Dataset) -> None:
    """Write `detections` under the dataset's own image and category ids, unrounded.

    Beside COCO's keys, an entry has `file_name`, `category_name` and `class_score`, and `pred_iou` and
    `box_std` (of x1, y1, x2, y2, in pixels) where the detections have them.
    """
    image_ids = [image.id for image in dataset.images]
    file_names = [as_text(image.path) for image in dataset.images]
    with results_writer(path) as write:
        for start in range(0, len(detections), _ROWS_AT_ONCE):
            part = detections[torch.arange(start, min(start + _ROWS_AT_ONCE, len(detections)))]
            entries = result_entries(part, image_ids, dataset.category_ids, dataset.class_names)
            images = part.images.tolist()
            write(entry | {"file_name": file_names[i]} for entry, i in zip(entries, images, strict=True))


def as_text(path: str | Path) -> str:
    """A path as valid Unicode, which a name in another encoding is not."""
    return os.fsencode(path).decode(errors="replace")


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
    for key, (name, _) in NUMBERS.items():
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
