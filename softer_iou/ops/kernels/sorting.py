"""Ordering rows: by score, by id and by place. Every sort is stable and takes linear time."""

import numpy as np
from numpy import ndarray

from softer_iou.ops.kernels.jit import inline, kernel, subkernel
from softer_iou.ops.kernels.lanes import first_lane

_ROW = 2**31 - 1
_FEW = 64  # so few rows fill four leaves, which are quicker to test than to arrange
_ROWS_PER_CELL = 12
_MAX_CELLS = 256


@subkernel
def sort_by(rows: ndarray, keys: ndarray) -> ndarray:
    """`rows` by rising `keys[row]` (int64), by a radix sort of the bits in which keys differ.

    Sorting is most of NMS's time: with Numba's own stable sort, NMS on 1,000 boxes or more takes 1.5 to 7
    times as long.
    """
    differing = 0
    for i in range(len(keys)):
        differing |= keys[i] ^ keys[0]
    if not differing or _in_order(rows, keys):
        return rows
    least = most = keys[0]
    for i in range(len(keys)):
        least, most = min(least, keys[i]), max(most, keys[i])
    shift, end = first_lane(differing), 64
    while not (most - least) >> (end - 1):
        end -= 1
    passes = -((shift - end) // (7 if len(rows) < 256 else 11))
    bits = -((shift - end) // passes)
    items, spare, places = rows.copy(), np.empty_like(rows), np.empty(1 << bits, np.uint32)
    for done in range(passes):
        if done % 3 == 0:  # an item is its row in the low 31 bits, under the next three digits of its key
            for i in range(len(items)):
                row = np.uint32(items[i] & _ROW)
                items[i] = (keys[row] - least) >> (shift + done * bits) << 31 | row
        _deal(items, 31 + done % 3 * bits, places, spare)
        items, spare = spare, items
    for i in range(len(items)):
        items[i] &= _ROW
    return items


@inline
def _in_order(rows: ndarray, keys: ndarray) -> bool:
    i = 1
    while i < len(rows) and keys[np.uint32(rows[i - 1])] <= keys[np.uint32(rows[i])]:
        i += 1
    return i >= len(rows)


@inline
def _deal(items: ndarray, shift: int, places: ndarray, result: ndarray) -> None:
    """One counting sort, by the digit at `shift`."""
    mask = len(places) - 1
    for digit in range(len(places)):
        places[digit] = 0
    for item in items:
        places[np.uint32(item >> shift & mask)] += 1
    _counts_to_starts(places, len(places), 0)
    for item in items:
        bucket = np.uint32(item >> shift & mask)
        place = places[bucket]
        result[place], places[bucket] = item, place + 1


@inline
def _counts_to_starts(counts: ndarray, size: int, start: int) -> None:
    for i in range(size):
        counts[i], start = start, start + counts[i]


@subkernel
def finite_rows(boxes: ndarray, scores: ndarray, floor: float) -> ndarray:
    """The rows whose box and score are finite and whose score is at least `floor`."""
    flat, flawed = boxes.reshape(-1), False
    for i in range(len(flat)):
        flawed |= not np.isfinite(flat[i])
    for i in range(len(scores)):
        flawed |= (not np.isfinite(scores[i])) | (scores[i] < floor)
    rows, count = np.arange(len(scores)), 0
    if not flawed:
        return rows
    for i in range(len(scores)):
        usable = np.isfinite(scores[i]) & (scores[i] >= floor)
        for side in range(4):
            usable &= np.isfinite(boxes[i, side])
        rows[count] = i
        count += usable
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


@subkernel
def by_group(rows: ndarray, classes: ndarray, images: ndarray) -> tuple[ndarray, ndarray]:
    """`rows` by image and then class, and where each such group starts, then where the last ends."""
    rows, starts = sort_by(sort_by(rows, classes), images), np.empty(len(rows) + 1, np.int64)
    starts[0], groups = 0, np.uint64(len(rows) > 0)
    several = len(rows) > 0 and (classes[rows[0]] != classes[rows[-1]] or images[rows[0]] != images[rows[-1]])
    for i in range(1, len(rows) if several else 0):
        row, before = np.uint32(rows[i]), np.uint32(rows[i - 1])
        starts[groups] = i
        groups += np.uint64((classes[row] != classes[before]) | (images[row] != images[before]))
    starts[groups] = len(rows)
    return rows, starts[: np.int64(groups) + 1]


@inline
def keep_first(rows: ndarray, images: ndarray, limit: int) -> int:
    """Move the first `limit` rows of each image to the front, and return how many they are."""
    if len(rows) <= limit:
        return len(rows)
    count = taken = image = 0
    for row in rows:
        if images[row] != image:
            image, taken = images[row], 0
        if taken < limit:
            rows[count] = row
            count, taken = count + 1, taken + 1
    return count


@kernel
def best_rows(boxes: ndarray, scores: ndarray, images: ndarray, limit: int) -> ndarray:
    """The finite rows by image, then by falling score, at most `limit` an image."""
    rows = by_score(finite_rows(boxes, scores, -np.inf), scores, images)
    return rows[: keep_first(rows, images, limit)]


@subkernel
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
