"""A spatial index, so that a box is compared with its neighbours and not with everything.

Each (image, class) group is a tree whose nodes have 16 slots, tested together as one vector. A leaf's slots
hold boxes; any other node's hold the bounds of its children. Slot `s` is lane `s % 16` of node `s // 16`.
The trees of one image are joined under one top node. A group's tree depends on its own rows alone, which is
why an image's result does not depend on the other images in the call.
"""

from typing import Any, NamedTuple

import numpy as np
from numpy import ndarray

from softer_iou.ops.kernels.jit import inline, subkernel
from softer_iou.ops.kernels.lanes import WIDTH, first_lane, highest, load, lowest
from softer_iou.ops.kernels.overlap import Box, intersection
from softer_iou.ops.kernels.sorting import by_group, gather_neighbours


class Forest(NamedTuple):
    leaves: int  # nodes below this number are leaves; a parent is numbered after its children
    corners: ndarray  # (nodes, 4, 16) x1, y1, x2, y2 of each slot
    members: ndarray  # by slot: its row in a leaf, else its child; -1 if empty
    above: ndarray  # by node: its slot in its parent; -1 for a top node
    slots: ndarray  # by row: its slot
    roots: ndarray  # by row: the root of its group
    tops: ndarray  # the top node of each image, in order
    firsts: ndarray  # one row of each group, by image and then class


@subkernel
def build_forest(rows: ndarray, boxes: ndarray, classes: ndarray, images: ndarray) -> Forest:
    """Index the boxes of `rows`, which it may reorder."""
    rows, starts = by_group(rows, classes, images)
    groups, leaves = len(starts) - 1, 0
    for group in range(groups):
        leaves += (starts[group + 1] - starts[group] + WIDTH - 1) // WIDTH
    # Every parent has two children or more, so there are fewer parents than leaves.
    corners, members = np.empty((2 * leaves, 4, WIDTH), boxes.dtype), np.empty(2 * leaves * WIDTH, np.int64)
    above, waiting = np.empty(2 * leaves, np.int64), np.empty(leaves, np.int64)
    slots, roots = np.empty(len(boxes), np.int64), np.empty(len(boxes), np.int64)
    tops, firsts = np.empty(groups, np.int64), np.empty(groups, np.int64)
    leaf, nodes, trees, finished = 0, leaves, 0, 0
    for group in range(groups):
        own = rows[starts[group] : starts[group + 1]]
        gather_neighbours(own, boxes)
        count = (len(own) + WIDTH - 1) // WIDTH
        _fill_leaves(own, boxes, leaf, corners, members, slots)
        for i in range(count):
            waiting[trees + i], above[leaf + i] = leaf + i, -1
        nodes = _join(waiting[trees : trees + count], nodes, corners, members, above)
        for row in own:
            roots[np.uint32(row)] = waiting[trees]
        firsts[group], leaf, trees = own[0], leaf + count, trees + 1
        if group == groups - 1 or images[own[0]] != images[rows[starts[group + 1]]]:
            nodes = _join(waiting[:trees], nodes, corners, members, above)
            tops[finished], finished, trees = waiting[0], finished + 1, 0
    return Forest(
        leaves, corners, members[: nodes * WIDTH], above[:nodes], slots, roots, tops[:finished], firsts
    )


@inline
def put(corners: ndarray, slot: int, x1: float, y1: float, x2: float, y2: float) -> None:
    """Write a box into a slot."""
    node, lane = np.uint32(slot // WIDTH), np.uint32(slot % WIDTH)
    corners[node, 0, lane], corners[node, 1, lane] = x1, y1
    corners[node, 2, lane], corners[node, 3, lane] = x2, y2


@inline
def blank(corners: ndarray, slot: int) -> None:
    """Make a slot overlap nothing, so that searches pass it by."""
    put(corners, slot, np.inf, np.inf, -np.inf, -np.inf)


@inline
def _pad(corners: ndarray, members: ndarray, slot: int) -> None:
    while slot % WIDTH:
        blank(corners, slot)
        members[slot] = -1
        slot += 1


@inline
def _fill_leaves(
    rows: ndarray, boxes: ndarray, leaf: int, corners: ndarray, members: ndarray, slots: ndarray
) -> None:
    slot = leaf * WIDTH
    for row in rows:
        x1, y1, x2, y2 = box_of(boxes, row)
        put(corners, slot, x1, y1, x2, y2)
        members[np.uint64(slot)], slots[np.uint32(row)] = row, slot
        slot += 1
    _pad(corners, members, slot)


@inline
def _join(level: ndarray, nodes: int, corners: ndarray, members: ndarray, above: ndarray) -> int:
    """Give the nodes in `level` parents, numbered from `nodes`, until `level[0]` is the only root left.

    Returns the next free number.
    """
    count = len(level)
    while count > 1:
        for first in range(0, count, WIDTH):
            children, parent = min(WIDTH, count - first), level[first]
            if children > 1:
                parent, nodes = nodes, nodes + 1
                for lane in range(children):
                    child, slot = level[first + lane], parent * WIDTH + lane
                    x1, y1, x2, y2 = boxes_in(corners, child)
                    put(corners, slot, lowest(x1), lowest(y1), highest(x2), highest(y2))
                    members[slot], above[child] = child, slot
                _pad(corners, members, parent * WIDTH + children)
                above[parent] = -1
            level[first // WIDTH] = parent
        count = (count + WIDTH - 1) // WIDTH
    return nodes


@inline
def box_of(boxes: ndarray, row: int) -> Box:
    """One row of an (n, 4) array."""
    i = np.uint32(row)
    return boxes[i, 0], boxes[i, 1], boxes[i, 2], boxes[i, 3]


@inline
def boxes_in(corners: ndarray, node: int) -> Box:
    """The 16 boxes of a node, as four vectors."""
    return (
        load(corners, 4 * node),
        load(corners, 4 * node + 1),
        load(corners, 4 * node + 2),
        load(corners, 4 * node + 3),
    )


@inline
def find_nearby(forest: Any, root: int, box: Box, min_area: float, nearby: ndarray) -> int:
    """Put in `nearby` the nodes, from `root` down, whose bounds may share more than `min_area` with `box`.

    Parents come before their children. Returns how many there are.
    """
    nearby[0] = root
    done, count = 0, 1
    while done < count:
        node = nearby[np.uint32(done)]
        done += 1
        if node >= forest.leaves:
            bits = intersection(box, boxes_in(forest.corners, node)) > min_area
            while bits:
                nearby[np.uint32(count)] = forest.members[np.uint64(node * WIDTH + first_lane(bits))]
                count += 1
                bits &= bits - 1
    return count


@subkernel
def by_slot(members: ndarray, leaves: int, values: ndarray, empty: float) -> ndarray:
    """Each row's value at its slot, and `empty` at all other slots."""
    result = np.empty(len(members), np.float32)
    for slot in range(len(members)):
        row = members[slot]
        result[slot] = values[np.uint32(row)] if slot < leaves * WIDTH and row >= 0 else empty
    return result
