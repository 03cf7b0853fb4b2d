"""The container that goes through a pipeline."""

from __future__ import annotations

from collections.abc import Sequence
from dataclasses import dataclass
from typing import Any, NamedTuple

import numpy as np
import torch
from torch import Tensor

from softer_iou.errors import UserError
from softer_iou.ops.host import move

OPTIONAL_FIELDS = ("box_std", "pred_iou", "features", "next_boxes", "next_std", "next_iou", "next_scores")
_COLUMNS = ("boxes", "scores", "classes", "class_scores", "images", *OPTIONAL_FIELDS)
_FOUR_WIDE = ("boxes", "box_std", "next_boxes", "next_std")


class Voters(NamedTuple):
    """The candidates as they entered the first suppressor; `classes` is None if that was class-agnostic."""

    boxes: Tensor
    scores: Tensor
    classes: Tensor | None
    images: Tensor
    box_std: Tensor | None


@dataclass(frozen=True, init=False, eq=False, repr=False)
class Detections:
    """Scored boxes of one image or many, one row each. It is never changed in place.

    Fields may be given as tensors, arrays or lists; all end up on the device of `boxes`. Half-precision and
    whole numbers become float32, ids become int64, and `features` stays as it is.

    Attributes:
        boxes: (n, 4) x1, y1, x2, y2 in original-image pixels; the width is x2 - x1.
        scores: (n,) the current score, which stages rank by and may change.
        classes: (n,) class ids, any integers.
        box_std: (n, 4) standard deviation of each coordinate in pixels, or None.
        pred_iou: (n,) predicted IoU with the true box, or None.
        class_scores: (n,) the detector's own score, which no stage changes. Defaults to `scores`.
        images: (n,) index of each row's image. Defaults to 0.
        features: (n, ...) anything that should travel with its row, or None.
        next_boxes, next_std, next_iou: a second regression of each box, with its σ and predicted IoU, or
            None. The stage `regress` puts them in the place of `boxes`, `box_std` and `pred_iou`.
        next_scores: (n,) a second score for the row's class, or None. The stage `reclassify` mixes it in.
        voters: set by the first suppressor of a pipeline, for the voting stages.
    """

    boxes: Tensor
    scores: Tensor
    classes: Tensor
    class_scores: Tensor
    images: Tensor
    box_std: Tensor | None = None
    pred_iou: Tensor | None = None
    features: Tensor | None = None
    next_boxes: Tensor | None = None
    next_std: Tensor | None = None
    next_iou: Tensor | None = None
    next_scores: Tensor | None = None
    voters: Voters | None = None

    def __init__(
        self,
        boxes: Any,
        scores: Any,
        classes: Any,
        box_std: Any = None,
        pred_iou: Any = None,
        class_scores: Any = None,
        images: Any = None,
        features: Any = None,
        next_boxes: Any = None,
        next_std: Any = None,
        next_iou: Any = None,
        next_scores: Any = None,
    ) -> None:
        boxes = _tensor("boxes", boxes, None)
        count, device = (boxes.shape[0] if boxes.ndim else 1), boxes.device
        if class_scores is None:
            class_scores = scores
        if images is None:
            images = torch.zeros(count, dtype=torch.int64, device=device)
        required = (boxes, scores, classes, class_scores, images)
        optional = (box_std, pred_iou, features, next_boxes, next_std, next_iou, next_scores)
        self._set(dict(zip(_COLUMNS, required + optional, strict=True)), count, device)

    @classmethod
    def from_one_stage(cls, rows: Any, min_objectness: float = 0.05, multiply: bool = False) -> Detections:
        """Candidates from a YOLO-style output, (n, 5 + K) or (images, n, 5 + K).

        A row is centre x, centre y, width, height, objectness and K class values. Rows whose objectness is
        under `min_objectness` are dropped. Each other row takes its most likely class, whose value becomes
        `class_scores`. `scores` is the objectness, times that value if `multiply`. Follow it with
        `nms(agnostic=True)` for the classic one-stage result.
        """
        rows = _tensor("one-stage output", rows, None)
        if rows.ndim not in (2, 3) or rows.shape[-1] < 6:
            raise UserError(
                f"one-stage output must have shape (n, 5 + K) or (images, n, 5 + K), not {tuple(rows.shape)}:"
                " each row is centre x, centre y, width, height, objectness and at least one class value"
            )
        rows = rows if rows.ndim == 3 else rows[None]
        images, index = (_at_least_float32(rows[..., 4]) >= min_objectness).nonzero(as_tuple=True)
        rows = _at_least_float32(rows[images, index])
        centres, half_sizes, objectness = rows[:, :2], rows[:, 2:4] / 2, rows[:, 4]
        values, classes = rows[:, 5:].max(dim=1)
        boxes = torch.cat([centres - half_sizes, centres + half_sizes], dim=1)
        scores = objectness * values if multiply else objectness
        return cls(boxes, scores, classes, class_scores=values, images=images)

    @classmethod
    def cat(cls, parts: Sequence[Detections]) -> Detections:
        """The rows of all `parts`, which must have the same fields. `images` stays; `voters` is dropped."""
        if not parts:
            return cls([], [], [])
        if len(kinds := {part.fields for part in parts}) > 1:
            raise UserError(f"cannot join detections whose fields differ: {sorted(map(sorted, kinds))}")
        return _assemble(
            {name: torch.cat([vars(part)[name] for part in parts]) for name in parts[0].columns()}
        )

    @property
    def fields(self) -> frozenset[str]:
        """The names of the optional fields that are present."""
        return frozenset(vars(self).keys() & OPTIONAL_FIELDS)

    def columns(self) -> dict[str, Tensor]:
        """Every tensor that is present, by name: `Detections(**d.columns())` rebuilds `d`."""
        return {name: value for name, value in vars(self).items() if name != "voters"}

    def replace(self, **fields: Any) -> Detections:
        """A copy with these fields replaced; None removes an optional one. The rest is shared, not copied."""
        if unknown := fields.keys() - {*_COLUMNS, "voters"}:
            raise UserError(f"Detections has no field {min(unknown)!r}; it has {', '.join(_COLUMNS)}")
        result = _assemble(vars(self))
        result._set(fields, len(self), self.boxes.device)
        return result

    def with_voters(self, agnostic: bool) -> Detections:
        """A copy whose `voters` are these rows."""
        voters = Voters(
            self.boxes, self.scores, None if agnostic else self.classes, self.images, self.box_std
        )
        return _assemble(vars(self) | {"voters": voters})

    def to(self, device: torch.device | str) -> Detections:
        """The same rows on `device`, moved in one transfer."""
        columns = self.columns()
        moved = move(list(columns.values()), torch.device(device))
        return _assemble(vars(self) | dict(zip(columns, moved, strict=True)))

    def __len__(self) -> int:
        return self.boxes.shape[0]

    def __getitem__(self, index: Any) -> Detections:
        """The rows chosen by a mask, indices, a slice or one integer."""
        columns = self.columns()
        if (
            not isinstance(index, Tensor)
            or index.dtype != torch.int64
            or index.ndim != 1
            or not self.boxes.is_cpu
        ):
            index = torch.arange(len(self), device=self.boxes.device)[index].reshape(-1)
        index = index.to(self.boxes.device)
        try:
            chosen = {name: column.index_select(0, index) for name, column in columns.items()}
        except (IndexError, RuntimeError):  # index_select is the faster, but refuses negative indices
            chosen = {name: column[index] for name, column in columns.items()}
        return _assemble(vars(self) | chosen)

    def __repr__(self) -> str:
        return f"Detections({', '.join(f'{name}={tuple(c.shape)}' for name, c in self.columns().items())})"

    def _set(self, fields: dict[str, Any], count: int, device: torch.device) -> None:
        for name, value in fields.items():
            if value is not None:
                vars(self)[name] = value if name == "voters" else _column(name, value, count, device)
            elif name in OPTIONAL_FIELDS or name == "voters":
                vars(self).pop(name, None)
            else:
                raise UserError(f"Detections needs {name}: give one value for each box")


def _assemble(fields: dict[str, Any]) -> Detections:
    """Detections from fields that are known to be valid."""
    result = object.__new__(Detections)
    vars(result).update(fields)
    return result


def _at_least_float32(tensor: Tensor) -> Tensor:
    return tensor if tensor.dtype in (torch.float32, torch.float64) else tensor.float()


def _tensor(name: str, value: Any, device: torch.device | None) -> Tensor:
    if isinstance(value, Tensor) and (device is None or value.device == device):
        return value
    try:  # torch refuses arrays that are reversed views, hence the copy
        return torch.as_tensor(value.copy() if isinstance(value, np.ndarray) else value, device=device)
    except (TypeError, ValueError) as error:
        raise UserError(
            f"{name} must be numbers in a tensor, an array or lists of one length: {error}"
        ) from error


def _column(name: str, value: Any, count: int, device: torch.device) -> Tensor:
    """`value` as the field `name` of `count` rows."""
    column = _tensor(name, value, device)
    shape = (
        (count, *column.shape[1:]) if name == "features" else (count, 4) if name in _FOUR_WIDE else (count,)
    )
    if column.shape != shape:
        if count or column.numel():
            raise UserError(f"{name} must have shape {shape}, a row for each box, not {tuple(column.shape)}")
        column = column.reshape(shape)
    if name not in ("classes", "images"):
        return column if name == "features" else _at_least_float32(column)
    if column.is_floating_point() and not bool((column.frac() == 0).all()):
        raise UserError(f"{name} must be whole numbers; check that the arguments are in the right order")
    return column if column.dtype == torch.int64 else column.long()
