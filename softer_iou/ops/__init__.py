"""Operators: tensors in, tensors out, on any device. Nothing here imports Detectron2."""

from softer_iou.ops.fusion import merge_tiles, weighted_box_fusion
from softer_iou.ops.kl_loss import kl_loss
from softer_iou.ops.pooling import prroi_pool
from softer_iou.ops.refinement import refine
from softer_iou.ops.suppression import iou_guided_nms, matrix_nms, nms, rank, soft_nms
from softer_iou.ops.voting import vote

__all__ = [
    "iou_guided_nms",
    "kl_loss",
    "matrix_nms",
    "merge_tiles",
    "nms",
    "prroi_pool",
    "rank",
    "refine",
    "soft_nms",
    "vote",
    "weighted_box_fusion",
]
