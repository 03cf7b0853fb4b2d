"""Greedy NMS, plain and IoU-guided."""

import numpy as np
from numpy import ndarray

from softer_iou.ops.kernels.forest import blank, box_of, boxes_in, plant, search
from softer_iou.ops.kernels.jit import kernel
from softer_iou.ops.kernels.lanes import WIDTH, first_lane
from softer_iou.ops.kernels.overlap import area, overlap
from softer_iou.ops.kernels.sorting import by_score, finite_rows


@kernel
def greedy(
    boxes: ndarray,
    ranking: ndarray,
    classes: ndarray,
    images: ndarray,
    threshold: float,
    diou: bool,
    limit: int,
    inherited: ndarray,
) -> ndarray:
    """The rows that survive, by image and then by falling `ranking`, at most `limit` an image.

    Unless `inherited` is empty, each survivor's entry in it is raised to that of any row it removes.
    """
    rows = finite_rows(boxes, ranking, -np.inf)
    order = by_score(rows, ranking, images).copy()
    forest = plant(rows, boxes, classes, images)
    alive, found = np.empty(forest.leaves, np.int64), np.empty(len(forest.above), np.int64)
    for leaf in range(forest.leaves):
        alive[leaf] = boxes_in(forest.corners, leaf)[2] > -np.inf
    count = taken = image = 0
    for row in order:
        slot = forest.slots[np.uint32(row)]
        if not alive[np.uint32(slot // WIDTH)] >> slot % WIDTH & 1:
            continue
        if images[row] != image:
            image, taken = images[row], 0
        if taken == limit:
            continue
        order[count] = row
        count, taken = count + 1, taken + 1
        alive[slot // WIDTH] ^= 1 << slot % WIDTH
        box = box_of(boxes, row)
        # An IoU above the threshold needs that share of this box; the margin covers rounding.
        needed = max(0.999 * threshold * area(box), 0.0)
        for i in range(search(forest, forest.roots[row], box, needed, found)):
            node = np.uint32(found[i])
            if node >= forest.leaves:
                continue
            removed = (overlap(box, boxes_in(forest.corners, node), diou) > threshold) & alive[node]
            alive[node] ^= removed
            if not alive[node] and forest.above[node] >= 0:
                blank(forest.corners, forest.above[node])
            while len(inherited) and removed:
                inherited[row] = max(
                    inherited[row], inherited[forest.members[node * WIDTH + first_lane(removed)]]
                )
                removed &= removed - 1
    return order[:count]
