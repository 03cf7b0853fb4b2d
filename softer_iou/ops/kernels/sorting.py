"""Ordering rows: by score, by id and by place. Every sort is stable and takes linear time."""

import numpy as np
from numpy import ndarray

from softer_iou.ops.kernels.jit import inline, kernel

_FEW = 64  # so few rows fill four leaves, which are quicker to test than to arrange
_ROWS_PER_CELL = 12
_MAX_CELLS = 256


@kernel
def sort_by(rows: ndarray, keys: ndarray) -> ndarray:
    """`rows` by rising `keys[row]` (int64): a radix sort of only those bits in which the keys differ."""
    n = len(rows)
    if n < 2:
        return rows
    least = most = keys[rows[0]]
    differing, unsorted = 0, False
    for row in rows:
        key = keys[np.uint32(row)]
        unsorted |= key < most
        least, most = min(least, key), max(most, key)
        differing |= key ^ keys[rows[0]]
    if not unsorted:
        return rows
    shift, end = 0, 64
    while not differing >> shift & 1:
        shift += 1
    while not (most - least) >> (end - 1):
        end -= 1
    passes = -((shift - end) // (7 if n < 256 else 11))
    bits = -((shift - end) // passes)
    mask = (1 << bits) - 1
    places = np.empty(mask + 1, np.uint32)
    for _ in range(passes):
        for digit in range(mask + 1):
            places[digit] = 0
        for row in rows:
            places[np.uint32((keys[np.uint32(row)] - least) >> shift & mask)] += 1
        _counts_to_starts(places, mask + 1, 0)
        result = np.empty(n, np.int64)
        for row in rows:
            digit = np.uint32((keys[np.uint32(row)] - least) >> shift & mask)
            result[places[digit]] = row
            places[digit] += 1
        rows, shift = result, shift + bits
    return rows


@inline
def _counts_to_starts(counts: ndarray, size: int, start: int) -> None:
    for i in range(size):
        counts[i], start = start, start + counts[i]


@kernel
def finite_rows(boxes: ndarray, scores: ndarray, floor: float) -> ndarray:
    """The rows whose box and score are finite and whose score is at least `floor`."""
    rows = np.empty(len(scores), np.int64)
    count = np.uint64(0)
    for i in range(len(scores)):
        nan_unless_finite = boxes[i, 0] - boxes[i, 0] + (boxes[i, 1] - boxes[i, 1]) + (scores[i] - scores[i])
        nan_unless_finite += boxes[i, 2] - boxes[i, 2] + (boxes[i, 3] - boxes[i, 3])
        rows[count] = i
        count += np.uint64(scores[i] + nan_unless_finite >= floor)
    return rows[:count]


@kernel
def by_score(rows: ndarray, scores: ndarray, images: ndarray) -> ndarray:
    """`rows` by image, then by falling score."""
    keys = np.empty(len(scores), np.int64)
    for i in range(len(scores)):
        bits = np.float64(scores[i]).view(np.int64)  # sign and magnitude, which sorts like an integer
        magnitude = bits & 0x7FFFFFFFFFFFFFFF
        keys[i] = magnitude if bits < 0 else -magnitude
    return sort_by(sort_by(rows, keys), images)


@kernel
def best_rows(boxes: ndarray, scores: ndarray, images: ndarray, limit: int) -> ndarray:
    """The finite rows by image, then by falling score, at most `limit` an image."""
    rows = by_score(finite_rows(boxes, scores, -np.inf), scores, images)
    count = taken = image = 0
    for row in rows:
        if images[row] != image:
            image, taken = images[row], 0
        if taken < limit:
            rows[count] = row
            count, taken = count + 1, taken + 1
    return rows[:count]


@kernel
def gather_neighbours(rows: ndarray, boxes: ndarray) -> None:
    """Reorder `rows` in place so that boxes that lie near each other come together.

    Rows are dealt into a grid over their centres, read in a snake, and each crowded cell gets a grid of its
    own. Unusually large boxes form one more cell, so that they do not widen their neighbours' bounds.
    """
    if len(rows) <= _FEW:
        return
    cells, dealt = np.empty(len(rows), np.uint32), np.empty(len(rows), np.int64)
    places = np.empty(_MAX_CELLS + 1, np.uint32)
    pending = np.empty((len(rows) // _FEW, 2), np.uint32)
    pending[0, 0], pending[0, 1], depth = 0, len(rows), 1
    while depth:
        depth -= 1
        start, end = pending[depth, 0], pending[depth, 1]
        size = _assign_cells(rows[start:end], boxes, cells[start:end])
        for cell in range(size):
            places[cell] = 0
        for cell in cells[start:end]:
            places[cell] += 1
        _counts_to_starts(places, size, np.int64(start))
        for i in range(start, end):
            dealt[places[cells[i]]] = rows[i]
            places[cells[i]] += 1
        for i in range(start, end):
            rows[i] = dealt[i]
        whole = end - start
        for cell in range(size):
            if _FEW < places[cell] - start < whole:
                pending[depth, 0], pending[depth, 1] = start, places[cell]
                depth += 1
            start = places[cell]


@inline
def _place(boxes: ndarray, row: int) -> tuple[float, float, float]:
    """Twice a box's centre, and its width plus height. Float32 boxes cannot overflow here."""
    i = np.uint32(row)
    x1, y1, x2, y2 = (
        np.float64(boxes[i, 0]),
        np.float64(boxes[i, 1]),
        np.float64(boxes[i, 2]),
        np.float64(boxes[i, 3]),
    )
    return x1 + x2, y1 + y2, abs(x2 - x1) + abs(y2 - y1)


@inline
def _assign_cells(rows: ndarray, boxes: ndarray, cells: ndarray) -> int:
    """Write each row's cell, and return the number of cells."""
    left, top, right, bottom, spans = np.inf, np.inf, -np.inf, -np.inf, 0.0
    for row in rows:
        x, y, span = _place(boxes, row)
        left, right = (x if x < left else left), (x if x > right else right)
        top, bottom = (y if y < top else top), (y if y > bottom else bottom)
        spans += span
    width, height = right - left + 1e-300, bottom - top + 1e-300
    wanted = min(len(rows) // _ROWS_PER_CELL, _MAX_CELLS)
    across = _clamp(np.sqrt(wanted * width / height) + 0.5, 1, wanted)
    down = wanted // across
    per_x, per_y, large = across / width, down / height, 4 * spans / len(rows)
    for i in range(len(rows)):
        x, y, span = _place(boxes, rows[i])
        column, line = _clamp((x - left) * per_x, 0, across - 1), _clamp((y - top) * per_y, 0, down - 1)
        cell = line * across + (across - 1 - column if line & 1 else column)
        cells[i] = across * down if span > large else cell
    return across * down + 1


@inline
def _clamp(value: float, least: int, most: int) -> int:
    """`value` rounded down into the range; NaN gives `least`."""
    value = value if value > least else least
    return int(value if value < most else most)
