"""The IoU branch: how well does this box fit an object of this class, and how should it move?"""

from collections.abc import Mapping, Sequence

import torch
import torch.nn.functional as F
from torch import Tensor, nn

from softer_iou.errors import UserError
from softer_iou.nn.iou_heads import Classifier, EdgeHead, FcHead, IoUOutput
from softer_iou.nn.iou_samples import TrainingImage, boxes_to_classify, boxes_to_judge
from softer_iou.nn.pooler import PyramidPooler, image_indices
from softer_iou.ops.geometry import clip, paired_iou, pixels_per_delta, sides
from softer_iou.ops.kl_loss import kl_loss, precision

Features = Mapping[str, Tensor]


class IoUBranch(nn.Module):
    """It needs only feature maps, so it fits any detector. Boxes and image sizes are in input pixels.

    Args:
        in_features: names of the pyramid's maps, finest first.
        head: "edges", which also regresses the box and its σ, or "fc", which is IoU-Net's.
        margin: the pooled region reaches this share of the box's side past each edge.
        reclassify: also give a second class score.
        boxes_per_image, pred_boxes_per_image, min_iou: how many jittered boxes it trains on, how many of
            the detector's own at most, and the lowest IoU of either.
    """

    def __init__(
        self,
        *,
        in_features: Sequence[str],
        in_channels: int,
        pooler: PyramidPooler,
        num_classes: int,
        head: str = "edges",
        fc_dim: int = 256,
        margin: float = 0.2,
        reclassify: bool = True,
        boxes_per_image: int = 32,
        pred_boxes_per_image: int = 48,
        min_iou: float = 0.4,
        loss_weight: float = 5.0,
        regress_loss_weight: float = 0.25,
    ) -> None:
        super().__init__()
        if head not in ("edges", "fc"):
            raise UserError(f"IOU.HEAD is {head!r}; choose from edges, fc")
        self.in_features, self.pooler, self.margin = list(in_features), pooler, margin
        self.num_classes, self.sampling = num_classes, (boxes_per_image, pred_boxes_per_image, min_iou)
        self.loss_weight, self.regress_loss_weight = loss_weight, regress_loss_weight
        shape = in_channels, pooler.output_size, num_classes, fc_dim
        self.head = EdgeHead(*shape, margin) if head == "edges" else FcHead(*shape)
        self.classifier = Classifier(in_channels, num_classes, fc_dim) if reclassify else None
        self.class_pooler = PyramidPooler(Classifier.SIZE, pooler.scales, pooler.pooler_type)

    @property
    def fields(self) -> frozenset[str]:
        """The optional fields that it adds to candidates, and "context" if `refine` can use it."""
        names = {"pred_iou"}
        if self.pooler.pooler_type == "PrRoI":  # the other poolers have no gradient in the box
            names.add("context")
        if self.classifier is not None:
            names.add("next_scores")
        if self.head.regresses:
            names |= {"next_boxes", "next_std", "next_iou"}
        return frozenset(names)

    def forward(
        self,
        features: Features,
        boxes: Tensor,
        classes: Tensor,
        images: Tensor,
        image_wh: Tensor,
        start_boxes: Tensor | None = None,
    ) -> IoUOutput:
        """`start_boxes` choose the pyramid level, so that a moving box keeps its own."""
        levels = self.pooler.levels(boxes if start_boxes is None else start_boxes) - self.head.levels_finer
        size = sides(boxes).clamp(min=1)
        regions = boxes + size * boxes.new_tensor([-1, -1, 1, 1]) * self.margin
        pooled = self.pooler.pool(self._maps(features), regions, images, levels.clamp(min=0))
        # An object that the image's border cuts off ends there, which the features cannot show.
        to_border = torch.cat([boxes[:, :2], image_wh[images] - boxes[:, 2:]], 1).clamp(min=0) / size
        return self.head(
            pooled, classes, torch.cat([(size[:, :2] / 100).log(), 2 * (-8 * to_border).exp()], 1)
        )

    def describe(
        self, features: Features, boxes: Tensor, classes: Tensor, images: Tensor, image_wh: Tensor
    ) -> dict[str, Tensor]:
        """The fields that this branch adds to `Detections`."""
        raw_iou, deltas, log_var, next_raw_iou = self(features, boxes, classes, images, image_wh)
        fields = {"pred_iou": self.head.iou(raw_iou)}
        if self.head.regresses:
            unit = pixels_per_delta(boxes)
            fields["next_boxes"] = boxes + deltas * unit
            fields["next_std"] = precision(log_var, "log_var").rsqrt() * unit
            fields["next_iou"] = self.head.iou(next_raw_iou)
        if self.classifier is not None:
            scores = self.classifier(self._pool_classes(features, boxes, images)).softmax(1)
            fields["next_scores"] = scores.gather(1, classes[:, None])[:, 0]
        return fields

    def losses(self, features: Features, batch: Sequence[TrainingImage]) -> dict[str, Tensor]:
        """The losses on the images of `features`."""
        boxes, classes, gt_boxes, images = _join([boxes_to_judge(image, *self.sampling) for image in batch])
        image_wh = torch.stack([image.wh for image in batch])
        raw_iou, deltas, log_var, next_raw_iou = self(features, boxes, classes, images, image_wh)
        sums = {"loss_iou": self.loss_weight * self.head.iou_loss(raw_iou, paired_iou(boxes, gt_boxes))}
        if self.head.regresses:
            unit = pixels_per_delta(boxes)
            moved = boxes + deltas * unit
            error = (moved - gt_boxes) / unit
            # L1 and 1 - IoU fit the deltas; the KL loss only fits their variance.
            fit = error.abs().sum() + 12 * (1 - paired_iou(moved, gt_boxes)).sum()
            spread = 0.5 * kl_loss(error.detach(), log_var, "log_var").sum()
            sums["loss_next_box"] = self.regress_loss_weight * (fit + spread)
            next_iou = paired_iou(clip(moved.detach(), image_wh[images]), gt_boxes)
            sums["loss_next_iou"] = 0.5 * self.loss_weight * self.head.iou_loss(next_raw_iou, next_iou)
        losses = {name: total / max(len(boxes), 1) for name, total in sums.items()}
        if self.classifier is not None:
            boxes, classes, images = _join([boxes_to_classify(image, self.num_classes) for image in batch])
            logits = self.classifier(self._pool_classes(features, boxes, images))
            losses["loss_next_cls"] = (
                0.5 * F.cross_entropy(logits, classes, reduction="sum") / max(len(boxes), 1)
            )
        return losses

    def _maps(self, features: Features) -> list[Tensor]:
        return [features[name] for name in self.in_features]

    def _pool_classes(self, features: Features, boxes: Tensor, images: Tensor) -> Tensor:
        return self.class_pooler.pool(self._maps(features), boxes, images, self.class_pooler.levels(boxes))


def _join(per_image: Sequence[tuple[Tensor, ...]]) -> list[Tensor]:
    """Each column over all images, and then each row's image."""
    columns = list(zip(*per_image, strict=True))
    return [*map(torch.cat, columns), image_indices(columns[0])]
