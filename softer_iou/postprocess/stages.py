"""The built-in stages."""

from functools import partial

import torch

from softer_iou import ops
from softer_iou.ops.settings import check_settings
from softer_iou.postprocess.detections import Detections
from softer_iou.postprocess.registry import register_stage

built_in = partial(register_stage, check=check_settings)


def best_first(detections: Detections, k: int | None = None) -> Detections:
    """The finite rows by image and then by score, at most `k` an image."""
    order = ops.rank(detections.boxes, detections.scores, detections.images, k)
    return detections if torch.equal(order, torch.arange(len(detections))) else detections[order]


@built_in()
def threshold(detections: Detections, min_score: float = 0.05) -> Detections:
    """Drop rows whose score is under `min_score`."""
    return detections[detections.scores >= min_score]


@built_in()
def top(detections: Detections, k: int = 100) -> Detections:
    """Keep the best `k` rows of each image."""
    return best_first(detections, k)


@built_in(suppresses=True, stops_early=True)
def nms(
    detections: Detections,
    iou_threshold: float = 0.5,
    agnostic: bool = False,
    overlap: str = "iou",
    max_output: int | None = None,
) -> Detections:
    """Greedy NMS."""
    d = detections
    classes = None if agnostic else d.classes
    return d[
        ops.nms(
            d.boxes, d.scores, iou_threshold, classes, images=d.images, max_output=max_output, overlap=overlap
        )
    ]
