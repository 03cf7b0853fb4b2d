"""ROI heads that stop before NMS and hand their candidates to a pipeline."""

from collections.abc import Mapping
from typing import Any

import torch
from detectron2.config import CfgNode
from detectron2.layers import ShapeSpec
from detectron2.modeling import ROI_HEADS_REGISTRY, StandardROIHeads, build_box_head
from detectron2.structures import Boxes, ImageList, Instances
from torch import Tensor

from softer_iou.modeling.candidates import select, wh_tensor
from softer_iou.modeling.heads import RoiHeadsWithPipeline
from softer_iou.modeling.iou_branch import branch_arguments
from softer_iou.modeling.output_layers import SofterOutputLayers, of_class
from softer_iou.nn.iou_branch import Features
from softer_iou.nn.pooler import PyramidPooler, image_indices
from softer_iou.ops.geometry import clip
from softer_iou.postprocess import Detections


@ROI_HEADS_REGISTRY.register()
class SofterROIHeads(RoiHeadsWithPipeline, StandardROIHeads):
    """`StandardROIHeads` with the variance and IoU branches. Mask and keypoint heads see the final boxes.

    `box_predictor` must be a `SofterOutputLayers`.
    """

    def own_fields(self) -> frozenset[str]:
        return frozenset({"features", "box_std"} if self.box_predictor.variance_form else {"features"})

    @classmethod
    def _init_box_head(cls, cfg: CfgNode, input_shape: Mapping[str, ShapeSpec]) -> dict[str, Any]:
        names, head = cfg.MODEL.ROI_HEADS.IN_FEATURES, cfg.MODEL.ROI_BOX_HEAD
        size, scales = head.POOLER_RESOLUTION, [1 / input_shape[name].stride for name in names]
        box_head = build_box_head(
            cfg, ShapeSpec(channels=input_shape[names[0]].channels, height=size, width=size)
        )
        return {
            "box_in_features": names,
            "box_pooler": PyramidPooler(size, scales, head.POOLER_TYPE, head.POOLER_SAMPLING_RATIO),
            "box_head": box_head,
            "box_predictor": SofterOutputLayers(cfg, box_head.output_shape),
        } | branch_arguments(cfg, input_shape, names, cfg.MODEL.ROI_HEADS.NUM_CLASSES)

    def forward(
        self, images: ImageList, features: Features, proposals: list[Instances], targets: Any = None
    ) -> tuple[list[Instances], dict[str, Tensor]]:
        if not self.training:
            results = self.finish(
                self.candidates(features, proposals), features, [p.image_size for p in proposals]
            )
            return self.forward_with_given_boxes(features, results), {}

        proposals = self.label_and_sample_proposals(proposals, targets)
        predictions = self.box_predictor(self._box_features(features, proposals))
        losses = self.box_predictor.losses(predictions, proposals)
        logits, deltas = predictions[0].detach(), predictions[1].detach()
        if self.iou_branch is not None:
            candidates, rows = self._select(logits, deltas, proposals)
            if self.iou_branch.fine_map is not None:
                # The band head learns how good the detector is, and these candidates would flatter it.
                candidates = candidates[~torch.cat([_is_true_box(each) for each in proposals])[rows]]
            losses |= self.iou_losses(candidates, features, targets)
        if self.train_on_pred_boxes:
            for proposal, own in zip(proposals, deltas.split([len(p) for p in proposals]), strict=True):
                proposal.proposal_boxes = Boxes(self._regress(proposal, own))
        return proposals, losses | self._forward_mask(features, proposals) | self._forward_keypoint(
            features, proposals
        )

    def candidates(self, features: Features, proposals: list[Instances]) -> Detections:
        """The box head's output before NMS, in input pixels."""
        predictor = self.box_predictor
        box_features = self._box_features(features, proposals)
        logits, deltas, z = predictor(box_features)
        candidates, rows = self._select(logits, deltas, proposals)
        if self.keep_features:
            candidates = candidates.replace(features=box_features.flatten(1)[rows])
        if z is None:
            return candidates
        proposal_boxes = torch.cat([p.proposal_boxes.tensor for p in proposals])[rows]
        return candidates.replace(
            box_std=predictor.box_std(of_class(z, rows, candidates.classes), proposal_boxes)
        )

    def _select(
        self, logits: Tensor, deltas: Tensor, proposals: list[Instances]
    ) -> tuple[Detections, Tensor]:
        per_image = [p.proposal_boxes.tensor for p in proposals]
        return select(
            self.class_scores(self.box_predictor, logits),
            self.box_predictor.box2box_transform.apply_deltas(deltas, torch.cat(per_image)),
            image_indices(per_image),
            [p.image_size for p in proposals],
            self.score_floor(self.box_predictor.test_score_thresh),
        )

    def _box_features(self, features: Features, proposals: list[Instances]) -> Tensor:
        maps = [features[name] for name in self.box_in_features]
        return self.box_head(self.box_pooler(maps, [p.proposal_boxes for p in proposals]))

    def _regress(self, proposal: Instances, deltas: Tensor) -> Tensor:
        """One image's boxes as regressed for their true classes."""
        boxes = proposal.proposal_boxes.tensor
        own = of_class(deltas, torch.arange(len(boxes), device=boxes.device), proposal.gt_classes)
        moved = self.box_predictor.box2box_transform.apply_deltas(own, boxes)
        return clip(moved, wh_tensor([proposal.image_size], boxes.device))


def _is_true_box(sampled: Instances) -> Tensor:
    """Which of an image's sampled proposals are the true boxes that Detectron2 adds to them."""
    boxes = sampled.proposal_boxes.tensor
    if not sampled.has("gt_boxes"):
        return boxes.new_zeros(len(boxes), dtype=torch.bool)
    return (boxes == sampled.gt_boxes.tensor).all(1)
