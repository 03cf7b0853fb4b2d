"""COCO's average precision, through hotcoco. Crowds and `difficult` objects are ignore regions."""

from typing import Any

import hotcoco
import numpy as np

from softer_iou.evaluation.truth import Truth
from softer_iou.postprocess import Detections

IOU_THRESHOLDS = np.linspace(0.5, 0.95, 10)
RECALLS = np.linspace(0, 1, 101)
AREA_RANGES = np.array([[0, 1e5], [0, 32], [32, 96], [96, 1e5]]) ** 2
# Each metric's IoU thresholds and area range, as indices into the two arrays above.
METRICS = {
    "AP": (slice(None), 0),
    "AP50": (slice(0, 1), 0),
    "AP75": (slice(5, 6), 0),
    "AP90": (slice(8, 9), 0),
    "APs": (slice(None), 1),
    "APm": (slice(None), 2),
    "APl": (slice(None), 3),
}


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
        # Ids are renumbered from 1: the protocol takes 0 for "unmatched", and users' ids can be anything.
        self._labels = hotcoco.COCO.from_arrays(
            [{"id": i + 1, "width": 0, "height": 0} for i in range(truth.num_images)],
            [{"id": i + 1, "name": str(i)} for i in range(truth.num_classes)],
            truth.image_ranks[truth.images] + 1,
            truth.classes + 1,
            to_xywh(truth.boxes),
            area=truth.areas,
            iscrowd=truth.ignored,
        )

    def precision(self, detections: Detections) -> np.ndarray:
        """Interpolated precision by (IoU threshold, recall, class, area range); -1 without labels."""
        evaluation = self._match(detections)
        evaluation.accumulate()
        return np.asarray((evaluation.eval or {})["precision"])[..., -1]

    def error_types(self, detections: Detections) -> dict[str, float]:
        """The points of AP50 that mending each kind of error would gain (TIDE, Bolya et al. 2020)."""
        return {kind: 100 * gain for kind, gain in self._match(detections).tide_errors()["delta_ap"].items()}

    def _match(self, detections: Detections) -> hotcoco.COCOeval:
        detections = detections.to("cpu")
        table = np.column_stack(
            [
                self.truth.image_ranks[detections.images.numpy()] + 1,
                to_xywh(detections.boxes.detach().double().numpy()),
                detections.scores.detach().double().numpy(),
                detections.classes.numpy() + 1,
            ]
        )
        evaluation = hotcoco.COCOeval(self._labels, self._labels.load_res(table), "bbox")
        evaluation.params.max_dets = [self.truth.cap]
        evaluation.evaluate()
        return evaluation
