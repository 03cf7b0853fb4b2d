"""The IoU branch: how well does this box fit an object of this class, and how should it move?"""

from collections.abc import Mapping, Sequence
from typing import Any, NamedTuple

import torch
import torch.nn.functional as F
from detectron2.config import CfgNode, configurable
from detectron2.layers import ShapeSpec
from detectron2.structures import Instances
from torch import Tensor, nn

from softer_iou.modeling.jitter import jitter_boxes
from softer_iou.modeling.pooler import PyramidPooler, image_indices
from softer_iou.ops.geometry import is_proper, paired_iou, pixels_per_delta, sides
from softer_iou.ops.kl_loss import kl_loss, precision

Features = Mapping[str, Tensor]


class IoUOutput(NamedTuple):
    """Per box. The last three describe the box after a second regression, where the branch has one."""

    iou_logit: Tensor
    deltas: Tensor | None = None
    log_var: Tensor | None = None
    next_iou_logit: Tensor | None = None


class IoUBranch(nn.Module):
    """IoU-Net's head (Jiang et al. 2018). It needs only feature maps, so it fits any detector.

    Args:
        in_features: names of the pyramid's maps, finest first.
        margin: the pooled region reaches this share of the box's side past each edge.
        regress: also predict corner deltas, their variance, and the IoU of the moved box.
        boxes_per_image, min_iou: how many jittered boxes it trains on, and their lowest IoU.
        train_on_pred_boxes: also train on the detector's own boxes.
    """

    @configurable
    def __init__(
        self,
        *,
        in_features: Sequence[str],
        in_channels: int,
        pooler: PyramidPooler,
        num_classes: int,
        fc_dim: int = 1024,
        margin: float = 0.2,
        regress: bool = True,
        boxes_per_image: int = 64,
        min_iou: float = 0.4,
        train_on_pred_boxes: bool = True,
        loss_weight: float = 5.0,
        regress_loss_weight: float = 0.25,
    ) -> None:
        super().__init__()
        self.in_features, self.pooler, self.margin, self.regress = list(in_features), pooler, margin, regress
        self.boxes_per_image, self.min_iou, self.train_on_pred_boxes = (
            boxes_per_image,
            min_iou,
            train_on_pred_boxes,
        )
        self.loss_weight, self.regress_loss_weight = loss_weight, regress_loss_weight
        self.fc1 = nn.Linear(in_channels * pooler.output_size**2, fc_dim)
        self.fc2 = nn.Linear(fc_dim, fc_dim)
        self.iou_pred = nn.Linear(fc_dim, num_classes)
        if regress:
            self.next_iou_pred = nn.Linear(fc_dim, num_classes)
            self.corner_pred = nn.Linear(fc_dim, 8)
        for name, layer in self.named_children():
            if not isinstance(layer, nn.Linear):
                continue
            if name.startswith("fc"):
                nn.init.kaiming_uniform_(layer.weight, a=1)
                nn.init.zeros_(layer.bias)
            else:
                nn.init.normal_(layer.weight, std=1e-3)
                nn.init.constant_(layer.bias, 0.85 if "iou" in name else 0.0)  # the mean IoU, 0.7

    @classmethod
    def from_config(
        cls, cfg: CfgNode, input_shape: Mapping[str, ShapeSpec], in_features: Sequence[str], num_classes: int
    ) -> dict[str, Any]:
        ours = cfg.MODEL.SOFTER_IOU.IOU
        scales = [1 / input_shape[name].stride for name in in_features]
        return {
            "in_features": in_features,
            "in_channels": input_shape[in_features[0]].channels,
            "pooler": PyramidPooler(ours.POOLER_RESOLUTION, scales, ours.POOLER_TYPE),
            "num_classes": num_classes,
            "fc_dim": ours.FC_DIM,
            "margin": ours.MARGIN,
            "regress": ours.REGRESS,
            "boxes_per_image": ours.BOXES_PER_IMAGE,
            "min_iou": ours.MIN_IOU,
            "train_on_pred_boxes": ours.TRAIN_ON_PRED_BOXES,
            "loss_weight": ours.LOSS_WEIGHT,
            "regress_loss_weight": ours.REGRESS_LOSS_WEIGHT,
        }

    def forward(
        self,
        features: Features,
        boxes: Tensor,
        classes: Tensor,
        images: Tensor,
        start_boxes: Tensor | None = None,
    ) -> IoUOutput:
        """Score boxes in input pixels. `start_boxes` choose the pyramid level: a moving box keeps its own."""
        levels = self.pooler.levels(boxes if start_boxes is None else start_boxes)
        regions = boxes + sides(boxes) * boxes.new_tensor([-1, -1, 1, 1]) * self.margin
        x = self.pooler.pool([features[name] for name in self.in_features], regions, images, levels)
        x = F.relu(self.fc2(F.relu(self.fc1(x.flatten(1))))).float()
        with torch.autocast(x.device.type, enabled=False):
            logit = self.iou_pred(x).gather(1, classes[:, None])[:, 0]
            if not self.regress:
                return IoUOutput(logit)
            deltas, log_var = self.corner_pred(x).split(4, 1)
            return IoUOutput(logit, deltas, log_var, self.next_iou_pred(x).gather(1, classes[:, None])[:, 0])

    def describe(
        self, features: Features, boxes: Tensor, classes: Tensor, images: Tensor
    ) -> dict[str, Tensor]:
        """The fields that this branch adds to `Detections`, in input pixels."""
        logit, deltas, log_var, next_logit = self(features, boxes, classes, images)
        fields = {"pred_iou": logit.sigmoid()}
        if self.regress:
            unit = pixels_per_delta(boxes)
            fields["next_boxes"] = boxes + deltas * unit
            fields["next_std"] = precision(log_var, "log_var").rsqrt() * unit
            fields["next_iou"] = next_logit.sigmoid()
        return fields

    def losses(
        self, features: Features, targets: Sequence[Instances], detected: Sequence[tuple[Tensor, Tensor]] = ()
    ) -> dict[str, Tensor]:
        """`detected` holds, per image, the detector's boxes on objects and those objects' classes."""
        if not (detected and self.train_on_pred_boxes):
            detected = [(t.gt_boxes.tensor[:0], t.gt_classes[:0]) for t in targets]
        samples = [self._sample(target, *own) for target, own in zip(targets, detected, strict=True)]
        boxes, classes, gt_boxes = (torch.cat(column) for column in zip(*samples, strict=True))
        logit, deltas, log_var, next_logit = self(
            features, boxes, classes, image_indices([s[0] for s in samples])
        )

        def iou_loss(logit: Tensor, boxes: Tensor) -> Tensor:
            return F.binary_cross_entropy_with_logits(logit, paired_iou(boxes, gt_boxes), reduction="sum")

        sums = {"loss_iou": self.loss_weight * iou_loss(logit, boxes)}
        if self.regress:
            unit = pixels_per_delta(boxes)
            error = deltas - (gt_boxes - boxes) / unit
            # L1 fits the deltas; the KL loss only fits their variance.
            fit = error.abs().sum() + 0.5 * kl_loss(error.detach(), log_var, "log_var").sum()
            sums["loss_next_box"] = self.regress_loss_weight * fit
            sums["loss_next_iou"] = (
                0.5 * self.loss_weight * iou_loss(next_logit, boxes + deltas.detach() * unit)
            )
        return {name: total / max(len(boxes), 1) for name, total in sums.items()}

    @torch.no_grad()
    def _sample(self, target: Instances, own_boxes: Tensor, own_classes: Tensor) -> tuple[Tensor, ...]:
        """One image's training boxes, their classes, and the true box of that class that fits each best."""
        gt_boxes = target.gt_boxes.tensor
        if len(gt_boxes) == 0:
            return gt_boxes, target.gt_classes, gt_boxes
        image_size = gt_boxes.new_tensor(target.image_size[::-1])
        jittered, source = jitter_boxes(gt_boxes, image_size, self.boxes_per_image, self.min_iou)
        boxes, classes = torch.cat([jittered, own_boxes]), torch.cat([target.gt_classes[source], own_classes])
        overlap = paired_iou(boxes[:, None], gt_boxes) * (classes[:, None] == target.gt_classes)
        best, match = overlap.max(1)
        keep = is_proper(boxes) & (best > 0)
        return boxes[keep], classes[keep], gt_boxes[match[keep]]
