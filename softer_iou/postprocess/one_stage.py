"""The raw output of a one-stage detector, as the fields of `Detections`.

Each of its n candidates is a box (centre x, centre y, width, height), then an objectness in the layouts that
have one, then K class values.
"""

from typing import Any

import torch
from torch import Tensor

from softer_iou.errors import UserError
from softer_iou.postprocess.fields import as_tensor, narrowed

LAYOUTS = {"yolov5": "(n, 5 + K)", "yolov8": "(4 + K, n)", "yolov8_rows": "(n, 4 + K)"}

_SURE = 0.25  # an objectness or a class value above this stands for an object
_MANY_CLASSES = 2000  # with more values than this in a candidate, and fewer candidates, the axes are swapped
_ROUNDING = 0.01  # a quantised model's probabilities may stray so far outside 0 to 1


def read_one_stage(output: Any, min_objectness: float, multiply: bool, layout: str) -> dict[str, Tensor]:
    """The fields of the candidates that pass `min_objectness`; see `Detections.from_one_stage`."""
    choices = ", ".join(f"{name!r} for {shape}" for name, shape in LAYOUTS.items())
    if layout not in LAYOUTS:
        raise UserError(f"there is no layout {layout!r}; give {choices}")
    given = as_tensor("one-stage output", output)
    rows = given if given.dtype == torch.float64 else given.float()
    rows = rows[None] if rows.ndim == 2 else rows
    rows = rows.mT if layout == "yolov8" and rows.ndim == 3 else rows
    has_objectness = layout == "yolov5"
    if misfit := _misfit(rows, has_objectness):
        raise UserError(
            f"one-stage output of shape {tuple(given.shape)} is not of the layout {layout!r}: {misfit}."
            f" Give layout={choices}; each may have the images as a first axis"
        )
    confidence = rows[..., 4] if has_objectness else rows[..., 4:].amax(2)
    images, index = (confidence >= min_objectness).nonzero(as_tuple=True)
    rows, confidence = rows[images, index], confidence[images, index]
    centres, half_sizes = rows[:, :2], rows[:, 2:4] / 2
    values, classes = rows[:, 4 + has_objectness :].max(dim=1)
    fields = {
        "boxes": torch.cat([centres - half_sizes, centres + half_sizes], dim=1),
        "scores": confidence * values if multiply and has_objectness else confidence,
        "class_scores": values,
    }
    if not hasattr(output, "dtype"):  # lists get the types that they would get in `Detections`
        fields = {
            name: narrowed(value) if name == "boxes" else value.float() for name, value in fields.items()
        }
    return fields | {"classes": classes, "images": images}


def _misfit(rows: Tensor, has_objectness: bool) -> str:
    """Why (images, n, values) `rows` plainly cannot be what they are said to be, or "" if they can."""
    if rows.ndim != 3 or rows.shape[2] < 5 + has_objectness:
        return f"a candidate needs a box{', an objectness' * has_objectness} and at least one class value"
    if not rows.numel():
        return ""
    count, width = rows.shape[1:]
    if width > max(count, _MANY_CLASSES):
        return f"it would have {width:,} values for each of only {count} candidates"
    if not has_objectness:
        return "" if _are_probabilities(rows[..., 4:]) else "its class values are not from 0 to 1"
    objectness, values = rows[..., 4], rows[..., 5:]
    if not _are_probabilities(objectness):  # they may be logits
        is_transposed = count > 4 and _are_probabilities(rows[:, 4:])
        return "its coordinates run along the first four rows" if is_transposed else ""
    if width == 6 and bool((values.frac() == 0).all()) and values.max() > 1:
        return "its last column holds class ids, so these are finished boxes for Detections(boxes, ...)"
    # Without an objectness, a candidate that is sure of the first class has next to nothing for the others.
    totals = values[objectness > _SURE].abs().sum(1)
    if len(totals) and totals.median() < _SURE and (values > _SURE).any():
        return "its fifth column is a class value, not an objectness"
    return ""


def _are_probabilities(values: Tensor) -> bool:
    finite = values.nan_to_num(0, 0, 0)
    return bool(finite.min() >= -_ROUNDING) and bool(finite.max() <= 1 + _ROUNDING)
