"""Training boxes for the IoU branch."""

from typing import NamedTuple

import torch
import torch.nn.functional as F
from torch import Tensor

from softer_iou.ops.geometry import clip, paired_iou, sides

_STEPS = 64
_CLASSIFIED = 32  # boxes an image


class TrainingImage(NamedTuple):
    """One image's labels and the detector's own candidates, in input pixels."""

    wh: Tensor
    gt_boxes: Tensor
    gt_classes: Tensor
    pred_boxes: Tensor
    pred_scores: Tensor
    pred_classes: Tensor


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


def boxes_to_judge(
    image: TrainingImage, jittered: int, own: int, min_iou: float
) -> tuple[Tensor, Tensor, Tensor]:
    """One image's training boxes, their classes, and the true box of that class that fits each best."""
    gt_boxes = image.gt_boxes
    if len(gt_boxes) == 0:
        return gt_boxes, image.gt_classes, gt_boxes
    boxes, source = jitter_boxes(gt_boxes, image.wh, jittered, min_iou)
    boxes, classes = (
        torch.cat([boxes, image.pred_boxes]),
        torch.cat([image.gt_classes[source], image.pred_classes]),
    )
    best, match = (paired_iou(boxes[:, None], gt_boxes) * (classes[:, None] == image.gt_classes)).max(1)
    close = jittered + (best[jittered:] > min_iou).nonzero()[:, 0]
    rows = torch.cat([(best[:jittered] > 0).nonzero()[:, 0], _choose(close, own)])
    return boxes[rows], classes[rows], gt_boxes[match[rows]]


def boxes_to_classify(image: TrainingImage, background: int) -> tuple[Tensor, Tensor]:
    """Some of one image's candidates, with the class of the object that each covers by IoU above 0.5."""
    boxes = _choose(image.pred_boxes, _CLASSIFIED)
    overlaps = F.pad(paired_iou(boxes[:, None], image.gt_boxes), (1, 0), value=0.5)
    return boxes, F.pad(image.gt_classes, (1, 0), value=background)[overlaps.argmax(1)]


def _choose(rows: Tensor, count: int) -> Tensor:
    return rows[torch.randperm(len(rows), device=rows.device)[:count]]
