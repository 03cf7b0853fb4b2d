"""Cascade R-CNN with the IoU branch and a pipeline."""

from collections.abc import Mapping
from typing import Any

import torch
from detectron2.config import CfgNode
from detectron2.layers import ShapeSpec
from detectron2.modeling import ROI_HEADS_REGISTRY
from detectron2.modeling.roi_heads import CascadeROIHeads
from detectron2.structures import Instances
from torch import Tensor

from softer_iou.modeling.candidates import select
from softer_iou.modeling.heads import RoiHeadsWithPipeline, is_frozen
from softer_iou.modeling.iou_branch import branch_arguments
from softer_iou.nn.iou_branch import Features
from softer_iou.nn.pooler import PyramidPooler, image_indices
from softer_iou.postprocess import Detections


@ROI_HEADS_REGISTRY.register()
class SofterCascadeROIHeads(RoiHeadsWithPipeline, CascadeROIHeads):
    """The stock stages stay as they are, so σ comes from the IoU branch's second regression only."""

    @classmethod
    def from_config(cls, cfg: CfgNode, input_shape: Mapping[str, ShapeSpec]) -> dict[str, Any]:
        heads = cfg.MODEL.ROI_HEADS
        added = branch_arguments(cfg, input_shape, heads.IN_FEATURES, heads.NUM_CLASSES)
        return super().from_config(cfg, input_shape) | added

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
            return self.finish(
                self.candidates(features, proposals), features, [p.image_size for p in proposals]
            )
        losses = {} if is_frozen(self.box_predictor) else super()._forward_box(features, proposals, targets)
        if self.iou_branch is None:
            return losses
        with torch.no_grad():
            candidates = self.candidates(features, proposals)
        return losses | self.iou_losses(candidates, features, targets)

    def _run_stage(
        self, features: list[Tensor], proposals: list[Instances], stage: int
    ) -> tuple[Tensor, ...]:
        return tuple(output.float() for output in super()._run_stage(features, proposals, stage))

    def candidates(self, features: Features, proposals: list[Instances]) -> Detections:
        """The last stage's boxes with the stages' mean scores, before NMS, in input pixels."""
        maps, image_sizes = (
            [features[name] for name in self.box_in_features],
            [p.image_size for p in proposals],
        )
        scores = []
        for stage, predictor in enumerate(self.box_predictor):
            predictions = self._run_stage(maps, proposals, stage)
            scores.append(self.class_scores(predictor, predictions[0]))
            boxes = predictor.predict_boxes(predictions, proposals)
            proposals = self._create_proposals_from_boxes([b.clone() for b in boxes], image_sizes)
        mean = torch.stack(scores).mean(0)
        return select(
            mean,
            torch.cat(boxes),
            image_indices(boxes),
            image_sizes,
            self.score_floor(predictor.test_score_thresh),
        )[0]
