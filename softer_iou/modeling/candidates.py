"""From a detector's raw outputs to candidates, and from final detections to Detectron2's `Instances`."""

from collections.abc import Sequence
from itertools import pairwise

import torch
from detectron2.structures import Boxes, Instances
from torch import Tensor

from softer_iou.modeling.output_layers import of_class
from softer_iou.ops.geometry import clip, is_proper
from softer_iou.ops.host import constant
from softer_iou.postprocess import Detections

ImageSizes = Sequence[tuple[int, int]]
"""(height, width) per image, as Detectron2 has them."""


def wh_tensor(image_sizes: ImageSizes, device: torch.device) -> Tensor:
    """(images, 2) of width and height."""
    if torch.jit.is_tracing():
        numbers = [torch.as_tensor(n) for height, width in image_sizes for n in (width, height)]
        return torch.stack(numbers).view(-1, 2).float()
    return constant(tuple((int(w), int(h)) for h, w in image_sizes), torch.empty(0, device=device))


def split_images(candidates: Detections, count: int) -> list[Detections]:
    """The rows of each of `count` images, from candidates that are in the order of their images."""
    if count == 1:
        return [candidates]
    starts = torch.searchsorted(candidates.images, torch.arange(count + 1, device=candidates.images.device))
    return [candidates[start:stop] for start, stop in pairwise(starts.tolist())]


def select(
    scores: Tensor, boxes: Tensor, images: Tensor, image_sizes: ImageSizes, min_score: float
) -> tuple[Detections, Tensor]:
    """The (RoI, class) pairs that score above `min_score` and have an area once clipped, and their RoIs.

    `scores` is (N, K) without the background, `boxes` (N, K·4) or (N, 4), and `images` (N,).
    """
    rows, classes = ((scores > min_score) & scores.isfinite()).nonzero().unbind(1)
    raw = of_class(boxes, rows, classes)
    clipped = clip(raw, wh_tensor(image_sizes, boxes.device)[images[rows]])
    keep = (is_proper(clipped) & raw.isfinite().all(1)).nonzero()[:, 0]
    rows, classes = rows[keep], classes[keep]
    return Detections(clipped[keep], scores[rows, classes], classes, images=images[rows]), rows


class _BoxesWithStd(Boxes):
    """Detectron2 rescales `pred_boxes` in place and no other field; these boxes take σ along."""

    def __init__(self, boxes: Tensor, std: Tensor) -> None:
        super().__init__(boxes)
        self.std = std

    def scale(self, scale_x: float, scale_y: float) -> None:
        super().scale(scale_x, scale_y)
        self.std *= constant((scale_x, scale_y) * 2, self.std)


def to_instances(detections: Detections, image_sizes: ImageSizes) -> list[Instances]:
    """One `Instances` per image, with `class_scores`, `pred_iou` and `box_std` beside the stock fields."""
    results = []
    for index, size in enumerate(image_sizes):
        own = detections[detections.images == index]
        result = Instances(size, scores=own.scores, pred_classes=own.classes, class_scores=own.class_scores)
        result.pred_boxes = Boxes(own.boxes) if own.box_std is None else _BoxesWithStd(own.boxes, own.box_std)
        for name in ("box_std", "pred_iou"):
            if name in own.fields:
                result.set(name, getattr(own, name))
        results.append(result)
    return results
