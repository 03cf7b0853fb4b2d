"""Small datasets and detections, built in memory."""

from pathlib import Path

import numpy as np

from softer_iou.data import Dataset, ImageRecord
from softer_iou.postprocess import Detections


def record(image_id, boxes, classes=None, crowd=None, difficult=None):
    boxes = np.array(boxes, float).reshape(-1, 4)
    classes, crowd, difficult = (
        np.zeros(len(boxes), kind) if values is None else np.array(values, kind)
        for values, kind in [(classes, np.int64), (crowd, bool), (difficult, bool)]
    )
    areas = (boxes[:, 2:] - boxes[:, :2]).prod(axis=1)
    return ImageRecord(
        image_id, Path(f"{image_id}.jpg"), 400, 400, boxes, classes, crowd, difficult, areas, None, None, True
    )


def dataset(records, names=("a",), format="coco"):
    return Dataset(records, tuple(names), tuple(range(len(names))), format, "val")


def random_case(seed, format="coco", copies=4):
    """Whole-number boxes and coarse scores, so that ties abound. Class "d" is detected but never labelled."""
    rng = np.random.default_rng(seed)
    records, rows = [], []
    for index, image_id in enumerate(rng.permutation(50)[:6].tolist()):
        count = rng.integers(index == 0, 7)
        corners = rng.integers(0, 6, (count, 2)) * 8
        boxes = np.hstack([corners, corners + rng.choice([16, 32, 40, 96, 120], (count, 2))])
        classes = rng.integers(0, 3, count)
        crowd = (rng.random(count) < 0.15) & (format == "coco")
        records.append(record(image_id, boxes, classes, crowd, rng.random(count) < 0.15))
        for box, label in zip(boxes.repeat(copies, axis=0), classes.repeat(copies), strict=True):
            label = label if rng.random() < 0.8 else rng.integers(0, 4)
            rows.append([*(box + rng.integers(-3, 4, 4) * 2), rng.integers(1, 20) / 20, label, index])
    table = np.array(rows)
    detections = Detections(table[:, :4], table[:, 4], table[:, 5], images=table[:, 6])
    return detections, dataset(records, "abcd", format)
