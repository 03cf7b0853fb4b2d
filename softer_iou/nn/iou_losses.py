"""The IoU branch's losses. Each is a mean over N boxes, and zero where there is none."""

import torch.nn.functional as F
from torch import Tensor

from softer_iou.nn.band_head import BandHead, line_targets
from softer_iou.nn.iou_heads import EdgeHead, FcHead, IoUOutput
from softer_iou.ops.geometry import clip, paired_iou, pixels_per_delta
from softer_iou.ops.kl_loss import kl_loss

# Beside the L1 loss on the four corner deltas:
_OVERLAP_WEIGHT = 12.0
_VARIANCE_WEIGHT = 0.5
_LINE_WEIGHT = 0.5
# Beside the loss on the given box's IoU:
_NEXT_IOU_WEIGHT = 0.5
_CLASS_WEIGHT = 0.5


def head_losses(
    head: BandHead | EdgeHead | FcHead,
    output: IoUOutput,
    boxes: Tensor,
    gt_boxes: Tensor,
    image_wh: Tensor,
    iou_weight: float,
    regress_weight: float,
) -> dict[str, Tensor]:
    """`loss_iou` and, for a head that regresses, `loss_next_box` and `loss_next_iou`.

    Args:
        boxes, gt_boxes: (N, 4) what the head judged, and the truth for each.
        image_wh: (N, 2) the size of each box's image.
    """
    sums = {"loss_iou": iou_weight * head.iou_loss(output.raw_iou, paired_iou(boxes, gt_boxes))}
    if output.deltas is not None and output.log_var is not None and output.next_raw_iou is not None:
        unit = pixels_per_delta(boxes)
        moved = boxes + output.deltas * unit
        error = (moved - gt_boxes) / unit
        # L1 and 1 - IoU fit the deltas; the KL loss only fits their variance.
        fit = error.abs().sum() + _OVERLAP_WEIGHT * (1 - paired_iou(moved, gt_boxes)).sum()
        fit = fit + _VARIANCE_WEIGHT * kl_loss(error.detach(), output.log_var, "log_var").sum()
        if output.line_log_probs is not None:
            fit = fit - _LINE_WEIGHT * (line_targets((gt_boxes - boxes) / unit) * output.line_log_probs).sum()
        sums["loss_next_box"] = regress_weight * fit
        next_iou = paired_iou(clip(moved.detach(), image_wh), gt_boxes)
        sums["loss_next_iou"] = _NEXT_IOU_WEIGHT * iou_weight * head.iou_loss(output.next_raw_iou, next_iou)
    return {name: total / max(len(boxes), 1) for name, total in sums.items()}


def class_loss(logits: Tensor, gt_classes: Tensor) -> Tensor:
    """The loss on the second class score, from (N, classes + 1) logits."""
    return _CLASS_WEIGHT * F.cross_entropy(logits, gt_classes, reduction="sum") / max(len(logits), 1)
