"""RetinaNet with the IoU branch and a pipeline."""

from typing import Any

import torch
from detectron2.config import CfgNode
from detectron2.modeling import META_ARCH_REGISTRY, RetinaNet
from detectron2.structures import Boxes, ImageList, Instances
from torch import Tensor

from softer_iou.modeling.candidates import ImageSizes, wh_tensor
from softer_iou.modeling.heads import WithPipeline, is_frozen
from softer_iou.modeling.iou_branch import branch_arguments
from softer_iou.modeling.matching import match, matched_boxes
from softer_iou.ops.geometry import clip, is_proper
from softer_iou.postprocess import Detections

Predictions = list[list[Tensor]]


@META_ARCH_REGISTRY.register()
class SofterRetinaNet(WithPipeline, RetinaNet):
    """The stock head stays as it is, so σ comes from the IoU branch's second regression only."""

    @classmethod
    def from_config(cls, cfg: CfgNode) -> dict[str, Any]:
        stock, head = super().from_config(cfg), cfg.MODEL.RETINANET
        shapes = stock["backbone"].output_shape()
        pooled = [name for name in head.IN_FEATURES if shapes[name].stride <= 32]  # as FPN's box head
        return stock | branch_arguments(cfg, shapes, pooled, head.NUM_CLASSES)

    def forward_training(
        self,
        images: ImageList,
        features: list[Tensor],
        predictions: Predictions,
        gt_instances: list[Instances],
    ) -> dict[str, Tensor]:
        losses = {}
        if not is_frozen(self.head):
            losses = super().forward_training(images, features, _float32(predictions), gt_instances)
        if self.iou_branch is None:
            return losses
        with torch.no_grad():
            candidates = self.candidates(features, predictions, images.image_sizes)
        return losses | self.iou_losses(candidates, self._named(features), gt_instances)

    def label_anchors(
        self, anchors: list[Boxes], gt_instances: list[Instances]
    ) -> tuple[list[Tensor], list[Tensor]]:
        """The stock labels and target boxes, in bounded memory however many objects there are."""
        all_anchors, gt_labels, gt_boxes = Boxes.cat(anchors), [], []
        for target in gt_instances:
            matched, labels = match(self.anchor_matcher, target.gt_boxes, all_anchors)
            classes = target.gt_classes[matched] if len(target) else matched
            gt_labels.append(classes.masked_fill(labels == 0, self.num_classes).masked_fill(labels < 0, -1))
            gt_boxes.append(matched_boxes(target.gt_boxes, matched))
        return gt_labels, gt_boxes

    def forward_inference(
        self, images: ImageList, features: list[Tensor], predictions: Predictions
    ) -> list[Instances]:
        candidates = self.candidates(features, predictions, images.image_sizes)
        return self.finish(candidates, self._named(features), images.image_sizes)

    def candidates(
        self, features: list[Tensor], predictions: Predictions, image_sizes: ImageSizes
    ) -> Detections:
        """Each level's best boxes before NMS, clipped, in input pixels."""
        logits, deltas = self._transpose_dense_predictions(_float32(predictions), [self.num_classes, 4])
        anchors, parts = self.anchor_generator(features), []
        for image, image_size in enumerate(image_sizes):
            scores, moves = (
                [x[image].sigmoid() * self.class_is_kept for x in logits],
                [x[image] for x in deltas],
            )
            best = self._decode_multi_level_predictions(
                anchors,
                scores,
                moves,
                self.score_floor(self.test_score_thresh),
                self.test_topk_candidates,
                image_size,
            )
            boxes = clip(best.pred_boxes.tensor, wh_tensor([image_size], self.device))
            images = torch.full_like(best.pred_classes, image)
            parts.append(Detections(boxes, best.scores, best.pred_classes, images=images)[is_proper(boxes)])
        return Detections.cat(parts)

    def _named(self, features: list[Tensor]) -> dict[str, Tensor]:
        return dict(zip(self.head_in_features, features, strict=True))


def _float32(predictions: Predictions) -> Predictions:
    return [[level.float() for level in output] for output in predictions]
