"""Matching anchors and proposals to labelled objects as Detectron2 does, in bounded memory."""

import torch
from detectron2.modeling.matcher import Matcher
from detectron2.structures import Boxes, pairwise_iou
from torch import Tensor

from softer_iou.ops.host import constant

MAX_PAIRS = 2**22  # overlaps that are held at once


def match(matcher: Matcher, gt_boxes: Boxes, boxes: Boxes) -> tuple[Tensor, Tensor]:
    """What `matcher(pairwise_iou(gt_boxes, boxes))` returns, computed for a few objects at a time.

    Returns:
        For each of the N `boxes`, the index of the object that it overlaps most, and its int8 label: 1 for
        foreground, 0 for background and -1 for ignored.
    """
    best = boxes.tensor.new_zeros(len(boxes))
    matched, is_an_objects_best = torch.zeros_like(best, dtype=torch.long), best.bool()
    step = max(1, MAX_PAIRS // max(1, len(boxes)))
    for start in range(0, len(gt_boxes), step):
        overlaps = pairwise_iou(gt_boxes[start : start + step], boxes)
        values, rows = overlaps.max(0)
        matched, best = torch.where(values > best, rows + start, matched), torch.maximum(values, best)
        if matcher.allow_low_quality_matches:
            is_an_objects_best |= (overlaps == overlaps.amax(1, keepdim=True)).any(0)
    bands = torch.bucketize(best, constant(tuple(matcher.thresholds[1:-1]), best), right=True)
    labels = constant(tuple(matcher.labels), matched)[bands].to(torch.int8)
    return matched, labels.masked_fill(is_an_objects_best, 1)


def matched_boxes(gt_boxes: Boxes, matched: Tensor) -> Tensor:
    """(N, 4): each box's object, or zeros in an image without objects."""
    return gt_boxes.tensor[matched] if len(gt_boxes) else gt_boxes.tensor.new_zeros(len(matched), 4)
