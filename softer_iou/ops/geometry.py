"""Box arithmetic in plain torch. Boxes are (..., 4) tensors of x1, y1, x2, y2."""

import torch
from torch import Tensor

_DELTA_WEIGHT = 10.0


def sides(boxes: Tensor) -> Tensor:
    """(w, h, w, h) of each box."""
    size = boxes[..., 2:] - boxes[..., :2]
    return torch.cat([size, size], -1)


def pixels_per_delta(boxes: Tensor) -> Tensor:
    """The unit of corner deltas: a delta of 1 moves an edge by a tenth of the box's side."""
    return sides(boxes) / _DELTA_WEIGHT


def clip(boxes: Tensor, image_sizes: Tensor) -> Tensor:
    """Clip to images of (..., 2) width and height."""
    return boxes.clamp(min=0).minimum(torch.cat([image_sizes, image_sizes], -1))


def is_proper(boxes: Tensor) -> Tensor:
    """Whether each box is finite and has an area."""
    return boxes.isfinite().all(-1) & (boxes[..., 2:] > boxes[..., :2]).all(-1)


def paired_iou(a: Tensor, b: Tensor) -> Tensor:
    """IoU of boxes that broadcast against each other; 0 for an inverted box."""

    def area(low: Tensor, high: Tensor) -> Tensor:
        return (high - low).clamp(min=0).prod(-1)

    shared = area(a[..., :2].maximum(b[..., :2]), a[..., 2:].minimum(b[..., 2:]))
    union = area(a[..., :2], a[..., 2:]) + area(b[..., :2], b[..., 2:]) - shared
    return shared / union.clamp(
        min=1e-30 if union.dtype == torch.float64 else 1e-12
    )  # degrees make tiny areas


def pairwise_iou(a: Tensor, b: Tensor) -> Tensor:
    """(n, m): `paired_iou` of each of the (n, 4) boxes with each of the (m, 4), with less work."""
    width = (a[:, 2:3].minimum(b[:, 2]) - a[:, 0:1].maximum(b[:, 0])).clamp(min=0)
    height = (a[:, 3:4].minimum(b[:, 3]) - a[:, 1:2].maximum(b[:, 1])).clamp(min=0)
    shared, sizes = width * height, [(each[:, 2:] - each[:, :2]).clamp(min=0) for each in (a, b)]
    union = sizes[0][:, :1] * sizes[0][:, 1:] + sizes[1][:, 0] * sizes[1][:, 1] - shared
    return shared / union.clamp(min=1e-12)


class CornerTransform:
    """Corner deltas, in the place of Detectron2's centre and size `Box2BoxTransform`."""

    weights = (_DELTA_WEIGHT,) * 4

    def get_deltas(self, src_boxes: Tensor, target_boxes: Tensor) -> Tensor:
        return (target_boxes - src_boxes) / pixels_per_delta(src_boxes)

    def apply_deltas(self, deltas: Tensor, boxes: Tensor) -> Tensor:
        """Decode (N, K·4) deltas against (N, 4) boxes."""
        moves = deltas.float().unflatten(1, (deltas.shape[1] // 4, 4)) * pixels_per_delta(boxes)[:, None]
        return (boxes[:, None] + moves).flatten(1)
