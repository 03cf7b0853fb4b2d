"""Holding labels against their images, which turns them into records."""

from collections.abc import Sequence
from functools import cached_property
from pathlib import Path

import numpy as np

from softer_iou.data.images import (
    FULL_RANGE,
    ImageError,
    ImageHeader,
    find_white_level,
    inspect_image,
    may_be_deep,
)
from softer_iou.data.labels import Label, LabelledImage, Reader
from softer_iou.data.problems import Problems
from softer_iou.data.records import Dataset, ImageRecord

MAX_OBJECTS = 10_000
_SLACK = 2  # pixels that a box may stick out by through rounding and 1-based corners


class Checker:
    """Builds a reader's splits. What is at fault goes to `problems` and is left out of the result."""

    def __init__(self, reader: Reader, problems: Problems, need_images: bool = True) -> None:
        self._reader, self._problems, self._need_images = reader, problems, need_images
        self._class_index = {name: index for index, name in enumerate(reader.class_names)}
        self._spellings: dict[str, str] = {}

    def dataset(self, split: str) -> Dataset:
        reader = self._reader
        records = [self._record(entry) for entry in self._distinct(reader.read(split, self._problems))]
        images = [record for record in records if record is not None]
        white = self._white_level if any(may_be_deep(image.path) for image in images) else FULL_RANGE
        return Dataset(images, reader.class_names, reader.category_ids(split), reader.format, split, white)

    @cached_property
    def _white_level(self) -> int:
        reader = self._reader
        return find_white_level(
            {each.path for name in reader.splits for each in reader.read(name, Problems())}
        )

    def _distinct(self, entries: Sequence[LabelledImage]) -> list[LabelledImage]:
        """Results name an image by its id, so within a split each id and each file must occur once."""
        by_id: dict[str, LabelledImage] = {}
        by_path: dict[Path, LabelledImage] = {}
        for entry in entries:
            first = by_id.get(str(entry.id)) or by_path.get(entry.path)
            if first is None:
                by_id[str(entry.id)] = by_path[entry.path] = entry
            elif first == entry:
                self._problems.warn(entry.path, "image listed twice in a split; used once")
            elif first.path == entry.path:
                cause = "image with two sets of labels; merge them, or correct the file name"
                self._problems.error(entry.label_file, cause, str(entry.path))
            else:
                cause = "images that share an id (in VOC and YOLO, the file stem); make the ids distinct"
                self._problems.error(entry.label_file, cause, f"{entry.id!r}: {first.path} and {entry.path}")
        return list(by_id.values())

    def _record(self, entry: LabelledImage) -> ImageRecord | None:
        header = self._header(entry)
        labels = [label for label in entry.labels if self._has_extent(label, entry)]
        for name in dict.fromkeys(label.name for label in labels):
            if (usual := self._spellings.setdefault(name.casefold(), name)) != name:
                cause = "class names that differ only in letter case; kept as two classes"
                self._problems.warn(entry.label_file, cause, f"{name!r} and {usual!r}")
        if len(labels) > MAX_OBJECTS:
            cause = f"image with more than {MAX_OBJECTS:,} objects; cut it into tiles"
            self._problems.error(entry.label_file, cause, entry.path.name)
        if header is None:
            return None
        boxes = np.array([label.box for label in labels], dtype=np.float64).reshape(-1, 4)
        upright = self._is_upright(entry, header, boxes)
        width, height = header.upright if upright else header.stored
        if self._reader.format == "voc":
            boxes[:, :2] -= 1
        elif self._reader.format == "yolo":
            boxes *= (width, height, width, height)
        self._check_size(entry, header)
        self._check_boxes(entry, labels, boxes, width, height)
        box_areas = (boxes[:, 2] - boxes[:, 0]) * (boxes[:, 3] - boxes[:, 1])
        areas = [
            each.area if each.area and each.area > 0 else box
            for each, box in zip(labels, box_areas, strict=True)
        ]
        segmentations = [label.segmentation for label in labels]
        keypoints = [label.keypoints for label in labels]
        return ImageRecord(
            entry.id,
            entry.path,
            width,
            height,
            boxes,
            classes=np.array([self._class_index[label.name] for label in labels], dtype=np.int64),
            crowd=np.array([label.crowd for label in labels], dtype=bool),
            difficult=np.array([label.difficult for label in labels], dtype=bool),
            areas=np.array(areas, dtype=np.float64),
            segmentations=segmentations if any(segmentations) else None,
            keypoints=keypoints if any(keypoints) else None,
            apply_exif=upright,
        )

    def _header(self, entry: LabelledImage) -> ImageHeader | None:
        if entry.found:
            try:
                return inspect_image(entry.path)
            except ImageError as error:
                self._problems.error(
                    entry.path, "image that cannot be used; replace or remove it", error.reason
                )
        elif entry.size and not self._need_images:
            return ImageHeader(entry.size, entry.size, turned=False)
        else:
            cause = "labels whose image is missing; restore the image or delete the labels"
            self._problems.error(entry.label_file, cause, entry.path.name)
        return None

    def _has_extent(self, label: Label, entry: LabelledImage) -> bool:
        x1, y1, x2, y2 = label.box
        if x2 < x1 or y2 < y1:
            cause = "box with a negative width or height; correct or delete it"
            self._problems.error(entry.label_file, cause, f"{label.where} of {entry.path.name}")
        elif x2 == x1 or y2 == y1:
            self._problems.warn(
                entry.label_file, "zero-size box; dropped", f"{label.where} of {entry.path.name}"
            )
        return x2 > x1 and y2 > y1

    def _is_upright(self, entry: LabelledImage, header: ImageHeader, boxes: np.ndarray) -> bool:
        """Whether the labels were drawn after the EXIF turn: told by where boxes fit, else by the size."""
        if not header.turned:
            return True
        if header.upright != header.stored:
            far_corner = boxes[:, 2:].max(axis=0, initial=0) - _SLACK
            fits_upright, fits_stored = (
                (far_corner <= size).all() for size in (header.upright, header.stored)
            )
            if fits_upright != fits_stored:
                if entry.size == (header.stored if fits_upright else header.upright):
                    cause = "EXIF rotation, and a stated size that the boxes contradict; the boxes decide"
                    self._problems.warn(entry.path, cause, "upright" if fits_upright else "as stored")
                return bool(fits_upright)
            if entry.size in (header.upright, header.stored):
                return entry.size == header.upright
        if len(boxes):
            self._problems.warn(
                entry.path,
                "EXIF rotation, and labels that fit the image either way; taken as drawn on the upright "
                "image (if they were not, remove the image's orientation tag)",
            )
        return True

    def _check_size(self, entry: LabelledImage, header: ImageHeader) -> None:
        if entry.size is None or entry.size in (header.stored, header.upright):
            return
        detail = "{}x{} is stated for {} ({}x{})".format(*entry.size, entry.path.name, *header.upright)
        cause = "stated size that is not the image's"
        if self._reader.format == "voc":  # its tools often write a wrong size beside right boxes
            self._problems.warn(entry.label_file, f"{cause}; the image's is used", detail)
        else:
            cause += "; correct it, and the boxes if the image was resized"
            self._problems.error(entry.label_file, cause, detail)

    def _check_boxes(
        self, entry: LabelledImage, labels: Sequence[Label], boxes: np.ndarray, width: int, height: int
    ) -> None:
        file, image = entry.label_file, f"{entry.path.name} ({width}x{height})"
        for label, (x1, y1, x2, y2) in zip(labels, boxes.tolist(), strict=True):
            overhang = max(-x1, -y1, x2 - width, y2 - height)
            if x1 >= width or y1 >= height or x2 <= 0 or y2 <= 0 or overhang > 10 * max(width, height):
                cause = "box outside its image; correct or delete it"
                self._problems.error(file, cause, f"{label.where} of {image}")
            elif overhang > _SLACK:
                cause = "box that reaches past the edge of its image; kept"
                self._problems.warn(file, cause, f"{label.where} of {image}")
            elif max(x2 - x1, y2 - y1) < 1:
                cause = "box smaller than a pixel, as if in other units; kept"
                self._problems.warn(file, cause, f"{label.where} of {image}")
