"""The IoU branch inside a Detectron2 model: built from a config, and trained on `Instances`."""

from collections.abc import Mapping, Sequence
from typing import Any

from detectron2.config import CfgNode
from detectron2.layers import ShapeSpec
from detectron2.structures import Instances
from torch import Tensor

from softer_iou.modeling.candidates import split_images, wh_tensor
from softer_iou.modeling.config import pipeline_spec
from softer_iou.modeling.fine_fpn import FINE_FEATURE
from softer_iou.nn.iou_branch import Features, IoUBranch
from softer_iou.nn.iou_samples import TrainingImage
from softer_iou.nn.pooler import PyramidPooler
from softer_iou.postprocess import Detections


def branch_arguments(
    cfg: CfgNode, input_shape: Mapping[str, ShapeSpec], in_features: list[str], num_classes: int
) -> dict[str, Any]:
    """The `iou_branch` and `pipeline` arguments that all our detectors take."""
    settings, branch = cfg.MODEL.SOFTER_IOU.IOU, None
    if settings.ENABLED:
        scales = [1 / input_shape[name].stride for name in in_features]
        finer = input_shape.get(FINE_FEATURE)
        if finer is not None and 2 * finer.stride != input_shape[in_features[0]].stride:
            finer = None
        branch = IoUBranch(
            in_features=in_features,
            in_channels=input_shape[in_features[0]].channels,
            pooler=PyramidPooler(settings.POOLER_RESOLUTION, scales, settings.POOLER_TYPE),
            num_classes=num_classes,
            head=settings.HEAD,
            fc_dim=settings.FC_DIM,
            margin=settings.MARGIN,
            reclassify=settings.RECLASSIFY,
            boxes_per_image=settings.BOXES_PER_IMAGE,
            pred_boxes_per_image=settings.PRED_BOXES_PER_IMAGE,
            min_iou=settings.MIN_IOU,
            loss_weight=settings.LOSS_WEIGHT,
            regress_loss_weight=settings.REGRESS_LOSS_WEIGHT,
            feature_gradient=settings.FEATURE_GRADIENT,
            copy_iou=settings.COPY_IOU,
            finer_feature=None if finer is None else (FINE_FEATURE, finer.channels),
        )
    return {"iou_branch": branch, "pipeline": pipeline_spec(cfg)}


def branch_losses(
    branch: IoUBranch, features: Features, targets: Sequence[Instances], candidates: Detections
) -> dict[str, Tensor]:
    """The branch's losses on a batch. `candidates` are the detector's own, in input pixels."""
    sizes, images = wh_tensor([target.image_size for target in targets], candidates.boxes.device), []
    for index, (target, own) in enumerate(zip(targets, split_images(candidates, len(targets)), strict=True)):
        images.append(
            TrainingImage(
                sizes[index], target.gt_boxes.tensor, target.gt_classes, own.boxes, own.scores, own.classes
            )
        )
    return branch.losses(features, images)
