"""Summing up each box's neighbours in one sweep from left to right."""

import numpy as np
from numpy import ndarray

from softer_iou.ops.kernels.jit import inline, kernel

# Columns of the summary. "Own" neighbours share the box's class, and "better" ones have a higher score.
SPREAD = 0  # 4 columns: the mean distance of its own close neighbours from each edge, in sides of the box
SUPPORT = 4  # the sum of their weights, over the box's own
BETTER_IOU = 5  # the largest IoU with a better own neighbour
BETTER_COVER = 6  # the largest share of the box that one of those covers, times its score
BETTER_PRESSURE = 7  # the sum of IoU² over those, times their scores
HOLDS_OWN = 8  # the scores of the smaller own neighbours that lie inside the box
RIVAL = 9  # the best score of another class on nearly the same box
INSIDE_OTHER = 10  # the largest share of the box that a box of another class covers, times its score
HOLDS_OTHER = 11  # the largest share of such a box that this one covers, times its score
COLUMNS = 12

CLOSE_IOU, RIVAL_IOU, HELD_SHARE = 0.5, 0.6, 0.8


@kernel
def sweep_neighbours(
    boxes: ndarray, scores: ndarray, classes: ndarray, images: ndarray, order: ndarray
) -> ndarray:
    """(n, COLUMNS). `order` lists the rows by image and then by left edge."""
    summary = np.zeros((len(boxes), COLUMNS), np.float32)
    widths, heights = boxes[:, 2] - boxes[:, 0], boxes[:, 3] - boxes[:, 1]
    order = order[((widths > 0) & (heights > 0) & np.isfinite(widths + heights + scores))[order]]
    for place, i in enumerate(order):
        for j in order[place + 1 :]:
            if images[j] != images[i] or boxes[j, 0] >= boxes[i, 2]:
                break
            height = min(boxes[i, 3], boxes[j, 3]) - max(boxes[i, 1], boxes[j, 1])
            if height > 0:
                shared = height * (min(boxes[i, 2], boxes[j, 2]) - boxes[j, 0])
                _add(summary, boxes, scores, classes, i, j, shared)
                _add(summary, boxes, scores, classes, j, i, shared)
    for i in order:
        total = summary[i, SUPPORT] + scores[i]
        for edge in range(4):
            summary[i, SPREAD + edge] /= total * (heights[i] if edge % 2 else widths[i])
        summary[i, SUPPORT] /= scores[i]
    return summary


@inline
def _add(
    summary: ndarray, boxes: ndarray, scores: ndarray, classes: ndarray, row: int, other: int, shared: float
) -> None:
    """Count `other`, which shares that area with `row`, in the summary of `row`."""
    area = (boxes[row, 2] - boxes[row, 0]) * (boxes[row, 3] - boxes[row, 1])
    other_area = (boxes[other, 2] - boxes[other, 0]) * (boxes[other, 3] - boxes[other, 1])
    iou, score = shared / (area + other_area - shared), scores[other]
    if classes[row] != classes[other]:
        summary[row, RIVAL] = max(summary[row, RIVAL], score * (iou > RIVAL_IOU))
        summary[row, INSIDE_OTHER] = max(summary[row, INSIDE_OTHER], score * shared / area)
        summary[row, HOLDS_OTHER] = max(summary[row, HOLDS_OTHER], score * shared / other_area)
        return
    if iou > CLOSE_IOU:
        weight = score * iou * iou
        summary[row, SUPPORT] += weight
        for edge in range(4):
            summary[row, SPREAD + edge] += weight * abs(boxes[other, edge] - boxes[row, edge])
    elif shared > HELD_SHARE * other_area:
        summary[row, HOLDS_OWN] += score
    if score > scores[row]:
        summary[row, BETTER_IOU] = max(summary[row, BETTER_IOU], iou)
        summary[row, BETTER_COVER] = max(summary[row, BETTER_COVER], score * shared / area)
        summary[row, BETTER_PRESSURE] += score * iou * iou
