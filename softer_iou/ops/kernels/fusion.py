"""Gathering the boxes that several sources gave for one object into a cluster.

A *fragment* is a box with an edge that its tile cut. Its `limits` hold that edge, and are infinite at the
others. Two boxes are compared only within each other's limits, which is all that both could see.
"""

import numpy as np
from numpy import ndarray

from softer_iou.ops.kernels.forest import blank, box_of, boxes_in, build_forest, find_nearby, put
from softer_iou.ops.kernels.jit import inline, kernel
from softer_iou.ops.kernels.lanes import WIDTH, first_lane
from softer_iou.ops.kernels.overlap import intersection

_WEAKEST_WHOLE = 0.3  # a whole box takes in no fragment whose score is more than its own over this


@kernel
def cluster(
    order: ndarray, boxes: ndarray, scores: ndarray, classes: ndarray, images: ndarray, sources: ndarray,
    weights: ndarray, limits: ndarray, tiles: ndarray, threshold: float, plain: bool,
) -> tuple[ndarray, ndarray, ndarray]:  # fmt: skip
    """Take the rows in `order`, whole boxes first. Each joins the cluster that it fits best, or leads one.

    Args:
        weights: (n, 4) of each edge in its cluster's mean.
        limits, tiles: (n, 4) each, or empty without tiles.
        plain: a cluster may hold several boxes of one source, and only IoU chooses among clusters.

    Returns:
        Each row's leader, or -1; and at the leaders' rows, their clusters' boxes and limits.
    """
    forest = build_forest(order.copy(), boxes, classes, images)
    for row in order:  # only leaders and fragments are put back, and so can be found
        blank(forest.corners, forest.slots[row])
    leaders, following, tried = np.full(len(boxes), -1), np.full(len(boxes), -1), np.full(len(boxes), -1)
    fused, open_limits, horizons, sums = boxes.copy(), limits.copy(), tiles.copy(), weights.copy()
    nearby = np.empty(len(forest.above), np.int64)
    for row in order:
        box, is_cut, best, best_merit = box_of(boxes, row), _is_cut(limits, row), row, -1.0
        for i in range(find_nearby(forest, forest.roots[row], box, 0.0, nearby)):
            node = nearby[i]
            bits = intersection(box, boxes_in(forest.corners, node)) > 0.0
            while bits and node < forest.leaves:
                leader = leaders[forest.members[node * WIDTH + first_lane(bits)]]
                bits &= bits - 1
                if tried[leader] == row:
                    continue
                tried[leader], iou = row, _iou_within(boxes, limits, row, fused, open_limits, leader)
                merit = iou if plain else iou * scores[leader]
                if iou <= threshold or merit <= best_merit:
                    continue
                is_too_weak = is_cut and scores[leader] < _WEAKEST_WHOLE * scores[row]
                if plain or not (
                    _holds(following, sources, leader, sources[row])
                    or (is_too_weak and not _is_cut(limits, leader))
                ):
                    best, best_merit = leader, merit
        leaders[row] = best
        if best == row or is_cut:
            put(forest.corners, forest.slots[row], box[0], box[1], box[2], box[3])
        if best != row:
            following[row], following[best] = following[best], row
            if not is_cut:
                for side in range(4):
                    sums[best, side] += weights[row, side]
                    fused[best, side] += (boxes[row, side] - fused[best, side]) * (
                        weights[row, side] / sums[best, side]
                    )
            elif _is_cut(limits, best):
                _extend(fused[best], open_limits[best], horizons[best], boxes[row], limits[row], tiles[row])
    return leaders, fused, open_limits


@inline
def _is_cut(limits: ndarray, row: int) -> bool:
    found = False
    for side in range(4 if len(limits) else 0):
        found |= np.isfinite(limits[row, side])
    return found


@inline
def _holds(following: ndarray, sources: ndarray, member: int, source: int) -> bool:
    """Whether the chain of rows from `member` on has one from `source`."""
    while member >= 0 and sources[member] != source:
        member = following[member]
    return member >= 0


@inline
def _iou_within(a: ndarray, a_limits: ndarray, i: int, b: ndarray, b_limits: ndarray, j: int) -> float:
    area_a = area_b = shared = 1.0
    for low in range(2):
        start, end = -np.inf, np.inf
        if len(a_limits):
            start = max(a_limits[i, low], b_limits[j, low])
            end = min(a_limits[i, low + 2], b_limits[j, low + 2])
        a1, a2 = max(a[i, low], start), min(a[i, low + 2], end)
        b1, b2 = max(b[j, low], start), min(b[j, low + 2], end)
        area_a, area_b = area_a * (a2 - a1), area_b * (b2 - b1)
        shared *= max(min(a2, b2) - max(a1, b1), 0.0)
    return shared / (area_a + area_b - shared) if shared > 0 else 0.0


@inline
def _extend(
    union: ndarray, union_limits: ndarray, horizon: ndarray, box: ndarray, limits: ndarray, tile: ndarray
) -> None:
    """Add a fragment to others, whose tiles together span `horizon`.

    Whether an edge is cut is for the tiles that see furthest that way to say.
    """
    for side in range(4):
        outward = 1.0 if side >= 2 else -1.0
        lead, is_further = outward * (tile[side] - horizon[side]), outward * (box[side] - union[side]) > 0
        if lead > 0 or (lead == 0 and np.isfinite(limits[side])):
            is_further |= np.isfinite(union_limits[side])
            horizon[side], union_limits[side] = tile[side], limits[side]
        if is_further:
            union[side] = box[side]
