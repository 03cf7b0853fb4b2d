"""A region proposal network that decodes only its best anchors and suppresses with our NMS."""

import torch
from detectron2.layers import batched_nms
from detectron2.modeling import PROPOSAL_GENERATOR_REGISTRY
from detectron2.modeling.proposal_generator import RPN
from detectron2.structures import Boxes, Instances
from torch import Tensor

from softer_iou import ops
from softer_iou.modeling.candidates import ImageSizes, wh_tensor
from softer_iou.modeling.heads import is_frozen
from softer_iou.modeling.matching import match, matched_boxes
from softer_iou.nn.pooler import image_indices
from softer_iou.ops.geometry import clip, sides


@PROPOSAL_GENERATOR_REGISTRY.register()
class SofterRPN(RPN):
    """The stock RPN's weights and proposals. Non-finite ones are dropped: the losses report a divergence."""

    def label_and_sample_anchors(
        self, anchors: list[Boxes], gt_instances: list[Instances]
    ) -> tuple[list[Tensor], list[Tensor]]:
        """The stock labels and target boxes, in bounded memory however many objects there are."""
        all_anchors, gt_labels, gt_boxes = Boxes.cat(anchors), [], []
        for target in () if is_frozen(self) else gt_instances:
            matched, labels = match(self.anchor_matcher, target.gt_boxes, all_anchors)
            if self.anchor_boundary_thresh >= 0:
                labels[~all_anchors.inside_box(target.image_size, self.anchor_boundary_thresh)] = -1
            gt_labels.append(self._subsample_labels(labels))
            gt_boxes.append(matched_boxes(target.gt_boxes, matched))
        return gt_labels, gt_boxes

    def losses(self, *args: object) -> dict[str, Tensor]:
        return {} if is_frozen(self) else super().losses(*args)

    @torch.no_grad()
    def predict_proposals(
        self, anchors: list[Boxes], logits: list[Tensor], deltas: list[Tensor], image_sizes: ImageSizes
    ) -> list[Instances]:
        results = []
        for image, image_size in enumerate(image_sizes):
            best = [
                level[image].topk(min(level.shape[1], self.pre_nms_topk[self.training])) for level in logits
            ]
            scores, rows = torch.cat([b.values for b in best]).float(), [b.indices for b in best]
            raw = self.box2box_transform.apply_deltas(
                torch.cat([level[image, r] for level, r in zip(deltas, rows, strict=True)]),
                torch.cat([level.tensor[r] for level, r in zip(anchors, rows, strict=True)]),
            )
            boxes = clip(raw, wh_tensor([image_size], raw.device))
            valid = ((sides(boxes) > self.min_box_size) & raw.isfinite()).all(1) & scores.isfinite()
            valid = valid.nonzero()[:, 0]
            boxes, scores, levels = boxes[valid], scores[valid], image_indices(rows)[valid]
            keep = self._suppress(boxes, scores, levels)[: self.post_nms_topk[self.training]]
            results.append(
                Instances(image_size, proposal_boxes=Boxes(boxes[keep]), objectness_logits=scores[keep])
            )
        return results

    def _suppress(self, boxes: Tensor, scores: Tensor, levels: Tensor) -> Tensor:
        """Our kernel runs on the host, so on a GPU torchvision's does the work."""
        if boxes.is_cpu:
            return ops.nms(boxes, scores, self.nms_thresh, levels)
        return batched_nms(boxes, scores, levels, self.nms_thresh)
