"""Training boxes for the IoU branch."""

import math
from typing import NamedTuple

import torch
import torch.nn.functional as F
from torch import Tensor

from softer_iou.ops.geometry import clip, paired_iou, sides

_STEPS = 64
_CLASSIFIED = 32  # boxes an image
_OBJECTS_FOR_ALL_DRAWS = 3  # an image with fewer found objects gets fewer of the detector's boxes
_LARGEST_SHAKE = 0.12
_UNSHAKEN_SHARE = 0.3
_UNTOLD_SHARE = 0.1  # of the detector's boxes, whose origin the head is not told
_LOST_BELOW = 0.25  # the IoU at which a shaken box no longer belongs to an object

UNKNOWN_SHAKE = -1.0


class TrainingImage(NamedTuple):
    """One image's labels and the detector's own candidates, in input pixels."""

    wh: Tensor
    gt_boxes: Tensor
    gt_classes: Tensor
    pred_boxes: Tensor
    pred_scores: Tensor
    pred_classes: Tensor


class Samples(NamedTuple):
    """One image's N training boxes.

    Attributes:
        boxes, classes: (N, 4) and (N,).
        gt_boxes: (N, 4) the true box of that class that fits each best.
        origins: (N, 2) the detector's score, and the σ of the noise that was added to its edges as a share
            of the side. That is `UNKNOWN_SHAKE` for a box of which the head is told neither.
    """

    boxes: Tensor
    classes: Tensor
    gt_boxes: Tensor
    origins: Tensor


def unknown_origins(boxes: Tensor) -> Tensor:
    """The origins of boxes that are to be judged by the pixels alone."""
    return torch.full_like(boxes[:, :2].detach(), UNKNOWN_SHAKE)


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


def boxes_to_judge(image: TrainingImage, jittered: int, own: int, min_iou: float, shake: bool) -> Samples:
    """`jittered` boxes around the true ones, and at most `own` from the candidates above `min_iou`.

    With `shake`, candidates are drawn with replacement and most get noise. So a detector that gives one box
    an object, or is nearly right on its training images, still shows the head all sizes of error.
    """
    gt_boxes = image.gt_boxes
    if len(gt_boxes) == 0:
        return Samples(gt_boxes, image.gt_classes, gt_boxes, unknown_origins(gt_boxes))
    boxes, source = jitter_boxes(gt_boxes, image.wh, jittered, min_iou)
    ious, objects = _best_match(image, image.pred_boxes, image.pred_classes)
    rows = (ious > min_iou).nonzero()[:, 0]
    if shake and own and len(rows):
        rows = rows[_draw_by_object(objects[rows], image.pred_scores[rows], own)]
        found, origins = _shake(image.pred_boxes[rows], image.pred_scores[rows], image.wh)
    else:
        rows = _choose(rows, own)
        found = image.pred_boxes[rows]
        origins = unknown_origins(found)
    boxes, origins = torch.cat([boxes, found]), torch.cat([unknown_origins(boxes), origins])
    classes = torch.cat([image.gt_classes[source], image.pred_classes[rows]])
    ious, objects = _best_match(image, boxes, classes)
    kept = (ious > (min(_LOST_BELOW, min_iou) if shake else 0)).nonzero()[:, 0]
    return Samples(boxes[kept], classes[kept], gt_boxes[objects[kept]], origins[kept])


def _best_match(image: TrainingImage, boxes: Tensor, classes: Tensor) -> tuple[Tensor, Tensor]:
    """Each box's highest IoU with an object of its class, and that object's index."""
    return (paired_iou(boxes[:, None], image.gt_boxes) * (classes[:, None] == image.gt_classes)).max(1)


def _draw_by_object(objects: Tensor, scores: Tensor, most: int) -> Tensor:
    """Rows drawn so that each object is as likely as any other, and its confident candidates likelier."""
    weights = scores.float().clamp(min=1e-6).sqrt()
    found, objects = objects.unique(return_inverse=True)
    totals = weights.new_zeros(len(found)).index_add(0, objects, weights)
    count = min(most, math.ceil(most * len(found) / _OBJECTS_FOR_ALL_DRAWS))
    return torch.multinomial(weights / totals[objects], count, replacement=True)


def _shake(boxes: Tensor, scores: Tensor, image_wh: Tensor) -> tuple[Tensor, Tensor]:
    """The boxes with noise on their edges, and their origins."""
    amount, telling = torch.rand(2, len(boxes), device=boxes.device)
    shakes = _LARGEST_SHAKE * (amount - _UNSHAKEN_SHARE).clamp(min=0) / (1 - _UNSHAKEN_SHARE)
    shaken = clip(boxes + torch.randn_like(boxes) * shakes[:, None] * sides(boxes), image_wh)
    return shaken, torch.stack([scores, shakes.masked_fill(telling < _UNTOLD_SHARE, UNKNOWN_SHAKE)], 1)


def boxes_to_classify(image: TrainingImage, background: int) -> tuple[Tensor, Tensor]:
    """Some of one image's candidates, with the class of the object that each covers by IoU above 0.5."""
    boxes = _choose(image.pred_boxes, _CLASSIFIED)
    overlaps = F.pad(paired_iou(boxes[:, None], image.gt_boxes), (1, 0), value=0.5)
    return boxes, F.pad(image.gt_classes, (1, 0), value=background)[overlaps.argmax(1)]


def _choose(rows: Tensor, count: int) -> Tensor:
    return rows[torch.randperm(len(rows), device=rows.device)[:count]]
