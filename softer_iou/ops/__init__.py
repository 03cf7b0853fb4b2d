"""Operators: tensors in, tensors out, on any device. Nothing here imports Detectron2."""

from softer_iou.ops.suppression import nms, rank

__all__ = ["nms", "rank"]
