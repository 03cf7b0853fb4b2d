"""Precise RoI pooling (Jiang et al. 2018): the exact mean of the bilinear feature surface over each bin.

The operator is a sparse linear map of the features whose weights are separable in x and y. The weights
are plain torch, so autograd turns their gradient into the boxes' gradient.
"""

from collections.abc import Sequence
from typing import Any

import torch
import torch.nn.functional as F
from torch import Tensor

from softer_iou.ops.pooling_cpu import CpuContraction, Taps
from softer_iou.ops.pooling_onnx import contract_by_roi


def prroi_pool(
    features: Tensor,
    rois: Tensor | Sequence[Tensor],
    output_size: int | tuple[int, int],
    spatial_scale: float = 1.0,
    aligned: bool = True,
) -> Tensor:
    """Pool each RoI to a fixed grid, differentiably in the features and in the box.

    Args:
        features: (N, C, H, W), on any device. Channels-last memory saves a copy.
        rois: (R, 5) rows of (image index, x1, y1, x2, y2), or one (R_i, 4) tensor per image.
        output_size: bins as (height, width), or one number for both.
        spatial_scale: feature cells per box pixel.
        aligned: shift by -0.5 after scaling, as Detectron2 does. The paper's operator has no shift.

    Returns:
        (R, C, height, width) in the features' dtype, computed in float32 or better. The surface is zero
        outside the map. An empty or inverted box gives zeros and no gradient.
    """
    if not isinstance(rois, Tensor):
        rois = torch.cat([F.pad(boxes, (1, 0), value=image) for image, boxes in enumerate(rois)])
    if rois.ndim != 2 or rois.shape[1] != 5:
        raise ValueError(f"rois must have shape (R, 5), not {tuple(rois.shape)}")
    images = rois[:, 0].detach().long()
    return prroi_pool_pyramid(
        [features], rois[:, 1:], images, torch.zeros_like(images), output_size, [spatial_scale], aligned
    )


def prroi_pool_pyramid(
    features: Sequence[Tensor],
    boxes: Tensor,
    images: Tensor,
    levels: Tensor,
    output_size: int | tuple[int, int],
    spatial_scales: Sequence[float],
    aligned: bool = True,
) -> Tensor:
    """`prroi_pool` over several maps at once: box r reads image `images[r]` of `features[levels[r]]`."""
    bins_y, bins_x = (output_size, output_size) if isinstance(output_size, int) else output_size
    if min(bins_y, bins_x) < 1:
        raise ValueError(f"output_size must be at least 1, not {output_size}")
    if any(level.ndim != 4 or 0 in level.shape[2:] or not level.is_floating_point() for level in features):
        raise ValueError("features must be floating point with shape (N, C, H, W), and H and W at least 1")
    if not (boxes.isfinite().all() & ((images >= 0) & (images < len(features[0]))).all()):
        raise ValueError(f"rois must be finite, with image indices from 0 to {len(features[0]) - 1}")

    dtype = torch.promote_types(features[0].dtype, torch.float32)
    with torch.autocast(boxes.device.type, enabled=False):
        boxes = boxes.to(dtype)
        maps = [level.permute(0, 2, 3, 1).to(dtype).contiguous() for level in features]
        sizes = torch.stack([torch.as_tensor(n) for level in maps for n in level.shape[2:0:-1]])  # traceable
        sizes = sizes.view(-1, 2).to(levels)[levels]
        cells = boxes * boxes.new_tensor(spatial_scales)[levels, None] - (0.5 if aligned else 0.0)
        ys, xs = _taps(cells, sizes, bins_y, bins_x)
        if torch.onnx.is_in_onnx_export():
            pooled = contract_by_roi(levels, ys, xs, maps)
        elif boxes.device.type == "cpu":
            pooled = CpuContraction.apply(images, levels, *ys, *xs, *maps)
        else:
            pooled = contract(images, levels, ys, xs, maps)
    return pooled.to(features[0].dtype)


def _taps(boxes: Tensor, sizes: Tensor, bins_y: int, bins_x: int) -> tuple[Taps, Taps]:
    """Along y and along x: the cells under each bin, and the mean of each cell's hat function over the bin.

    `sizes` are the width and height of each box's map. Both axes share each call, whose cost is what
    counts for a few boxes.
    """
    start, end = boxes.T.contiguous()[:, :, None].chunk(2)
    step = (end - start) / boxes.new_tensor([[[bins_x]], [[bins_y]]])
    low = start + step * torch.arange(max(bins_y, bins_x), device=boxes.device)
    high = low + step
    limit = sizes.T[:, :, None] - 1
    first = low.detach().floor().clamp(min=0).minimum(limit)
    count = (high.detach().ceil().minimum(limit) - first + 1).clamp(min=1).long()
    widest: Any = torch.cat([count.flatten(), count.new_ones(1)]).max()
    cells = first[..., None] + torch.arange(widest, device=boxes.device)
    upper, lower = _hat_integral(torch.stack([high, low])[..., None] - cells).unbind()
    inverse_step = (step > 0) / torch.where(step > 0, step, 1)
    xs, ys = zip(first.long(), count, (upper - lower) * inverse_step[..., None], strict=True)
    return Taps(*(part[:, :bins_y] for part in ys)), Taps(*(part[:, :bins_x] for part in xs))


def _hat_integral(t: Tensor) -> Tensor:
    """The integral of max(0, 1 - |s|) from 0 to t."""
    t = t.clamp(-1, 1)
    return t - 0.5 * t * t.abs()


def contract(images: Tensor, levels: Tensor, ys: Taps, xs: Taps, maps: Sequence[Tensor]) -> Tensor:
    """Apply the taps to (N, H, W, C) maps in plain torch, on any device: one bag of cells per bin."""
    rois, bins_y, bins_x, channels = len(images), ys.first.shape[1], xs.first.shape[1], maps[0].shape[3]
    shapes = levels.new_tensor([level.shape[:3] for level in maps])
    level_cells = shapes.prod(1)
    height, width = shapes[levels, 1], shapes[levels, 2]
    origin = (level_cells.cumsum(0) - level_cells)[levels] + images * height * width

    bag_sizes = (ys.length[:, :, None] * xs.length[:, None, :]).flatten()
    offsets = bag_sizes.cumsum(0) - bag_sizes
    bag = torch.repeat_interleave(bag_sizes)
    place = torch.arange(len(bag), device=bag.device) - offsets[bag]
    roi, bin_y, bin_x = bag // (bins_y * bins_x), bag // bins_x % bins_y, bag % bins_x
    across = xs.length[roi, bin_x]
    dy, dx = place // across, place % across

    cells = origin[roi] + (ys.first[roi, bin_y] + dy) * width[roi] + xs.first[roi, bin_x] + dx
    weights = ys.weights[roi, bin_y, dy] * xs.weights[roi, bin_x, dx]
    table = torch.cat([level.flatten(0, 2) for level in maps])
    pooled = F.embedding_bag(cells, table, offsets, mode="sum", per_sample_weights=weights)
    return pooled.view(rois, bins_y, bins_x, channels).permute(0, 3, 1, 2).contiguous()
