"""Soft-NMS and Matrix NMS."""

import numpy as np
from numpy import ndarray

from softer_iou.ops.kernels.forest import Forest, blank, box_of, boxes_in, build_forest, by_slot, find_nearby
from softer_iou.ops.kernels.jit import inline, kernel
from softer_iou.ops.kernels.lanes import (
    WIDTH,
    as_float32,
    first_lane,
    highest,
    load,
    lowest,
    maximum,
    minimum,
    store,
    where,
)
from softer_iou.ops.kernels.overlap import Curve, decay, overlap
from softer_iou.ops.kernels.sorting import by_score, finite_rows

_GONE = -np.inf  # the score of a slot that is empty, emitted or discarded


@kernel
def soft(
    boxes: ndarray,
    scores: ndarray,
    classes: ndarray,
    images: ndarray,
    curve: Curve,
    floor: float,
    diou: bool,
    limit: int,
) -> tuple[ndarray, ndarray]:
    """The rows that Soft-NMS emits and their scores, by image and then best first, at most `limit` an image.

    The forest doubles as a tournament: a parent's slot holds the best score below it, and `leaders` that
    score's row. So a pick costs only the leaves that it overlaps and the path above them.
    """
    rows = finite_rows(boxes, scores, floor)
    forest = build_forest(rows, boxes, classes, images)
    current, leaders = by_slot(forest.members, forest.leaves, scores, _GONE), forest.members.copy()
    nearby, emitted = np.empty(len(forest.above), np.int64), np.empty(len(rows), np.float32)
    count = _pick(forest, boxes, curve, floor, diou, limit, current, leaders, nearby, rows, emitted)
    return rows[:count], emitted[:count]


@inline
def _pick(
    forest: Forest,
    boxes: ndarray,
    curve: Curve,
    floor: float,
    diou: bool,
    limit: int,
    current: ndarray,
    leaders: ndarray,
    nearby: ndarray,
    rows: ndarray,
    emitted: ndarray,
) -> int:
    """Write the picks to `rows` and `emitted`, and return their number."""
    for node in range(len(forest.above)):
        _promote(forest, node, current, leaders)
    count = 0
    for top in forest.tops:
        score, row = _promote(forest, top, current, leaders)
        stop = count + limit
        while score != _GONE and count < stop:
            rows[count], emitted[count] = row, score
            count += 1
            box, root, slot = box_of(boxes, row), forest.roots[row], forest.slots[row]
            current[slot] = _GONE
            stale = slot // WIDTH
            for i in range(find_nearby(forest, root, box, 0.0, nearby) - 1, -1, -1):
                node = nearby[np.uint32(i)]
                if node < forest.leaves:
                    u = as_float32(overlap(box, boxes_in(forest.corners, node), diou))
                    lowered = load(current, node) * decay(u, curve)
                    store(current, node, where(lowered >= floor, lowered, _GONE))
                score, row = _promote(forest, node, current, leaders)
                stale = forest.above[np.uint32(root)] // WIDTH if node == slot // WIDTH else stale
            # What is left is the path above the root, or above the pick if it has no area and was not found.
            while stale >= 0:
                score, row = _promote(forest, stale, current, leaders)
                stale = forest.above[stale] // WIDTH
    return count


@inline
def _promote(forest: Forest, node: int, current: ndarray, leaders: ndarray) -> tuple[float, int]:
    """Tell a node's parent its best score and row, the lowest row among equals, and return them."""
    scores = load(current, node)
    best = highest(scores)
    bits = scores >= best
    row = leaders[np.uint64(node * WIDTH + first_lane(bits))]
    bits &= bits - 1
    while bits and best != _GONE:
        row = min(row, leaders[np.uint64(node * WIDTH + first_lane(bits))])
        bits &= bits - 1
    slot = forest.above[np.uint32(node)]
    if slot >= 0:
        current[slot], leaders[slot] = best, row
        if best == _GONE:
            blank(forest.corners, slot)
    return best, row


@kernel
def matrix(
    boxes: ndarray, scores: ndarray, classes: ndarray, images: ndarray, curve: Curve, floor: float, diou: bool
) -> ndarray:
    """Every row's score after Matrix NMS; NaN for a row that is not finite or ends under `floor`."""
    rows = finite_rows(boxes, scores, floor)
    order = by_score(rows, scores, images).copy()
    forest = build_forest(rows, boxes, classes, images)
    result, nearby = np.full(len(scores), np.nan, np.float32), np.empty(len(forest.above), np.int64)
    # By slot: the decay of a box by the better box that it overlaps most; NaN until its turn has come.
    own_decay = np.full(len(forest.members), np.nan, np.float32)
    ones = load(np.full(WIDTH, 1.0, np.float32), 0)
    for row in order:
        box, factor, strongest = box_of(boxes, row), ones, ones * 0.0
        for i in range(find_nearby(forest, forest.roots[row], box, 0.0, nearby)):
            node = nearby[i]
            better = load(own_decay, node) >= 0.0
            if better:
                u = where(better, as_float32(overlap(box, boxes_in(forest.corners, node), diou)), 0.0)
                strongest = maximum(u, strongest)
                # A box whose own decay is 0 gives infinity or NaN here, and so lowers nothing.
                factor = minimum(decay(u, curve) / load(own_decay, node), factor)
        own_decay[forest.slots[row]] = lowest(decay(strongest, curve))
        if scores[row] * lowest(factor) >= floor:
            result[row] = scores[row] * lowest(factor)
    return result
