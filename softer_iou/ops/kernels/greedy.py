"""Greedy NMS, plain and IoU-guided."""

import numpy as np
from numpy import ndarray

from softer_iou.ops.kernels.forest import Forest, blank, box_of, boxes_in, plant, search
from softer_iou.ops.kernels.jit import inline, kernel
from softer_iou.ops.kernels.lanes import WIDTH, first_lane, store, where
from softer_iou.ops.kernels.overlap import Box, area, overlap
from softer_iou.ops.kernels.sorting import by_group, by_score, cut, finite_rows

# Testing a box against a list of the survivors beats building an index, until that list grows long.
_SMALL_GROUP = 512
_LONGEST_LIST = 256  # in a group that is not small
_HINTED_GROUP = 200
_CELLS = 128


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
    hints = np.zeros(_CELLS**2 if len(order) >= _HINTED_GROUP else 1, np.uint16)
    for group in range(len(starts) - 1):
        rows, survivors = grouped[starts[group] : starts[group + 1]], undecided[count:]
        most = limit if len(rows) <= _SMALL_GROUP else min(limit, _LONGEST_LIST)
        listed, seen = _sieve(rows, boxes, threshold, diou, most, inherited, corners, hints, survivors)
        if seen == len(rows) or listed == limit:
            for i in range(listed):
                kept[np.uint32(survivors[i])] = True
        else:
            for i in range(seen, len(rows)):
                survivors[listed + i - seen] = rows[i]
            count += listed + len(rows) - seen
    if count:
        forest = plant(undecided[:count].copy(), boxes, classes, images)
        alive, found = np.empty(forest.leaves, np.int64), np.empty(len(forest.above), np.int64)
        _clear(forest, undecided[:count], boxes, threshold, diou, inherited, kept, alive, found)
    count = 0
    for row in order:
        order[np.uint32(count)] = row
        count += kept[np.uint32(row)]
    return order[: cut(order[:count], images, limit)]


@inline
def _sieve(
    rows: ndarray,
    boxes: ndarray,
    threshold: float,
    diou: bool,
    most: int,
    inherited: ndarray,
    corners: ndarray,
    hints: ndarray,
    survivors: ndarray,
) -> tuple[int, int]:
    """List the first `most` survivors of one ranked group. Returns how many, and how many rows that took."""
    listed = seen = 0
    first = box_of(boxes, rows[0])
    per_cell = 8 / (first[2] - first[0] + first[3] - first[1])
    hinted = len(rows) >= _HINTED_GROUP and not diou and not len(inherited)
    while seen < len(rows) and listed < most:
        row = rows[np.uint32(seen)]
        box, blocks, block, hits = box_of(boxes, row), (listed + WIDTH - 1) // WIDTH, 0, 0
        seen += 1
        # Any survivor that overlaps will do, so first try the one that removed the last box here.
        cell = _hash_cell((box[0] + box[2]) * per_cell, (box[1] + box[3]) * per_cell) if hinted else 0
        if (
            hinted
            and hints[cell] < listed
            and _surely_over(box, box_of(boxes, survivors[hints[cell]]), threshold)
        ):
            continue
        while block < blocks:
            hits = overlap(box, boxes_in(corners, block), diou) > threshold
            if hits:
                break
            block += 1
        place = block * WIDTH + first_lane(hits) if hits else listed
        hints[cell] = place
        if not hits:
            # The box also fills the lanes after its own, which saves padding them.
            block, lanes = listed // WIDTH, -1 << listed % WIDTH
            for side, values in enumerate(boxes_in(corners, block)):
                store(corners, 4 * block + side, where(lanes, boxes[np.uint32(row), side], values))
            survivors[np.uint32(listed)] = row
            listed += 1
        elif len(inherited):
            owner = survivors[place]
            inherited[owner] = max(inherited[owner], inherited[row])
    return listed, seen


@inline
def _surely_over(box: Box, other: Box, threshold: float) -> bool:
    """Whether the IoU of two boxes is above the threshold by more than rounding could explain."""
    width = (box[2] if box[2] < other[2] else other[2]) - (box[0] if box[0] > other[0] else other[0])
    height = (box[3] if box[3] < other[3] else other[3]) - (box[1] if box[1] > other[1] else other[1])
    shared = width * height
    return (width > 0) & (height > 0) & (shared > (threshold + 1e-4) * (area(box) + area(other) - shared))


@inline
def _hash_cell(x: float, y: float) -> np.uint32:
    """A point's cell in a grid that wraps round. The addition leaves a float's whole part in its low bits."""
    column, line = np.float64(x + 1.5 * 2**52).view(np.uint64), np.float64(y + 1.5 * 2**52).view(np.uint64)
    return np.uint32(np.int64(column) % _CELLS * _CELLS + np.int64(line) % _CELLS)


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
    found: ndarray,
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
        for i in range(search(forest, forest.roots[row], box, needed, found)):
            node = np.uint32(found[i])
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
