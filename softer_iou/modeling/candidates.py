"""From a detector's raw outputs to candidates, and from final detections to Detectron2's `Instances`."""

from contextlib import AbstractContextManager, nullcontext
from dataclasses import dataclass

import torch
from detectron2.structures import Boxes, Instances
from torch import Tensor

from softer_iou.modeling.iou_branch import Features, IoUBranch
from softer_iou.modeling.pooler import ImageSizes, size_tensor
from softer_iou.modeling.predictor import of_class
from softer_iou.ops.geometry import clip, is_proper
from softer_iou.postprocess import Detections, Pipeline

_AT_ONCE = 2048  # boxes; their pooled features would otherwise fill the memory


def select(
    scores: Tensor, boxes: Tensor, images: Tensor, image_sizes: ImageSizes, min_score: float
) -> tuple[Detections, Tensor]:
    """The (RoI, class) pairs that score above `min_score` and have an area once clipped, and their RoIs.

    `scores` is (N, K) without the background, `boxes` (N, K·4) or (N, 4), and `images` (N,).
    """
    rows, classes = ((scores > min_score) & scores.isfinite()).nonzero().unbind(1)
    raw = of_class(boxes, rows, classes)
    clipped = clip(raw, size_tensor(image_sizes, boxes.device)[images[rows]])
    keep = is_proper(clipped) & raw.isfinite().all(1)
    rows, classes = rows[keep], classes[keep]
    return Detections(clipped[keep], scores[rows, classes], classes, images=images[rows]), rows


@dataclass
class NetworkContext:
    """One batch's feature maps, for stages that ask the IoU branch about new boxes.

    Boxes are in the pixels of `image_sizes`; `input_scale` takes them to the network's input.
    """

    branch: IoUBranch
    features: Features
    input_scale: Tensor
    image_sizes: Tensor
    dtype: torch.dtype = torch.float32

    def predict_iou(self, boxes: Tensor, classes: Tensor, images: Tensor, start_boxes: Tensor) -> Tensor:
        scale = self.input_scale.repeat(1, 2)[images]
        with self._precision():
            output = self.branch(
                self.features, boxes * scale, classes, images, self._input_sizes, start_boxes * scale
            )
        return self.branch.head.iou(output.raw_iou)

    def describe(self, detections: Detections) -> Detections:
        """Add the IoU branch's fields to boxes from any detector."""
        if not torch.onnx.is_in_onnx_export() and len(detections) > _AT_ONCE:
            starts = range(0, len(detections), _AT_ONCE)
            return Detections.cat([self.describe(detections[start : start + _AT_ONCE]) for start in starts])
        scale = self.input_scale.repeat(1, 2)[detections.images]
        with self._precision():
            fields = self.branch.describe(
                self.features,
                detections.boxes * scale,
                detections.classes,
                detections.images,
                self._input_sizes,
            )
        if "next_boxes" in fields:
            moved = clip(fields["next_boxes"] / scale, self.image_sizes[detections.images])
            fields["next_boxes"] = torch.where(is_proper(moved)[:, None], moved, detections.boxes)
            has_area = is_proper(detections.boxes)[:, None]
            fields["next_std"] = torch.where(has_area, fields["next_std"] / scale, torch.inf)
        return detections.replace(**fields)

    @property
    def _input_sizes(self) -> Tensor:
        return self.image_sizes * self.input_scale

    def _precision(self) -> AbstractContextManager[object]:
        return (
            nullcontext()
            if self.dtype == torch.float32
            else torch.autocast(self.input_scale.device.type, self.dtype)
        )


class _BoxesWithStd(Boxes):
    """Detectron2 rescales `pred_boxes` in place and no other field; these boxes take σ along."""

    def __init__(self, boxes: Tensor, std: Tensor) -> None:
        super().__init__(boxes)
        self.std = std

    def scale(self, scale_x: float, scale_y: float) -> None:
        super().scale(scale_x, scale_y)
        self.std *= self.std.new_tensor([scale_x, scale_y, scale_x, scale_y])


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


def finish(
    candidates: Detections,
    pipeline: Pipeline,
    branch: IoUBranch | None,
    features: Features,
    image_sizes: ImageSizes,
) -> list[Instances]:
    """Run the IoU branch and the pipeline in input pixels, as a model does inside anyone's own evaluation."""
    context = None
    if branch is not None:
        sizes = size_tensor(image_sizes, candidates.boxes.device)
        context = NetworkContext(branch, features, torch.ones_like(sizes), sizes)
        candidates = context.describe(candidates)
    return to_instances(pipeline(candidates, context), image_sizes)


def available_fields(has_variance: bool, branch: IoUBranch | None) -> frozenset[str]:
    """What a model with these branches offers to a pipeline."""
    names = {"box_std"} if has_variance else set()
    if branch is not None:
        names.add("pred_iou")
        if branch.pooler.pooler_type == "PrRoI":  # the other poolers have no gradient in the box
            names.add("context")
        if branch.classifier is not None:
            names.add("next_scores")
        if branch.head.regresses:
            names |= {"next_boxes", "next_std", "next_iou"}
    return frozenset(names)
