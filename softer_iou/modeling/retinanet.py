"""RetinaNet with the IoU branch and a pipeline."""

from typing import Any

import torch
from detectron2.config import CfgNode, configurable
from detectron2.modeling import META_ARCH_REGISTRY, RetinaNet
from detectron2.structures import ImageList, Instances
from torch import Tensor

from softer_iou.modeling.candidates import ImageSizes, available_fields, finish, wh_tensor
from softer_iou.modeling.iou_branch import branch_arguments, branch_losses
from softer_iou.nn.iou_branch import IoUBranch
from softer_iou.ops.geometry import clip, is_proper
from softer_iou.postprocess import Detections, Pipeline

Predictions = list[list[Tensor]]


@META_ARCH_REGISTRY.register()
class SofterRetinaNet(RetinaNet):
    """The stock head stays as it is, so σ comes from the IoU branch's second regression only."""

    @configurable
    def __init__(
        self, *, iou_branch: IoUBranch | None = None, pipeline: str = "nms | top(100)", **kwargs: Any
    ) -> None:
        super().__init__(**kwargs)
        self.iou_branch, self.pipeline = iou_branch, Pipeline(pipeline)
        self.available = available_fields(False, iou_branch)
        self.pipeline.check(self.available)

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
        losses = super().forward_training(images, features, _float32(predictions), gt_instances)
        if self.iou_branch is None:
            return losses
        with torch.no_grad():
            found = self.candidates(features, predictions, images.image_sizes)
        return losses | branch_losses(self.iou_branch, self._named(features), gt_instances, found)

    def forward_inference(
        self, images: ImageList, features: list[Tensor], predictions: Predictions
    ) -> list[Instances]:
        found = self.candidates(features, predictions, images.image_sizes)
        return finish(found, self.pipeline, self.iou_branch, self._named(features), images.image_sizes)

    def candidates(
        self, features: list[Tensor], predictions: Predictions, image_sizes: ImageSizes
    ) -> Detections:
        """Each level's best boxes before NMS, clipped, in input pixels."""
        logits, deltas = self._transpose_dense_predictions(_float32(predictions), [self.num_classes, 4])
        anchors, parts = self.anchor_generator(features), []
        for image, size in enumerate(image_sizes):
            scores, moves = [x[image].sigmoid() for x in logits], [x[image] for x in deltas]
            found = self._decode_multi_level_predictions(
                anchors, scores, moves, self.test_score_thresh, self.test_topk_candidates, size
            )
            boxes = clip(found.pred_boxes.tensor, wh_tensor([size], self.device))
            images = torch.full_like(found.pred_classes, image)
            parts.append(Detections(boxes, found.scores, found.pred_classes, images=images)[is_proper(boxes)])
        return Detections.cat(parts)

    def _named(self, features: list[Tensor]) -> dict[str, Tensor]:
        return dict(zip(self.head_in_features, features, strict=True))


def _float32(predictions: Predictions) -> Predictions:
    return [[level.float() for level in output] for output in predictions]
