"""Writing a new dataset, image by image, in any format that is read."""

import shutil
from collections.abc import Sequence
from pathlib import Path

import numpy as np
from PIL import Image

from softer_iou.data.coco import write_coco
from softer_iou.data.images import is_plain
from softer_iou.data.records import Dataset, Format, ImageRecord
from softer_iou.data.voc_xml import write_voc
from softer_iou.data.yolo_rows import write_yolo
from softer_iou.files import atomic_write

_FORMATS = {"coco": ("images", write_coco), "voc": ("JPEGImages", write_voc), "yolo": ("images", write_yolo)}
_SMALLEST_SIDE = 2  # pixels; VOC's whole-numbered corners cannot hold a thinner box


class DatasetWriter:
    """Gathers images in `folder`, and writes their labels on `close`."""

    def __init__(self, folder: Path, format_: Format, class_names: Sequence[str]) -> None:
        self._folder, (self._images, self._write) = folder, _FORMATS[format_]
        self._dataset = Dataset([], tuple(class_names), tuple(range(len(class_names))), format_, "all")

    def add(
        self, stem: str, rgb: np.ndarray, file: Path | None, boxes: np.ndarray, classes: np.ndarray
    ) -> None:
        """Add an image under a new stem, with (n, 4) boxes in its pixels, which are clipped to it.

        Its `file` is copied if every tool shows that as `rgb`. Otherwise the pixels are saved: as PNG, or
        for a frame or page, which has no file of its own, as JPEG.
        """
        is_copied = file is not None and is_plain(file)
        suffix = ".jpg" if file is None else file.suffix.lower() if is_copied else ".png"
        path, (height, width) = self._folder / self._images / f"{stem}{suffix}", rgb.shape[:2]
        with atomic_write(path) as target:
            if file and is_copied:
                with file.open("rb") as original:
                    shutil.copyfileobj(original, target)
            else:
                Image.fromarray(rgb).save(target, "PNG" if file else "JPEG", quality=95)
        limits = np.array([width, height])
        starts = boxes[:, :2].astype(np.float64).clip(0, np.maximum(limits - _SMALLEST_SIDE, 0))
        ends = boxes[:, 2:].clip(starts + _SMALLEST_SIDE, limits)
        flags, areas = np.zeros(len(boxes), bool), (ends - starts).prod(1)
        labels = np.hstack([starts, ends]), classes, flags, flags, areas
        self._dataset.images.append(ImageRecord(stem, path, width, height, *labels))

    def close(self) -> None:
        self._write(self._folder, self._dataset)
