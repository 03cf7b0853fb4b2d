"""COCO's average precision, and its kinds of error. Crowds and `difficult` objects are ignore regions."""

from typing import Any

import hotcoco
import numpy as np

from softer_iou.evaluation.matching import Matches
from softer_iou.evaluation.protocol import IOU_THRESHOLDS, METRICS
from softer_iou.evaluation.truth import Truth
from softer_iou.postprocess import Detections

__all__ = ["IOU_THRESHOLDS", "METRICS", "CocoEvaluator", "mean_percent", "summarize", "to_xywh"]

_BY_AREA = ("AP", "APs", "APm", "APl")  # the metric of each area range


def to_xywh(boxes: np.ndarray) -> np.ndarray:
    """Corners to COCO's (x, y, width, height)."""
    return np.hstack([boxes[:, :2], boxes[:, 2:] - boxes[:, :2]])


def mean_percent(precision: np.ndarray) -> float | None:
    """The mean on a scale of 0 to 100, without the -1s that stand for no labels; None if all are."""
    scored = precision[precision >= 0]
    return 100 * float(scored.mean()) if scored.size else None


def summarize(precision: np.ndarray) -> dict[str, Any]:
    """Every metric of `METRICS`, from `CocoEvaluator.precision` or one class of it."""
    return {name: mean_percent(precision[ious, ..., area]) for name, (ious, area) in METRICS.items()}


class CocoEvaluator:
    """Scores detections whose `images` index the dataset that `truth` was built from."""

    def __init__(self, truth: Truth) -> None:
        self.truth = truth

    def precision(self, detections: Detections, classes: np.ndarray | None = None) -> np.ndarray:
        """Interpolated precision by (IoU threshold, recall, class, area range); -1 without labels.

        `classes` are the indices of the classes to give; by default all.
        """
        classes = np.arange(self.truth.num_classes) if classes is None else classes
        by_area = [Matches.of(detections, self.truth, name).precision(classes) for name in _BY_AREA]
        return np.stack(by_area, axis=-1)

    def error_types(self, detections: Detections) -> dict[str, float]:
        """The points of AP50 that mending each kind of error would gain (TIDE, Bolya et al. 2020)."""
        truth, detections = self.truth, detections.to("cpu")
        used = np.union1d(truth.classes, detections.classes.numpy())
        # Ids are renumbered from 1: the protocol takes 0 for "unmatched", and users' ids can be anything.
        labels = hotcoco.COCO.from_arrays(
            [{"id": i + 1, "width": 0, "height": 0} for i in range(truth.num_images)],
            [{"id": i + 1, "name": str(i)} for i in used.tolist()],
            truth.image_ranks[truth.images] + 1,
            truth.classes + 1,
            to_xywh(truth.boxes),
            area=truth.areas,
            iscrowd=truth.ignored,
        )
        table = np.column_stack(
            [
                truth.image_ranks[detections.images.numpy()] + 1,
                to_xywh(detections.boxes.detach().double().numpy()),
                detections.scores.detach().double().numpy(),
                detections.classes.numpy() + 1,
            ]
        )
        evaluation = hotcoco.COCOeval(labels, labels.load_res(table), "bbox")
        evaluation.params.max_dets = [truth.cap]
        evaluation.evaluate()
        return {kind: 100 * gain for kind, gain in evaluation.tide_errors()["delta_ap"].items()}
