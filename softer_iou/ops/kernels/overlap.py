"""How much one box overlaps 16 others, and how much that lowers a score."""

from typing import Any

import numpy as np

from softer_iou.ops.kernels.jit import inline
from softer_iou.ops.kernels.lanes import exp, maximum, minimum, where
from softer_iou.ops.settings import METHODS

Box = tuple[Any, Any, Any, Any]  # x1, y1, x2, y2: four numbers, or four vectors
Curve = tuple[int, float, float, float, float]  # index in METHODS, sigma, iou_threshold, b, c

_LINEAR, _GAUSSIAN = METHODS.index("linear"), METHODS.index("gaussian")


@inline
def area(box: Box) -> Any:
    return (box[2] - box[0]) * (box[3] - box[1])


@inline
def intersection(box: Box, others: Box) -> Any:
    width = maximum(minimum(others[2], box[2]) - maximum(others[0], box[0]), 0.0)
    height = maximum(minimum(others[3], box[3]) - maximum(others[1], box[1]), 0.0)
    return width * height


@inline
def overlap(box: Box, others: Box, diou: bool) -> Any:
    """IoU, rounded step for step as torchvision's, or DIoU. Never negative and never NaN."""
    shared = intersection(box, others)
    result = shared / (area(box) + area(others) - shared)
    if diou:
        dx = ((others[0] - box[0]) + (others[2] - box[2])) * 0.5
        dy = ((others[1] - box[1]) + (others[3] - box[3])) * 0.5
        width = maximum(others[2], box[2]) - minimum(others[0], box[0])
        height = maximum(others[3], box[3]) - minimum(others[1], box[1])
        result = result - (dx * dx + dy * dy) / (width * width + height * height)
    return maximum(result, 0.0)


@inline
def decay(u: Any, curve: Curve) -> Any:
    """Soft-NMS's factor for the overlap `u`: from 0 to 1, and exactly 1 where `u` is 0."""
    method, sigma, iou_threshold, b, c = curve
    if method == _GAUSSIAN:
        return exp(u * u * (-1.0 / sigma))
    if method == _LINEAR:
        return where(u > iou_threshold, maximum(1.0 - u, 0.0), 1.0)
    return where(u > 0.0, minimum((1.0 - exp(exp(u * -c) * -b)) / -np.expm1(-b), 1.0), 1.0)
