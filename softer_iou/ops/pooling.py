"""Precise RoI pooling (Jiang et al. 2018): the exact mean of the bilinear feature surface over each bin.

The operator is a sparse linear map of the features whose weights are separable in x and y. The weights
are plain torch, so autograd turns their gradient into the boxes' gradient. Where that is not wanted, a GPU
with Triton gets the same values from `pooling_cuda`.
"""

import os
import shutil
import sysconfig
from collections.abc import Sequence
from functools import cache
from importlib.util import find_spec
from pathlib import Path
from typing import Any, NamedTuple

import torch
import torch.nn.functional as F
from torch import Tensor

from softer_iou.ops.host import constant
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
        (R, C, height, width) in the features' dtype, summed in float32 or better. The surface is zero
        outside the map. An empty or inverted box gives zeros and no gradient.
    """
    if not isinstance(rois, Tensor):
        rois = torch.cat([F.pad(boxes, (1, 0), value=image) for image, boxes in enumerate(rois)])
    if rois.ndim != 2 or rois.shape[1] != 5:
        raise ValueError(f"rois must have shape (R, 5), not {tuple(rois.shape)}")
    images = rois[:, 0].detach().long()
    if rois.is_cuda and not _are_sound(rois, images, len(features)):
        raise _unsound(len(features))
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
    """`prroi_pool` over several maps at once: box r reads image `images[r]` of `features[levels[r]]`.

    So that the host need not wait, a GPU may pool a box that is not finite, to values that mean nothing.
    """
    bins_y, bins_x = (output_size, output_size) if isinstance(output_size, int) else output_size
    if min(bins_y, bins_x) < 1:
        raise ValueError(f"output_size must be at least 1, not {output_size}")
    if any(level.ndim != 4 or 0 in level.shape[2:] or not level.is_floating_point() for level in features):
        raise ValueError("features must be floating point with shape (N, C, H, W), and H and W at least 1")
    dtype, size = torch.promote_types(features[0].dtype, torch.float32), (bins_y, bins_x)
    shift, moves_boxes = 0.5 if aligned else 0.0, boxes.requires_grad and torch.is_grad_enabled()
    if boxes.is_cuda and dtype == torch.float32 and not moves_boxes and has_triton():
        from softer_iou.ops.pooling_cuda import CudaPooling

        return CudaPooling.apply(boxes, images, levels, size, spatial_scales, shift, *features)
    with torch.autocast(boxes.device.type, enabled=False):
        is_sound: Any = _are_sound(boxes, images, len(features[0]))
        maps = [level.permute(0, 2, 3, 1) for level in features]
        cells = boxes.to(dtype)
        cells = cells * constant(tuple(spatial_scales), cells)[levels, None] - shift
        spans = _spans(cells, _map_sizes(maps, levels)[levels], size)
        widest: Any = torch.cat([spans.length.flatten(), spans.length.new_ones(1)]).max()
        if not boxes.is_cpu:  # all that the host must know comes in one transfer
            is_sound, widest, *loads = torch.cat(
                [is_sound[None], widest[None], _loads(spans, size, levels, maps)]
            ).tolist()
        if not is_sound:
            raise _unsound(len(features[0]))
        ys, xs = _taps(spans, widest, size)
        if torch.onnx.is_in_onnx_export():
            pooled = contract_by_roi(levels, ys, xs, maps)
        elif boxes.is_cpu:
            pooled = CpuContraction.apply(images, levels, *ys, *xs, *(m.to(dtype).contiguous() for m in maps))
        else:
            pooled = contract(images, levels, ys, xs, maps, loads)
    return pooled.to(features[0].dtype)


def roi_align_pyramid(
    features: Sequence[Tensor], boxes: Tensor, images: Tensor, levels: Tensor, size: tuple[int, int],
    spatial_scales: Sequence[float], sampling_ratio: int, aligned: bool,
) -> Tensor:  # fmt: skip
    """torchvision's `roi_align` for upright boxes on the CPU, in float32, as `prroi_pool_pyramid` is called.

    Its mean over a grid of samples is separable too, so the same kernel applies it, many times faster.
    """
    if not _are_sound(boxes, images, len(features[0])):
        raise _unsound(len(features[0]))
    maps = [level.permute(0, 2, 3, 1).float().contiguous() for level in features]
    cells = boxes.detach().float() * torch.tensor(spatial_scales)[levels, None] - (0.5 if aligned else 0.0)
    if not aligned:
        cells = torch.cat([cells[:, :2], cells[:, 2:].maximum(cells[:, :2] + 1)], 1)
    map_sizes = _map_sizes(maps, levels)[levels]
    low, step, first, count = _spans(cells, map_sizes, size)
    samples = torch.full_like(step, sampling_ratio) if sampling_ratio > 0 else step.ceil().clamp(min=1)
    limit, under = map_sizes.T[:, :, None], torch.arange(int(F.pad(count.flatten(), (0, 1)).max()))
    weights = torch.zeros(*low.shape, len(under))
    for sample in range(int(F.pad(samples.flatten(), (0, 1)).max())):
        place = low + (sample + 0.5) * step / samples
        counts = (sample < samples) & (place >= -1) & (place <= limit) & ((step > 0) | (sampling_ratio > 0))
        distance = (place.clamp(min=0).minimum(limit - 1) - first)[..., None] - under
        weights += (1 - distance.abs()).clamp(min=0) * (counts / samples)[..., None]
    ys, xs = _by_axis(first, count, weights, size)
    return CpuContraction.apply(images, levels, *ys, *xs, *maps)


@cache
def has_triton() -> bool:
    """Whether Triton can run here. It builds its launcher with a C compiler and Python's headers."""
    compiler = os.environ.get("CC") or shutil.which("gcc") or shutil.which("clang")
    has_headers = Path(sysconfig.get_path("include"), "Python.h").exists()
    return bool(find_spec("triton") and compiler and has_headers) and torch.cuda.get_device_capability() >= (
        7,
        5,
    )


def _are_sound(boxes: Tensor, images: Tensor, count: int) -> Tensor:
    return boxes.isfinite().all() & ((images >= 0) & (images < count)).all()


def _unsound(count: int) -> ValueError:
    return ValueError(f"rois must be finite, with image indices from 0 to {count - 1}")


class _Spans(NamedTuple):
    """Where the bins lie, in cells. Each is (2, R, bins), x first: one call for both axes is quicker."""

    low: Tensor
    step: Tensor  # the width of a bin
    first: Tensor  # the first cell under it
    length: Tensor  # how many cells are


def _map_sizes(maps: Sequence[Tensor], like: Tensor) -> Tensor:
    """(levels, 2): the width and height of each (N, H, W, C) map."""
    if torch.jit.is_tracing():
        return torch.stack([torch.as_tensor(n) for level in maps for n in level.shape[2:0:-1]]).view(-1, 2)
    return constant(tuple(tuple(level.shape[2:0:-1]) for level in maps), like)


def _spans(boxes: Tensor, map_sizes: Tensor, size: tuple[int, int]) -> _Spans:
    start, end = boxes.T.contiguous()[:, :, None].chunk(2)
    step = (end - start) / constant(size[::-1], boxes)[:, None, None]
    low = start + step * torch.arange(max(size), device=boxes.device)
    limit = map_sizes.T[:, :, None] - 1
    first = low.detach().floor().clamp(min=0).minimum(limit)
    count = ((low + step).detach().ceil().minimum(limit) - first + 1).clamp(min=1).long()
    return _Spans(low, step, first, count)


def _loads(spans: _Spans, size: tuple[int, int], levels: Tensor, maps: Sequence[Tensor]) -> Tensor:
    """For each map in turn, how many RoIs read it, and how many cells all their bins cover."""
    cells = spans.length[1, :, : size[0]].sum(1) * spans.length[0, :, : size[1]].sum(1)
    reads = levels == torch.arange(len(maps), device=levels.device)[:, None]
    return torch.stack([reads.sum(1), (reads * cells).sum(1)], 1).flatten()


def _taps(spans: _Spans, widest: Any, size: tuple[int, int]) -> tuple[Taps, Taps]:
    """Along y and x: the cells under each bin, and the mean of each cell's hat function over the bin."""
    low, step, first, count = spans
    cells = first[..., None] + torch.arange(widest, device=low.device)
    upper, lower = _hat_integral(torch.stack([low + step, low])[..., None] - cells).unbind()
    inverse_step = (step > 0) / torch.where(step > 0, step, 1)
    return _by_axis(first, count, (upper - lower) * inverse_step[..., None], size)


def _by_axis(first: Tensor, count: Tensor, weights: Tensor, size: tuple[int, int]) -> tuple[Taps, Taps]:
    xs, ys = zip(first.long(), count, weights, strict=True)
    return Taps(*(part[:, : size[0]] for part in ys)), Taps(*(part[:, : size[1]] for part in xs))


def _hat_integral(t: Tensor) -> Tensor:
    """The integral of max(0, 1 - |s|) from 0 to t."""
    t = t.clamp(-1, 1)
    return t - 0.5 * t * t.abs()


def contract(
    images: Tensor, levels: Tensor, ys: Taps, xs: Taps, maps: Sequence[Tensor], loads: Sequence[int]
) -> Tensor:
    """Apply the taps to (N, H, W, C) maps in plain torch, on any device: one bag of cells per bin.

    Each map is read where it lies and in its own precision, unless the boxes need a gradient.

    Args:
        loads: from `_loads`.
    """
    order, bins_y, bins_x = levels.argsort(stable=True), ys.first.shape[1], xs.first.shape[1]
    parts = []
    for level, rois, total in zip(maps, order.split(list(loads[::2])), loads[1::2], strict=True):
        _, height, width, channels = level.shape
        bag_sizes = (ys.length[rois, :, None] * xs.length[rois, None, :]).flatten()
        ends, entries = bag_sizes.cumsum(0), torch.arange(total, device=levels.device)
        bag, offsets = torch.searchsorted(ends, entries, right=True), ends - bag_sizes
        roi, bin_y, bin_x = rois[bag // (bins_y * bins_x)], bag // bins_x % bins_y, bag % bins_x
        place, across = entries - offsets[bag], xs.length[roi, bin_x]
        dy, dx = place // across, place % across

        cells = (images[roi] * height + ys.first[roi, bin_y] + dy) * width + xs.first[roi, bin_x] + dx
        weights = ys.weights[roi, bin_y, dy] * xs.weights[roi, bin_x, dx]
        table = level.flatten(0, 2).to(weights.dtype if weights.requires_grad else level.dtype)
        parts.append(
            F.embedding_bag(cells, table, offsets, mode="sum", per_sample_weights=weights.to(table.dtype))
        )
    pooled = torch.cat(parts).view(len(images), bins_y, bins_x, channels)
    return pooled[order.argsort()].permute(0, 3, 1, 2).contiguous()
