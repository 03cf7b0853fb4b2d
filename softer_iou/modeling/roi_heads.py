"""ROI heads that stop before NMS and hand their candidates to a pipeline."""

from collections.abc import Mapping
from typing import Any

import torch
from detectron2.config import CfgNode, configurable
from detectron2.layers import ShapeSpec
from detectron2.modeling import ROI_HEADS_REGISTRY, StandardROIHeads, build_box_head
from detectron2.structures import Boxes, ImageList, Instances
from torch import Tensor

from softer_iou.modeling.candidates import available_fields, finish, select
from softer_iou.modeling.iou_branch import branch_arguments, branch_losses
from softer_iou.modeling.output_layers import SofterOutputLayers, of_class
from softer_iou.nn.iou_branch import Features, IoUBranch
from softer_iou.nn.pooler import PyramidPooler, image_indices
from softer_iou.ops.geometry import clip
from softer_iou.postprocess import Detections, Pipeline


@ROI_HEADS_REGISTRY.register()
class SofterROIHeads(StandardROIHeads):
    """`StandardROIHeads` with the variance and IoU branches. Mask and keypoint heads see the final boxes.

    `box_predictor` must be a `SofterOutputLayers`.
    """

    @configurable
    def __init__(
        self, *, iou_branch: IoUBranch | None = None, pipeline: str = "nms | top(100)", **kwargs: Any
    ) -> None:
        super().__init__(**kwargs)
        self.iou_branch, self.pipeline = iou_branch, Pipeline(pipeline)
        self.available = available_fields(bool(self.box_predictor.variance_form), iou_branch) | {"features"}
        self.keep_features = "features" in self.pipeline.needs  # they are large, so only on demand
        self.pipeline.check(self.available)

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
            sizes = [p.image_size for p in proposals]
            results = finish(
                self.candidates(features, proposals), self.pipeline, self.iou_branch, features, sizes
            )
            return self.forward_with_given_boxes(features, results), {}

        proposals = self.label_and_sample_proposals(proposals, targets)
        predictions = self.box_predictor(self._box_features(features, proposals))
        losses = self.box_predictor.losses(predictions, proposals)
        logits, deltas = predictions[0].detach(), predictions[1].detach()
        if self.iou_branch is not None:
            losses |= branch_losses(
                self.iou_branch, features, targets, self._select(logits, deltas, proposals)[0]
            )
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
        found, rows = self._select(logits, deltas, proposals)
        if self.keep_features:
            found = found.replace(features=box_features.flatten(1)[rows])
        if z is None:
            return found
        proposal_boxes = torch.cat([p.proposal_boxes.tensor for p in proposals])[rows]
        return found.replace(box_std=predictor.box_std(of_class(z, rows, found.classes), proposal_boxes))

    def _select(
        self, logits: Tensor, deltas: Tensor, proposals: list[Instances]
    ) -> tuple[Detections, Tensor]:
        per_image = [p.proposal_boxes.tensor for p in proposals]
        return select(
            logits.softmax(1)[:, :-1],
            self.box_predictor.box2box_transform.apply_deltas(deltas, torch.cat(per_image)),
            image_indices(per_image),
            [p.image_size for p in proposals],
            self.box_predictor.test_score_thresh,
        )

    def _box_features(self, features: Features, proposals: list[Instances]) -> Tensor:
        maps = [features[name] for name in self.box_in_features]
        return self.box_head(self.box_pooler(maps, [p.proposal_boxes for p in proposals]))

    def _regress(self, proposal: Instances, deltas: Tensor) -> Tensor:
        """One image's boxes as regressed for their true classes."""
        boxes = proposal.proposal_boxes.tensor
        own = of_class(deltas, torch.arange(len(boxes), device=boxes.device), proposal.gt_classes)
        moved = self.box_predictor.box2box_transform.apply_deltas(own, boxes)
        return clip(moved, boxes.new_tensor(proposal.image_size[::-1]))
