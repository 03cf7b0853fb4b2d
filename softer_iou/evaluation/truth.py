"""A dataset's labels as flat arrays, and the order in which detections are scored against them."""

import math
from dataclasses import dataclass

import numpy as np

from softer_iou.data import Dataset
from softer_iou.ops.kernels.jit import kernel
from softer_iou.ops.kernels.sorting import by_score
from softer_iou.postprocess import Detections

COCO_CAP = 100


def max_detections(dataset: Dataset) -> int:
    """How many detections per image count: COCO's 100, unless an image has more objects than that.

    Then it is twice the largest count, rounded up to the next hundred.
    """
    most = max((len(image.boxes) for image in dataset.images), default=0)
    return COCO_CAP if most <= COCO_CAP else COCO_CAP * math.ceil(2 * most / COCO_CAP)


@kernel
def overlap(box: np.ndarray, truth: np.ndarray, region: bool) -> float:
    """IoU of two boxes; with `region`, the share of `box` that lies inside `truth`."""
    width = min(box[2], truth[2]) - max(box[0], truth[0])
    height = min(box[3], truth[3]) - max(box[1], truth[1])
    if width <= 0 or height <= 0:
        return 0.0
    shared, own = width * height, (box[2] - box[0]) * (box[3] - box[1])
    return shared / (own if region else own + (truth[2] - truth[0]) * (truth[3] - truth[1]) - shared)


@kernel
def _nearest(
    boxes: np.ndarray, spans: np.ndarray, gt_boxes: np.ndarray, gt_crowd: np.ndarray
) -> tuple[np.ndarray, np.ndarray]:
    rows, ious = np.full(len(boxes), -1), np.zeros(len(boxes))
    for i in range(len(boxes)):
        for row in range(spans[i, 0], spans[i, 1]):
            iou = overlap(boxes[i], gt_boxes[row], gt_crowd[row])
            if iou > ious[i]:
                rows[i], ious[i] = row, iou
    return rows, ious


@dataclass(frozen=True)
class Ranked:
    """Detections as float64 arrays, by class, then best first."""

    rows: np.ndarray  # each one's row in the Detections that it came from
    boxes: np.ndarray
    scores: np.ndarray
    classes: np.ndarray
    images: np.ndarray
    spans: np.ndarray  # (n, 2): the range of `Truth` rows with the same image and class


class Truth:
    """Every labelled object of a dataset, ordered by image and class. Build it once to score many results."""

    def __init__(self, dataset: Dataset) -> None:
        records = dataset.images
        self.num_images, self.num_classes = len(records), len(dataset.class_names)
        self.cap = max_detections(dataset)
        # pycocotools breaks ties between scores by image id, so the dataset's order must not matter.
        by_id = sorted(range(len(records)), key=lambda i: (isinstance(records[i].id, str), records[i].id))
        self.image_ranks = np.argsort(by_id)
        images = np.repeat(np.arange(len(records)), [len(record.boxes) for record in records])
        classes = np.concatenate([record.classes for record in records])
        order = self.order = np.lexsort((classes, images))  # each row's place among the dataset's objects
        self.images, self.classes = images[order], classes[order]
        self.boxes, self.areas, self.crowd, difficult = (
            np.concatenate([getattr(record, name) for record in records])[order]
            for name in ("boxes", "areas", "crowd", "difficult")
        )
        self.ignored = self.crowd | difficult
        self._groups = self.images * self.num_classes + self.classes

    def rank(self, detections: Detections) -> Ranked:
        """Put `detections` in scoring order. Ties go to the lower image id, then the earlier row."""
        detections = detections.to("cpu")
        scores = detections.scores.detach().double().numpy()
        classes, images = detections.classes.numpy(), detections.images.numpy()
        by_image = np.argsort(self.image_ranks[images], kind="stable")
        rows = by_score(by_image, np.ascontiguousarray(scores), np.ascontiguousarray(classes))
        groups = images[rows] * self.num_classes + classes[rows]
        spans = np.stack([np.searchsorted(self._groups, groups + end) for end in (0, 1)], axis=1)
        boxes = detections.boxes.detach()[rows].double().numpy()
        return Ranked(rows, boxes, scores[rows], classes[rows], images[rows], spans)

    def nearest(self, ranked: Ranked) -> tuple[np.ndarray, np.ndarray]:
        """For each detection, the object of its class that it overlaps most (or -1), and that overlap."""
        return _nearest(ranked.boxes, ranked.spans, self.boxes, self.crowd)
