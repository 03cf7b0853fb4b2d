"""Cascade R-CNN with the IoU branch and a pipeline."""

from collections.abc import Mapping
from typing import Any

import torch
from detectron2.config import CfgNode, configurable
from detectron2.layers import ShapeSpec
from detectron2.modeling import ROI_HEADS_REGISTRY
from detectron2.modeling.roi_heads import CascadeROIHeads
from detectron2.structures import Instances
from torch import Tensor

from softer_iou.modeling.candidates import available_fields, finish, select
from softer_iou.modeling.iou_branch import branch_arguments, branch_losses
from softer_iou.nn.iou_branch import Features, IoUBranch
from softer_iou.nn.pooler import PyramidPooler, image_indices
from softer_iou.postprocess import Detections, Pipeline


@ROI_HEADS_REGISTRY.register()
class SofterCascadeROIHeads(CascadeROIHeads):
    """The stock stages stay as they are, so σ comes from the IoU branch's second regression only."""

    @configurable
    def __init__(
        self, *, iou_branch: IoUBranch | None = None, pipeline: str = "nms | top(100)", **kwargs: Any
    ) -> None:
        super().__init__(**kwargs)
        self.iou_branch, self.pipeline = iou_branch, Pipeline(pipeline)
        self.available = available_fields(False, iou_branch)
        self.pipeline.check(self.available)

    @classmethod
    def from_config(cls, cfg: CfgNode, input_shape: Mapping[str, ShapeSpec]) -> dict[str, Any]:
        heads = cfg.MODEL.ROI_HEADS
        ours = branch_arguments(cfg, input_shape, heads.IN_FEATURES, heads.NUM_CLASSES)
        return super().from_config(cfg, input_shape) | ours

    @classmethod
    def _init_box_head(cls, cfg: CfgNode, input_shape: Mapping[str, ShapeSpec]) -> dict[str, Any]:
        stock_cfg, head = cfg.clone(), cfg.MODEL.ROI_BOX_HEAD
        stock_cfg.defrost()
        stock_cfg.MODEL.ROI_BOX_HEAD.POOLER_TYPE = "ROIAlignV2"  # it would refuse PrRoI
        scales = [1 / input_shape[name].stride for name in cfg.MODEL.ROI_HEADS.IN_FEATURES]
        pooler = PyramidPooler(head.POOLER_RESOLUTION, scales, head.POOLER_TYPE, head.POOLER_SAMPLING_RATIO)
        return super()._init_box_head(stock_cfg, input_shape) | {"box_pooler": pooler}

    def _forward_box(self, features: Features, proposals: list[Instances], targets: Any = None) -> Any:
        if not self.training:
            sizes = [p.image_size for p in proposals]
            return finish(
                self.candidates(features, proposals), self.pipeline, self.iou_branch, features, sizes
            )
        losses = super()._forward_box(features, proposals, targets)
        if self.iou_branch is None:
            return losses
        with torch.no_grad():
            found = self.candidates(features, proposals)
        return losses | branch_losses(self.iou_branch, features, targets, found)

    def _run_stage(
        self, features: list[Tensor], proposals: list[Instances], stage: int
    ) -> tuple[Tensor, ...]:
        return tuple(output.float() for output in super()._run_stage(features, proposals, stage))

    def candidates(self, features: Features, proposals: list[Instances]) -> Detections:
        """The last stage's boxes with the stages' mean scores, before NMS, in input pixels."""
        maps, sizes = [features[name] for name in self.box_in_features], [p.image_size for p in proposals]
        scores = []
        for stage, predictor in enumerate(self.box_predictor):
            predictions = self._run_stage(maps, proposals, stage)
            scores.append(predictions[0].softmax(1)[:, :-1])
            boxes = predictor.predict_boxes(predictions, proposals)
            proposals = self._create_proposals_from_boxes([b.clone() for b in boxes], sizes)
        mean = torch.stack(scores).mean(0)
        return select(mean, torch.cat(boxes), image_indices(boxes), sizes, predictor.test_score_thresh)[0]
