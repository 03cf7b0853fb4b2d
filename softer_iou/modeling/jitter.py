"""Training boxes for the IoU branch."""

import torch
from torch import Tensor

from softer_iou.ops.geometry import clip, paired_iou, sides

_STEPS = 64


def jitter_boxes(gt_boxes: Tensor, image_size: Tensor, count: int, min_iou: float) -> tuple[Tensor, Tensor]:
    """`count` boxes inside the image whose IoU with a true box is spread evenly from `min_iou` to 1.

    Each box leaves a random true box in a random direction, and stops nearest to the IoU drawn for it.
    Returns the boxes and the index of the true box that each came from.
    """
    device = gt_boxes.device
    if len(gt_boxes) == 0:
        return gt_boxes, torch.zeros(0, dtype=torch.long, device=device)
    rows = torch.arange(count, device=device)
    source = torch.randint(len(gt_boxes), (count,), device=device)
    wanted = min_iou + (1 - min_iou) * (rows + torch.rand(count, device=device)) / count
    direction = torch.randn(count, 1, 4, device=device)
    direction = direction / direction.abs().amax(2, keepdim=True)
    distance = (torch.arange(_STEPS, device=device) + torch.rand(count, 1, device=device)) / _STEPS
    start = gt_boxes[source, None]
    path = clip(start + direction * distance[..., None] ** 2 * sides(start), image_size)
    nearest = (paired_iou(path, start) - wanted[:, None]).abs().argmin(1)
    return path[rows, nearest], source
