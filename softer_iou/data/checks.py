"""Holding labels against their images, which turns them into records."""

import os
from collections import Counter
from collections.abc import Sequence
from pathlib import Path
from weakref import WeakKeyDictionary

import numpy as np

from softer_iou.data.frames import SLACK, check_size, drawn_upright, holds_corners
from softer_iou.data.images import (
    FULL_RANGE,
    ImageError,
    ImageHeader,
    find_white_level,
    inspect_image,
    may_be_deep,
)
from softer_iou.data.labels import NOT_THERE, Label, LabelledImage, Reader
from softer_iou.data.problems import Problems
from softer_iou.data.records import Dataset, ImageRecord

MAX_OBJECTS = 10_000

_white_levels: WeakKeyDictionary[Reader, int] = WeakKeyDictionary()  # finding one decodes every 16-bit file


class Checker:
    """Builds a reader's splits. What is at fault goes to `problems` and is left out of the result.

    Without `need_images`, an image may be absent if its labels state its size. `thorough` decodes each JPEG.
    """

    def __init__(
        self, reader: Reader, problems: Problems, need_images: bool = True, thorough: bool = False
    ) -> None:
        self._reader, self._problems = reader, problems
        self._need_images, self._thorough = need_images, thorough
        self._class_index = {name: index for index, name in enumerate(reader.class_names)}
        self._spellings: dict[str, str] = {}

    def dataset(self, split: str) -> Dataset:
        reader, problems = self._reader, self._problems
        entries = self._distinct(reader.read(split, problems))
        if not entries and split in ("train", "val") and not problems.errors:
            problems.error(reader.root, "split without images; restore them, or delete the split", split)
        largest = max(filter(None, (entry.size for entry in entries)), default=None)
        usable = [(entry, header) for entry in entries if (header := self._header(entry, largest))]
        upright = drawn_upright(usable, problems)
        images = [self._record(*pair, each) for pair, each in zip(usable, upright, strict=True)]
        if reader.format == "coco" and holds_corners(images):
            cause = "boxes that are corners, [x1, y1, x2, y2]; write each `bbox` as [x, y, width, height]"
            problems.error(entries[0].label_file, cause)
        sides = np.concatenate(
            [[], *(np.diff(each.boxes.reshape(-1, 2, 2), axis=1).max((1, 2)) for each in images)]
        )
        if len(sides) and np.median(sides) < 1 and not problems.errors:
            cause = "boxes that are mostly smaller than a pixel; correct their units"
            problems.error(reader.root, cause, split)
        white = self._white_level() if any(may_be_deep(image.path) for image in images) else FULL_RANGE
        return Dataset(images, reader.class_names, reader.category_ids(split), reader.format, split, white)

    def _white_level(self) -> int:
        reader = self._reader
        if reader not in _white_levels:
            paths = {each.path for split in reader.splits for each in reader.read(split, Problems())}
            _white_levels[reader] = find_white_level(paths)
        return _white_levels[reader]

    def _distinct(self, entries: Sequence[LabelledImage]) -> list[LabelledImage]:
        """Results name an image by its id, so within a split each id and each file must occur once."""
        if self._reader.format != "coco":
            self._separate_stems(entries)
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

    def _separate_stems(self, entries: Sequence[LabelledImage]) -> None:
        """Give `cam1/0001.jpg` and `cam2/0001.jpg` their paths as ids, if each has labels of its own."""
        paths = {entry.path for entry in entries}
        stems = Counter(path.stem for path in paths)
        if len(stems) == len(paths):
            return
        top = Path(os.path.commonpath(paths))
        owners: dict[Path, LabelledImage] = {}
        for entry in entries:
            if stems[entry.path.stem] > 1:
                own_id = entry.path.relative_to(top).with_suffix("").as_posix()
                first = owners.setdefault(entry.label_file, entry)
                entry.id = own_id if first is entry else first.id

    def _record(self, entry: LabelledImage, header: ImageHeader, upright: bool) -> ImageRecord:
        labels = [label for label in entry.labels if self._has_extent(label, entry)]
        for name in dict.fromkeys(label.name for label in labels):
            if (usual := self._spellings.setdefault(name.casefold(), name)) != name:
                cause = "class names that differ only in letter case; kept as two classes"
                self._problems.warn(entry.label_file, cause, f"{name!r} and {usual!r}")
        if len(labels) > MAX_OBJECTS:
            cause = f"image with more than {MAX_OBJECTS:,} objects; cut it into tiles"
            self._problems.error(entry.label_file, cause, entry.path.name)
        boxes = np.array([label.box for label in labels], dtype=np.float64).reshape(-1, 4)
        width, height = header.upright if upright else header.stored
        if self._reader.format == "voc":
            boxes[:, :2] -= 1
        elif self._reader.format == "yolo":
            boxes *= (width, height, width, height)
        check_size(entry, header, self._reader.format, self._problems)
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
            label_file=entry.label_file,
            places=[label.where for label in labels],
        )

    def _header(self, entry: LabelledImage, stand_in: tuple[int, int] | None) -> ImageHeader | None:
        """`stand_in` is the size for an absent image with neither size nor labels."""
        size = entry.size if entry.size or entry.labels else stand_in
        if entry.found:
            try:
                return inspect_image(entry.path, self._thorough)
            except ImageError as error:
                self._problems.error(
                    entry.path, "image that cannot be used; replace or remove it", error.reason
                )
        elif size and not self._need_images:
            return ImageHeader(size, size, turned=False)
        elif self._reader.format == "coco" and not (entry.size or entry.labels):
            self._problems.warn(entry.label_file, NOT_THERE, entry.path.name)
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

    def _check_boxes(
        self, entry: LabelledImage, labels: Sequence[Label], boxes: np.ndarray, width: int, height: int
    ) -> None:
        file, image = entry.label_file, f"{entry.path.name} ({width}x{height})"
        for label, (x1, y1, x2, y2) in zip(labels, boxes.tolist(), strict=True):
            overhang = max(-x1, -y1, x2 - width, y2 - height)
            if x1 >= width or y1 >= height or x2 <= 0 or y2 <= 0 or overhang > 10 * max(width, height):
                cause = "box outside its image; correct or delete it"
                self._problems.error(file, cause, f"{label.where} of {image}")
            elif max(x2, y2) <= 2 and (x2 % 1 or y2 % 1) and self._reader.format != "yolo":
                cause = "box in fractions of the image's size, where pixels belong; multiply it by that size"
                self._problems.error(file, cause, f"{label.where} of {image}")
            elif overhang > SLACK:
                cause = "box that reaches past the edge of its image; kept"
                self._problems.warn(file, cause, f"{label.where} of {image}")
            elif max(x2 - x1, y2 - y1) < 1:
                cause = "box smaller than a pixel; kept"
                self._problems.warn(file, cause, f"{label.where} of {image}")
