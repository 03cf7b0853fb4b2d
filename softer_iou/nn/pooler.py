"""RoI pooling over a feature pyramid."""

import math
from collections.abc import Sequence
from typing import Any

import torch
from torch import Tensor, nn

from softer_iou.errors import UserError
from softer_iou.ops.pooling import prroi_pool_pyramid, roi_align_pyramid

POOLER_TYPES = ("PrRoI", "ROIAlignV2", "ROIAlign", "ROIPool")


def image_indices(per_image: Sequence[Tensor]) -> Tensor:
    """The image of each row of `torch.cat(per_image)`."""
    return torch.cat([t.new_full(t.shape[:1], i, dtype=torch.long) for i, t in enumerate(per_image)])


class PyramidPooler(nn.Module):
    """Detectron2's `ROIPooler`, with PrRoI among its types and a level that the caller can hold fixed."""

    def __init__(
        self, output_size: int, scales: Sequence[float], pooler_type: str = "PrRoI", sampling_ratio: int = 0
    ) -> None:
        super().__init__()
        if pooler_type not in POOLER_TYPES:
            raise UserError(f"POOLER_TYPE is {pooler_type!r}; choose from {', '.join(POOLER_TYPES)}")
        self.output_size, self.scales = output_size, tuple(scales)
        self.pooler_type, self.sampling_ratio = pooler_type, sampling_ratio

    def forward(self, features: Sequence[Tensor], box_lists: Sequence[Any]) -> Tensor:
        """Pool one Detectron2 `Boxes` per image, as its `ROIPooler` does."""
        per_image = [boxes.tensor for boxes in box_lists]
        boxes = torch.cat(per_image)
        return self.pool(features, boxes, image_indices(per_image), self.levels(boxes))

    def levels(self, boxes: Tensor) -> Tensor:
        """FPN's rule: a box of side 224 reads the map of stride 16."""
        side = (boxes[:, 2:] - boxes[:, :2]).detach().clamp(min=0).prod(1).sqrt()
        level = (4 + torch.log2(side / 224 + 1e-8)).floor() + round(math.log2(self.scales[0]))
        return level.long().clamp(0, len(self.scales) - 1)

    def pool(
        self,
        features: Sequence[Tensor],
        boxes: Tensor,
        images: Tensor,
        levels: Tensor,
        size: tuple[int, int] | None = None,
    ) -> Tensor:
        """(N, C, rows, columns) for (N, 4) boxes. `size` gives rows and columns in place of `output_size`."""
        size = size or (self.output_size, self.output_size)
        if self.pooler_type == "PrRoI":
            return prroi_pool_pyramid(features, boxes, images, levels, size, self.scales)
        aligned = self.pooler_type == "ROIAlignV2"
        if self.pooler_type != "ROIPool" and boxes.is_cpu and not torch.jit.is_tracing():
            return roi_align_pyramid(
                features, boxes, images, levels, size, self.scales, self.sampling_ratio, aligned
            )
        from torchvision.ops import roi_align, roi_pool  # an optional package

        rois = torch.cat([images[:, None].to(boxes), boxes], 1)
        pooled = boxes.new_zeros(len(boxes), features[0].shape[1], *size)
        for index, (level, scale) in enumerate(zip(features, self.scales, strict=True)):
            rows = (levels == index).nonzero()[:, 0]
            if self.pooler_type == "ROIPool":
                pooled[rows] = roi_pool(level.float(), rois[rows], size, scale)
            else:
                pooled[rows] = roi_align(level.float(), rois[rows], size, scale, self.sampling_ratio, aligned)
        return pooled
