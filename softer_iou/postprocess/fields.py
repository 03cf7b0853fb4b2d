"""The fields of `Detections`: one table of what each is, and the reading of a value as one of them."""

from dataclasses import dataclass
from enum import Enum, auto
from typing import Any

import numpy as np
import torch
from torch import Tensor

from softer_iou.errors import UserError


class Kind(Enum):
    """What a field's numbers are, which decides their type and how they move with the image."""

    BOX = auto()  # x1, y1, x2, y2: shifted, scaled and mirrored
    EDGE_LENGTHS = auto()  # a length for each edge: scaled, and left swaps with right in a mirror
    SIZE = auto()  # a width and a height: scaled
    NUMBER = auto()  # this and the kinds below do not move
    ID = auto()  # a whole number
    ANYTHING = auto()  # of any shape and type, and kept as given


@dataclass(frozen=True)
class Field:
    """One field of `Detections`.

    Attributes:
        row_shape: the shape of one row; None allows any.
        description: what it is and where it comes from, in the words of an error message.
        optional: it may be absent.
        stored: a candidates file holds it.
        from_branch: the IoU branch gives it.
        second_regression: it is part of the second regression, which holds only for the box that it began at.
    """

    kind: Kind
    row_shape: tuple[int, ...] | None
    description: str
    optional: bool = True
    stored: bool = True
    from_branch: bool = False
    second_regression: bool = False


def _second_regression(name: str, kind: Kind, row_shape: tuple[int, ...]) -> Field:
    description = f"the second regression ({name}), which comes from an IoU head trained to regress boxes"
    return Field(kind, row_shape, description, from_branch=True, second_regression=True)


FIELDS = {
    "boxes": Field(Kind.BOX, (4,), "the boxes", optional=False),
    "scores": Field(Kind.NUMBER, (), "the current scores", optional=False),
    "classes": Field(Kind.ID, (), "the class ids", optional=False),
    "class_scores": Field(Kind.NUMBER, (), "the detector's own scores", optional=False),
    "images": Field(Kind.ID, (), "each row's image", optional=False),
    "box_std": Field(Kind.EDGE_LENGTHS, (4,), "each box's σ (box_std), which comes from the variance head"),
    "pred_iou": Field(
        Kind.NUMBER, (), "the predicted IoU (pred_iou), which comes from the IoU head", from_branch=True
    ),
    "features": Field(
        Kind.ANYTHING, None, "each box's feature (features), which comes from the box head", stored=False
    ),
    "next_boxes": _second_regression("next_boxes", Kind.BOX, (4,)),
    "next_std": _second_regression("next_std", Kind.EDGE_LENGTHS, (4,)),
    "next_iou": _second_regression("next_iou", Kind.NUMBER, ()),
    "next_scores": Field(
        Kind.NUMBER,
        (),
        "the second class score (next_scores), which comes from the IoU head's classifier",
        from_branch=True,
    ),
    "image_wh": Field(
        Kind.SIZE, (2,), "the width and height of each box's image (image_wh), which come from the image"
    ),
    "sources": Field(Kind.ID, (), "each box's source (sources), which comes from `Detections.join_sources`"),
    "share": Field(
        Kind.NUMBER, (), "its source's weight (share), which comes from `Detections.join_sources`"
    ),
    "tile": Field(Kind.BOX, (4,), "each box's tile (tile), which comes from `Detections.from_tiles`"),
    "tile_overlap": Field(
        Kind.EDGE_LENGTHS, (4,), "its tile's overlaps (tile_overlap), which come from `Detections.from_tiles`"
    ),
}
SOURCE_FIELDS = ("sources", "share", "tile", "tile_overlap")  # boxes lose these when they are merged
OPTIONAL_FIELDS = tuple(name for name, field in FIELDS.items() if field.optional)
STORED_FIELDS = tuple(name for name, field in FIELDS.items() if field.stored)
BRANCH_FIELDS = tuple(name for name, field in FIELDS.items() if field.from_branch)
SECOND_REGRESSION = tuple(name for name, field in FIELDS.items() if field.second_regression)


def as_tensor(name: str, value: Any, device: torch.device | None = None) -> Tensor:
    """A tensor, an array or lists as a tensor. Lists lose no digit: their fractions become float64."""
    if isinstance(value, Tensor):
        return value if device is None or value.device == device else value.to(device)
    try:
        if isinstance(value, list | tuple) and value and isinstance(value[0], Tensor):
            return torch.stack(list(value)).to(device)
        return torch.as_tensor(np.array(value), device=device)  # a copy, since torch refuses reversed views
    except (TypeError, ValueError, RuntimeError) as error:
        raise UserError(
            f"{name} must be numbers in a tensor, an array or lists of one length: {error}"
        ) from error


def as_column(name: str, value: Any, count: int, device: torch.device) -> Tensor:
    """`value` as the field `name` of `count` rows. Raises UserError if it cannot be that."""
    field, column = FIELDS[name], as_tensor(name, value, device)
    shape = (count, *(column.shape[1:] if field.row_shape is None else field.row_shape))
    if column.shape != shape:
        if count or column.numel():
            raise UserError(f"{name} must have shape {shape}, a row for each box, not {tuple(column.shape)}")
        column = column.reshape(shape)
    if field.kind is Kind.ID:
        if column.is_floating_point() and not bool((column.frac() == 0).all()):
            raise UserError(f"{name} must be whole numbers; check that the arguments are in the right order")
        return column if column.dtype == torch.int64 else column.long()
    if column.dtype == torch.float32 or (column.dtype == torch.float64 and hasattr(value, "dtype")):
        return column
    if field.kind is Kind.ANYTHING and column.dtype != torch.float64:
        return column
    is_exact = column.dtype not in (torch.float16, torch.bfloat16)
    return narrowed(column.double()) if field.kind is Kind.BOX and is_exact else column.float()


def narrowed(boxes: Tensor, max_sides_away: float = 1024) -> Tensor:
    """Float64 `boxes` as float32, unless one lies over `max_sides_away` of its own sides from the origin.

    Float32 would blur such a box, as it does those in map coordinates.
    """
    side = (boxes[:, 2:] - boxes[:, :2]).amax(1)
    is_far = (boxes.abs().amax(1) > max_sides_away * side) & (side > 0)
    return boxes if bool(is_far.any()) else boxes.float()
