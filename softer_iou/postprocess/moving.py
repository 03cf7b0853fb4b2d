"""Moving fields with their image. Each function takes tensors by field name and returns the moved ones."""

from collections.abc import Mapping
from typing import Any

import torch
from torch import Tensor

from softer_iou.errors import UserError
from softer_iou.ops.host import constant
from softer_iou.postprocess.fields import FIELDS, Kind, as_tensor, narrowed

Columns = Mapping[str, Tensor]

_LEFT_FOR_RIGHT = [2, 1, 0, 3]
_MAP_SIDES_AWAY = 2**15  # no picture is so many of its boxes wide: a shift that far is onto a map


def as_pairs(x: Any, y: Any, boxes: Tensor) -> Tensor:
    """(1, 2) or (n, 2), from an x and a y that are each a number or (n,), or from pairs alone in `x`."""
    pairs = as_tensor("x", x, boxes.device)
    if y is not None or not pairs.ndim:
        both = (pairs, pairs if y is None else as_tensor("y", y, boxes.device))
        pairs = torch.stack(torch.broadcast_tensors(*both), -1)
    pairs = pairs[None] if pairs.ndim == 1 else pairs
    if not torch.jit.is_tracing() and pairs.shape not in ((1, 2), (boxes.shape[0], 2)):
        raise UserError(f"give one x and y, or one for each of the {len(boxes)} boxes, not {pairs.shape[0]}")
    return pairs


def shifted(columns: Columns, offset: Tensor) -> dict[str, Tensor]:
    """Add `offset` to the boxes. A float64 offset that takes them onto a map makes them float64."""
    moved = {}
    for name, column in _of_kind(columns, Kind.BOX).items():
        exact = offset.dtype in (torch.float64, torch.int64) and not torch.jit.is_tracing()
        if exact and column.dtype == torch.float32:
            moved[name] = narrowed(column.double() + _twice(offset).to(column.device), _MAP_SIDES_AWAY)
        else:
            moved[name] = column + _twice(offset).to(column)
    return moved


def scaled(columns: Columns, factor: Tensor) -> dict[str, Tensor]:
    """Multiply every coordinate and length by `factor`."""
    return {
        name: column * (factor if FIELDS[name].kind is Kind.SIZE else _twice(factor)).to(column)
        for name, column in _of_kind(columns, Kind.BOX, Kind.EDGE_LENGTHS, Kind.SIZE).items()
    }


def flipped(columns: Columns, width_and_zero: Tensor) -> dict[str, Tensor]:
    """Mirror left and right: x becomes width − x, and the two edges trade places."""
    edges = _of_kind(columns, Kind.BOX, Kind.EDGE_LENGTHS)
    moved = {name: column[:, _LEFT_FOR_RIGHT] for name, column in edges.items()}
    for name, boxes in _of_kind(moved, Kind.BOX).items():
        moved[name] = _twice(width_and_zero).to(boxes) + boxes * constant((-1, 1, -1, 1), boxes)
    return moved


def _of_kind(columns: Columns, *kinds: Kind) -> dict[str, Tensor]:
    return {name: column for name, column in columns.items() if FIELDS[name].kind in kinds}


def _twice(pairs: Tensor) -> Tensor:
    return torch.cat([pairs, pairs], 1)
