"""The IoU branch bound to feature maps, so that it can judge any boxes in those images."""

from collections.abc import Mapping
from contextlib import AbstractContextManager, nullcontext
from dataclasses import dataclass, replace

import torch
from torch import Tensor

from softer_iou.nn.iou_branch import IoUBranch
from softer_iou.ops.geometry import clip, is_proper
from softer_iou.postprocess.detections import Detections

_BOXES_AT_ONCE = 2048  # their pooled features would otherwise fill the memory


@dataclass(frozen=True)
class FeatureMaps:
    """A network's maps of one image or several.

    Attributes:
        by_name: (images, channels, H, W) each.
        input_wh: (images, 2) each image's size as the network saw it, without padding.
        image_wh: (images, 2) its original size.
    """

    by_name: Mapping[str, Tensor]
    input_wh: Tensor
    image_wh: Tensor

    @property
    def input_scale(self) -> Tensor:
        """(images, 2) network-input pixels per original pixel."""
        return self.input_wh / self.image_wh

    def of_image(self, index: int) -> "FeatureMaps":
        """Views of one image's maps."""
        one = slice(index, index + 1)
        by_name = {name: level[one] for name, level in self.by_name.items()}
        return FeatureMaps(by_name, self.input_wh[one], self.image_wh[one])


class BranchContext:
    """A `Context`. Boxes come and go in original pixels, and the branch computes in `dtype`.

    `describe` tells the band head each box's class score, and `predict_iou` judges by the pixels alone.
    """

    def __init__(self, branch: IoUBranch, maps: FeatureMaps, dtype: torch.dtype = torch.float32) -> None:
        self._branch, self._dtype = branch, dtype
        self.input_scale, self.image_sizes = maps.input_scale, maps.image_wh
        with torch.no_grad(), self._precision():
            self._maps = replace(maps, by_name=branch.prepare(maps.by_name))

    def predict_iou(self, boxes: Tensor, classes: Tensor, images: Tensor, start_boxes: Tensor) -> Tensor:
        scale, maps = self.input_scale.repeat(1, 2)[images], self._maps
        with self._precision():
            output = self._branch(
                maps.by_name, boxes * scale, classes, images, maps.input_wh, start_boxes * scale
            )
        return self._branch.head.iou(output.raw_iou)

    def describe(self, detections: Detections, are_labels: bool = False) -> Detections:
        """`detections`, from any detector, with the fields of the IoU branch. Labels' scores are not read."""
        if not torch.onnx.is_in_onnx_export() and len(detections) > _BOXES_AT_ONCE:
            parts = range(0, len(detections), _BOXES_AT_ONCE)
            return Detections.cat(
                [self.describe(detections[start : start + _BOXES_AT_ONCE], are_labels) for start in parts]
            )
        boxes, images, maps = detections.boxes, detections.images, self._maps
        scale = self.input_scale.repeat(1, 2)[images]
        with self._precision():
            fields = self._branch.describe(
                maps.by_name,
                boxes * scale,
                detections.classes,
                images,
                maps.input_wh,
                None if are_labels else detections.class_scores,
            )
        if "next_boxes" in fields:
            moved = clip(fields["next_boxes"] / scale, maps.image_wh[images])
            fields["next_boxes"] = torch.where(is_proper(moved)[:, None], moved, boxes)
            fields["next_std"] = torch.where(is_proper(boxes)[:, None], fields["next_std"] / scale, torch.inf)
        return detections.replace(**fields)

    def _precision(self) -> AbstractContextManager[object]:
        if self._dtype == torch.float32:
            return nullcontext()
        return torch.autocast(self.input_scale.device.type, self._dtype)
