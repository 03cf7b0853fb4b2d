"""The weighted mean of the boxes around each kept box."""

import numpy as np
from numpy import ndarray

from softer_iou.ops.kernels.forest import Forest, box_of, boxes_in, build_forest, find_nearby
from softer_iou.ops.kernels.jit import inline, kernel
from softer_iou.ops.kernels.lanes import WIDTH, as_float32, exp, load, total, where
from softer_iou.ops.kernels.overlap import Box, area, overlap
from softer_iou.ops.kernels.sorting import finite_rows

# The least σ, which keeps 1/σ² finite. Float64 boxes may be in degrees, where 1e-6 is ten centimetres.
_MIN_STD_FLOAT32, _MIN_STD_FLOAT64 = 1e-6, 1e-12


@kernel
def vote_shifts(
    kept: ndarray,
    kept_classes: ndarray,
    kept_images: ndarray,
    boxes: ndarray,
    scores: ndarray,
    classes: ndarray,
    images: ndarray,
    std: ndarray,
    sigma_t: float,
    score_power: float,
    threshold: float,
) -> ndarray:
    """How far the voters move each coordinate of `kept`. `std` is empty if it plays no part."""
    forest = build_forest(finite_rows(boxes, scores, -np.inf), boxes, classes, images)
    weights = np.empty((forest.leaves, 4, WIDTH), np.float32)
    weighed = np.zeros(forest.leaves, np.bool_)
    shifts, nearby = np.zeros((len(kept), 4), np.float32), np.empty(len(forest.above), np.int64)
    zero = load(np.zeros(WIDTH, np.float32), 0)
    min_std = _MIN_STD_FLOAT32 if boxes.itemsize == 4 else _MIN_STD_FLOAT64
    for k in range(len(kept)):
        root = _find_root(forest, classes, images, kept_classes[k], kept_images[k])
        if root < 0:
            continue
        box, sums, moments = box_of(kept, k), (zero, zero, zero, zero), (zero, zero, zero, zero)
        for i in range(find_nearby(forest, root, box, max(0.999 * threshold * area(box), 0.0), nearby)):
            node = nearby[i]
            if node >= forest.leaves:
                continue
            if not weighed[node]:
                _weigh(forest.members[node * WIDTH :], scores, std, min_std, score_power, weights[node])
                weighed[node] = True
            voters = boxes_in(forest.corners, node)
            u = as_float32(overlap(box, voters, False))
            voting = u > threshold
            closeness = where(voting, exp((1.0 - u) * (1.0 - u) * (-1.0 / sigma_t)), 0.0)
            a, b, c, d = boxes_in(weights, node)
            a, b, c, d = a * closeness, b * closeness, c * closeness, d * closeness
            sums = (sums[0] + a, sums[1] + b, sums[2] + c, sums[3] + d)
            moments = (
                moments[0] + a * where(voting, as_float32(voters[0] - box[0]), 0.0),
                moments[1] + b * where(voting, as_float32(voters[1] - box[1]), 0.0),
                moments[2] + c * where(voting, as_float32(voters[2] - box[2]), 0.0),
                moments[3] + d * where(voting, as_float32(voters[3] - box[3]), 0.0),
            )
        for side in range(4):
            shift = total(moments[side]) / total(sums[side])
            shifts[k, side] = shift if np.isfinite(shift) else 0.0
        _undo_inversion(box, shifts[k])
    return shifts


@inline
def _find_root(forest: Forest, classes: ndarray, images: ndarray, label: int, image: int) -> int:
    """The root of the group with this class and image, or -1."""
    low, high = 0, len(forest.firsts)
    while low < high:
        middle = (low + high) // 2
        row = forest.firsts[middle]
        if images[row] == image and classes[row] == label:
            return forest.roots[row]
        if images[row] < image or (images[row] == image and classes[row] < label):
            low = middle + 1
        else:
            high = middle
    return -1


@inline
def _weigh(
    rows: ndarray, scores: ndarray, std: ndarray, min_std: float, score_power: float, weights: ndarray
) -> None:
    """Write the part of one leaf's weights that is the same for every kept box: score^power / σ²."""
    for lane in range(WIDTH):
        row, weight = rows[lane], 0.0
        if row >= 0:
            score = max(np.float64(scores[row]), 0.0)
            weight = 1.0 if score_power == 0 else score if score_power == 1 else score**score_power
        for side in range(4):
            deviation = abs(np.float64(std[row, side])) if len(std) and row >= 0 else 1.0
            weights[side, lane] = 0.0 if np.isnan(deviation) else weight / max(deviation, min_std) ** 2


@inline
def _undo_inversion(box: Box, shift: ndarray) -> None:
    """Opposite sides have different weights and so could cross; then that axis stays as it was."""
    for axis in range(2):
        if box[axis] + shift[axis] >= box[axis + 2] + shift[axis + 2]:
            shift[axis] = shift[axis + 2] = 0.0
