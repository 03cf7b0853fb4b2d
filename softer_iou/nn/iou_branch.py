"""The IoU branch: how well does this box fit an object of this class, and how should it move?

Shapes: N boxes in B images. `boxes` are (N, 4), `classes` and `images` (N,), `image_wh` (B, 2), and each
map of `features` (B, channels, H, W).
"""

from collections.abc import Mapping, Sequence

import torch
from torch import Tensor, nn

from softer_iou.errors import UserError
from softer_iou.nn.band_head import BandHead
from softer_iou.nn.bands import FineMap
from softer_iou.nn.copies import MOST_GROUPED, group_copies
from softer_iou.nn.iou_heads import Classifier, EdgeHead, FcHead, IoUOutput, box_geometry, normalized
from softer_iou.nn.iou_losses import class_loss, head_losses
from softer_iou.nn.iou_samples import TrainingImage, boxes_to_classify, boxes_to_judge, unknown_origins
from softer_iou.nn.pooler import PyramidPooler, image_indices
from softer_iou.ops.geometry import paired_iou, pixels_per_delta, sides
from softer_iou.ops.host import constant
from softer_iou.ops.kl_loss import precision

Features = Mapping[str, Tensor]

HEADS = ("bands", "edges", "fc")


class IoUBranch(nn.Module):
    """It needs only feature maps, so it fits any detector. Boxes and image sizes are in input pixels.

    Args:
        in_features: names of the pyramid's maps, finest first.
        pooler: its size is that of the grid of "edges" and "fc"; "bands" takes only its type and scales.
        head: "bands" or the coarser "edges", which also regress the box and its σ; or "fc", IoU-Net's.
        margin: the grid reaches this share of the box's side past each edge.
        reclassify: also give a second class score.
        boxes_per_image, pred_boxes_per_image, min_iou: how many jittered boxes it trains on, how many of
            the detector's own at most, and the lowest IoU of either.
        loss_weight, regress_loss_weight: of the losses on the IoU, and of those on the better box.
        feature_gradient: the share of its losses' gradient that reaches `features`.
        copy_iou: in `describe`, a box that overlaps a better one, of any class, by more shares its judgement.
        finer_feature: the name and channels of a map at half the finest stride, for the band head's edges.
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
        feature_gradient: float = 1.0,
        copy_iou: float = 1.0,
        finer_feature: tuple[str, int] | None = None,
    ) -> None:
        super().__init__()
        if head not in HEADS:
            raise UserError(f"IOU.HEAD is {head!r}; choose from {', '.join(HEADS)}")
        if not 0 <= feature_gradient <= 1:
            raise UserError(f"IOU.FEATURE_GRADIENT is {feature_gradient}; give a share from 0 to 1")
        if not 0 < copy_iou <= 1:
            raise UserError(f"IOU.COPY_IOU is {copy_iou}; give an IoU above 0, or 1 to judge every candidate")
        self.copy_iou = copy_iou
        self.in_features, self.pooler, self.margin = list(in_features), pooler, margin
        self.in_channels, self.num_classes, self.feature_gradient = in_channels, num_classes, feature_gradient
        self.loss_weights = loss_weight, regress_loss_weight
        bands = head == "bands"
        self.sampling = boxes_per_image, pred_boxes_per_image, min_iou, bands
        grid = in_channels, pooler.output_size, num_classes, fc_dim
        self.head: BandHead | EdgeHead | FcHead
        if bands:
            self.head = BandHead(in_channels, num_classes, fc_dim)
        else:
            self.head = EdgeHead(*grid, margin) if head == "edges" else FcHead(*grid)
        self.fine_map = None
        if bands:
            channels = dict([finer_feature] if finer_feature else []) | dict.fromkeys(
                in_features, in_channels
            )
            self.fine_map = FineMap(
                channels, pooler.scales[0] * (2 if finer_feature else 1), pooler.pooler_type
            )
        self.classifier = Classifier(in_channels, num_classes, fc_dim, bands) if reclassify else None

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

    def prepare(self, features: Features) -> Features:
        """`features` with the band head's fine map, so that later calls on them share it."""
        return features if self.fine_map is None else self.fine_map(features)

    def forward(
        self,
        features: Features,
        boxes: Tensor,
        classes: Tensor,
        images: Tensor,
        image_wh: Tensor,
        start_boxes: Tensor | None = None,
        origins: Tensor | None = None,
        inside: Tensor | None = None,
    ) -> IoUOutput:
        """The head's output.

        Args:
            start_boxes: they choose the pyramid level, so that a moving box keeps its own.
            origins: (N, 2) as in `Samples`; by default unknown.
            inside: the classifier's pooled features of these boxes, if they are at hand.
        """
        start_boxes = boxes if start_boxes is None else start_boxes
        pooler = self.pooler if self.fine_map is None else self.fine_map.pooler
        levels = (pooler.levels(start_boxes) - self.head.levels_finer).clamp(min=0)
        geometry = box_geometry(boxes, image_wh[images])
        if self.fine_map is None:
            regions = boxes + sides(boxes).clamp(min=1) * constant((-1, -1, 1, 1), boxes) * self.margin
            return self.head(
                self.pooler.pool(self._maps(features), regions, images, levels), classes, geometry
            )
        bands = self.fine_map.pool_bands(self.prepare(features), boxes, images, levels)
        if inside is None:
            inside = self._pool_inside(features, boxes, images, self.pooler.levels(start_boxes))
        return self.head(
            bands, inside, classes, geometry, unknown_origins(boxes) if origins is None else origins
        )

    def describe(
        self,
        features: Features,
        boxes: Tensor,
        classes: Tensor,
        images: Tensor,
        image_wh: Tensor,
        scores: Tensor | None = None,
    ) -> dict[str, Tensor]:
        """The fields that this branch adds to `Detections`.

        With the detector's `scores` (N,), the band head weighs the pixels against the errors that it has
        seen at such scores. Without them, as for boxes that a person drew, it judges by the pixels alone.
        """
        given, given_classes, places = boxes, classes, None
        if scores is not None and self.copy_iou < 1 and len(boxes) <= MOST_GROUPED:
            leaders, places = group_copies(boxes, scores, images, self.copy_iou)
            boxes, classes, images, scores = (column[leaders] for column in (boxes, classes, images, scores))
        origins = None if scores is None else torch.stack([scores, torch.zeros_like(scores)], 1).to(boxes)
        inside = None
        if self.classifier is not None:
            inside = self._pool_inside(features, boxes, images, self.pooler.levels(boxes))
        output = self(features, boxes, classes, images, image_wh, origins=origins, inside=inside)
        fields = {"pred_iou": self.head.iou(output.raw_iou)}
        if self.head.regresses:
            unit = pixels_per_delta(boxes)
            fields["next_boxes"] = boxes + output.deltas * unit
            fields["next_std"] = precision(output.log_var, "log_var").rsqrt() * unit
            fields["next_iou"] = self.head.iou(output.next_raw_iou)
        if places is not None:
            fields = {name: column[places] for name, column in fields.items()}
            best = fields.get("next_boxes", boxes[places])
            closeness = paired_iou(given, best) / paired_iou(boxes[places], best).clamp(min=1e-6)
            fields["pred_iou"] = (fields["pred_iou"] * closeness).clamp(max=1)
        if self.classifier is not None:
            shares = self.classifier(inside, self._scene(features, boxes, images, image_wh)).softmax(1)
            shares = shares if places is None else shares[places]
            fields["next_scores"] = shares.gather(1, given_classes[:, None])[:, 0]
        return fields

    def losses(self, features: Features, batch: Sequence[TrainingImage]) -> dict[str, Tensor]:
        """The losses on the images of `features`."""
        if self.feature_gradient < 1:
            features = {name: _damp(each, self.feature_gradient) for name, each in features.items()}
        samples = [boxes_to_judge(image, *self.sampling) for image in batch]
        boxes, classes, gt_boxes, origins, images = _join(samples)
        image_wh = torch.stack([image.wh for image in batch])
        output = self(features, boxes, classes, images, image_wh, origins=origins)
        losses = head_losses(self.head, output, boxes, gt_boxes, image_wh[images], *self.loss_weights)
        if self.classifier is not None:
            boxes, classes, images = _join([boxes_to_classify(image, self.num_classes) for image in batch])
            inside = self._pool_inside(features, boxes, images, self.pooler.levels(boxes))
            logits = self.classifier(inside, self._scene(features, boxes, images, image_wh))
            losses["loss_next_cls"] = class_loss(logits, classes)
        return losses

    def _maps(self, features: Features) -> list[Tensor]:
        return [features[name] for name in self.in_features]

    def _pool_inside(self, features: Features, boxes: Tensor, images: Tensor, levels: Tensor) -> Tensor:
        return self.pooler.pool(self._maps(features), boxes, images, levels, (Classifier.SIZE,) * 2)

    def _scene(self, features: Features, boxes: Tensor, images: Tensor, image_wh: Tensor) -> Tensor | None:
        """For the band head's classifier: the coarsest map's mean without padding, and the box's geometry."""
        if self.fine_map is None:
            return None
        coarsest, scale = self._maps(features)[-1], self.pooler.scales[-1]
        rows, columns = (torch.arange(coarsest.shape[axis], device=boxes.device) for axis in (2, 3))
        width, height = (image_wh * scale)[:, :, None, None].unbind(1)
        shown = (rows[:, None] < height) & (columns < width)
        total = (coarsest.float() * shown[:, None]).sum((2, 3))
        mean = normalized(total / shown.sum((1, 2))[:, None], self.in_channels)
        return torch.cat([mean[images], box_geometry(boxes, image_wh[images])], 1)


def _damp(x: Tensor, share: float) -> Tensor:
    """`x` itself, through which only this share of the gradient flows back."""
    return x.detach() + share * (x - x.detach())


def _join(per_image: Sequence[tuple[Tensor, ...]]) -> list[Tensor]:
    """Each column over all images, and then each row's image."""
    columns = list(zip(*per_image, strict=True))
    return [*map(torch.cat, columns), image_indices(columns[0])]
