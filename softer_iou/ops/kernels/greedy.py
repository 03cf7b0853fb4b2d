"""Greedy NMS, plain and IoU-guided."""

import numpy as np
from numpy import ndarray

from softer_iou.ops.kernels.forest import Forest, blank, box_of, boxes_in, build_forest, find_nearby
from softer_iou.ops.kernels.jit import inline, kernel
from softer_iou.ops.kernels.lanes import WIDTH, first_lane, store, where
from softer_iou.ops.kernels.overlap import area, overlap
from softer_iou.ops.kernels.sorting import by_group, by_score, finite_rows, keep_first

# Testing a box against a list of the survivors beats building an index, until that list grows long.
_SMALL_GROUP = 512
_LONGEST_LIST = 256  # in a group that is not small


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
    order = by_score(finite_rows(boxes, ranking, -np.inf), ranking, images)
    grouped, starts = by_group(order, classes, images)
    kept, undecided, count = np.zeros(len(boxes), np.bool_), np.empty_like(order), 0
    corners = np.empty((_SMALL_GROUP // WIDTH, 4, WIDTH), boxes.dtype)
    for group in range(len(starts) - 1):
        rows, survivors = grouped[starts[group] : starts[group + 1]], undecided[count:]
        most = limit if len(rows) <= _SMALL_GROUP else min(limit, _LONGEST_LIST)
        listed, examined = _sieve(rows, boxes, threshold, diou, most, inherited, corners, survivors)
        if examined == len(rows) or listed == limit:
            for i in range(listed):
                kept[np.uint32(survivors[i])] = True
        else:
            for i in range(examined, len(rows)):
                survivors[listed + i - examined] = rows[i]
            count += listed + len(rows) - examined
    if count:
        forest = build_forest(undecided[:count].copy(), boxes, classes, images)
        alive, nearby = np.empty(forest.leaves, np.int64), np.empty(len(forest.above), np.int64)
        _clear(forest, undecided[:count], boxes, threshold, diou, inherited, kept, alive, nearby)
    count = 0
    for row in order:
        order[np.uint32(count)] = row
        count += kept[np.uint32(row)]
    return order[: keep_first(order[:count], images, limit)]


@inline
def _sieve(
    rows: ndarray,
    boxes: ndarray,
    threshold: float,
    diou: bool,
    most: int,
    inherited: ndarray,
    corners: ndarray,
    survivors: ndarray,
) -> tuple[int, int]:
    """List the first `most` survivors of one ranked group. Returns how many, and how many rows that took."""
    listed = examined = 0
    while examined < len(rows) and listed < most:
        row = rows[np.uint32(examined)]
        box, blocks, block, hits = box_of(boxes, row), (listed + WIDTH - 1) // WIDTH, 0, 0
        examined += 1
        while block < blocks:
            hits = overlap(box, boxes_in(corners, block), diou) > threshold
            if hits:
                break
            block += 1
        if not hits:
            # The box also fills the lanes after its own, which saves padding them.
            block, lanes = listed // WIDTH, -1 << listed % WIDTH
            for side, values in enumerate(boxes_in(corners, block)):
                store(corners, 4 * block + side, where(lanes, boxes[np.uint32(row), side], values))
            survivors[np.uint32(listed)] = row
            listed += 1
        elif len(inherited):
            owner = survivors[block * WIDTH + first_lane(hits)]
            inherited[owner] = max(inherited[owner], inherited[row])
    return listed, examined


@inline
def _clear(
    forest: Forest,
    rows: ndarray,
    boxes: ndarray,
    threshold: float,
    diou: bool,
    inherited: ndarray,
    kept: ndarray,
    alive: ndarray,
    nearby: ndarray,
) -> None:
    """Mark the survivors of ranked, indexed `rows`: each in turn removes its neighbours."""
    for leaf in range(forest.leaves):
        alive[leaf] = boxes_in(forest.corners, leaf)[2] > -np.inf
    for row in rows:
        slot = forest.slots[np.uint32(row)]
        home, bit = np.uint32(slot // WIDTH), 1 << slot % WIDTH
        if not alive[home] & bit:
            continue
        alive[home] ^= bit
        kept[np.uint32(row)], box = True, box_of(boxes, row)
        # An IoU above the threshold needs that share of this box; the margin covers rounding.
        needed = max(0.999 * threshold * area(box), 0.0)
        for i in range(find_nearby(forest, forest.roots[row], box, needed, nearby)):
            node = np.uint32(nearby[i])
            if node >= forest.leaves:
                continue
            removed = (overlap(box, boxes_in(forest.corners, node), diou) > threshold) & alive[node]
            alive[node] ^= removed
            if not alive[node] and forest.above[node] >= 0:
                blank(forest.corners, forest.above[node])
            while len(inherited) and removed:
                other = forest.members[node * WIDTH + first_lane(removed)]
                inherited[row] = max(inherited[row], inherited[other])
                removed &= removed - 1
