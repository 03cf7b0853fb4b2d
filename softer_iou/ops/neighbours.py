"""What the boxes around each box say about it, as a few numbers for a network to read."""

import numpy as np
import torch
from torch import Tensor

from softer_iou.ops.geometry import is_proper, sides
from softer_iou.ops.kernels.neighbours import CLOSE_IOU, HELD_SHARE, RIVAL_IOU, sweep_neighbours


def summarize_neighbours(boxes: Tensor, scores: Tensor, classes: Tensor, images: Tensor) -> Tensor:
    """Describe each box by the others of its image.

    Args:
        boxes: (n, 4) float32, on the CPU.
        scores: (n,) float32, above 0.

    Returns:
        (n, 12), with the columns that `kernels.neighbours` lists. A box without an area has zeros, and is
        nobody's neighbour.
    """
    if torch.onnx.is_in_onnx_export():
        return summarize_all_pairs(boxes, scores, classes)
    arrays = [np.ascontiguousarray(tensor.numpy(force=True)) for tensor in (boxes, scores, classes, images)]
    order = np.lexsort((arrays[0][:, 0], arrays[3]))
    return torch.from_numpy(sweep_neighbours(*arrays, order))


def summarize_all_pairs(boxes: Tensor, scores: Tensor, classes: Tensor) -> Tensor:
    """`summarize_neighbours` for one image, as (n, n) tables, which is the form that ONNX can hold."""
    proper, size, rows = is_proper(boxes), sides(boxes), torch.arange(boxes.shape[0])
    area = (size[:, 0] * size[:, 1]).clamp(min=1e-12)
    common = (boxes[:, None, 2:].minimum(boxes[:, 2:]) - boxes[:, None, :2].maximum(boxes[:, :2])).clamp(
        min=0
    )
    shared = common[..., 0] * common[..., 1] * (proper[:, None] & proper & (rows[:, None] != rows))
    iou, covered, held = shared / (area[:, None] + area - shared), shared / area[:, None], shared / area
    own = classes[:, None] == classes
    better, other = own & (scores > scores[:, None]), ~own * scores
    weights = (own & (iou > CLOSE_IOU)) * scores * iou * iou
    offsets, support = boxes - boxes[:, None], weights.sum(1)
    divisor = (support + scores)[:, None] * size.clamp(min=1e-12)

    def most(table: Tensor) -> Tensor:
        return torch.cat([table, torch.zeros_like(scores)[:, None]], 1).amax(1)

    columns = [
        support / scores,
        most(better * iou),
        most(better * scores * covered),
        (better * scores * iou * iou).sum(1),
        ((own & (iou <= CLOSE_IOU) & (held > HELD_SHARE)) * scores).sum(1),
        most(other * (iou > RIVAL_IOU)),
        most(other * covered),
        most(other * held),
    ]
    spread = (weights[..., None] * offsets.abs()).sum(1) / divisor
    return torch.cat([spread, torch.stack(columns, 1)], 1)
