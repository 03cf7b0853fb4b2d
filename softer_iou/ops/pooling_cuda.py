"""Precise RoI pooling on NVIDIA's GPUs, as one Triton kernel a level.

The kernel finds each bin's cells and weights itself, so it stores no list of them and the host never waits.
It gives the features' gradient, and not the boxes'. Shapes: R boxes, and maps of (N, C, H, W) in any layout.
"""

from collections.abc import Sequence
from typing import Any

import torch
import triton
import triton.language as tl
from torch import Tensor
from torch.autograd.function import once_differentiable

_CHANNELS_AT_ONCE = 256


@triton.jit
def _hat_integral(t: tl.tensor):  # type: ignore[no-untyped-def]
    t = tl.minimum(tl.maximum(t, -1.0), 1.0)
    return t - 0.5 * t * tl.abs(t)


@triton.jit
def _cells_under(low: tl.tensor, step: tl.tensor, cells: tl.tensor):  # type: ignore[no-untyped-def]
    """The first cell under a bin and the one after its last. They are within the map for any float."""
    first = tl.minimum(tl.maximum(tl.floor(low), 0.0), cells).to(tl.int32)
    stop = tl.minimum(tl.maximum(tl.ceil(low + step) + 1, 0.0), cells).to(tl.int32)
    return tl.maximum(first, 0), tl.where(step > 0, tl.minimum(stop, cells), 0)


@triton.jit(do_not_specialize=["index", "count", "height", "width", "bins_y", "bins_x"])
def _pool(  # type: ignore[no-untyped-def]
    level, pooled, boxes, images, levels, index, scale, shift, bins_y, bins_x, count, channels, height, width,
    image_stride, channel_stride, row_stride, column_stride, BLOCK: tl.constexpr, BACKWARD: tl.constexpr,
):  # fmt: skip
    """One row of one box's bins. `pooled` is (R, bins_y, bins_x, C); `BACKWARD` spreads it over `level`."""
    row = tl.program_id(0).to(tl.int64)
    roi = row // bins_y
    if tl.load(levels + roi) == index:
        image = tl.minimum(tl.maximum(tl.load(images + roi), 0), count - 1)
        x1, y1 = tl.load(boxes + 4 * roi) * scale - shift, tl.load(boxes + 4 * roi + 1) * scale - shift
        step_x = (tl.load(boxes + 4 * roi + 2) * scale - shift - x1) / bins_x
        step_y = (tl.load(boxes + 4 * roi + 3) * scale - shift - y1) / bins_y
        top = y1 + step_y * (row % bins_y)
        first_y, stop_y = _cells_under(top, step_y, height)
        own = tl.program_id(1) * BLOCK + tl.arange(0, BLOCK)
        exists, cells = own < channels, level + image * image_stride + own * channel_stride
        for column in range(bins_x):
            left = x1 + step_x * column
            first_x, stop_x = _cells_under(left, step_x, width)
            place = pooled + (row * bins_x + column) * channels + own
            total = tl.load(place, exists).to(tl.float32) if BACKWARD else tl.zeros([BLOCK], tl.float32)
            for y in range(first_y, stop_y):
                weight_y = (_hat_integral(top + step_y - y) - _hat_integral(top - y)) / step_y
                for x in range(first_x, stop_x):
                    weight = weight_y * (_hat_integral(left + step_x - x) - _hat_integral(left - x)) / step_x
                    cell = cells + y * row_stride + x * column_stride
                    if BACKWARD:
                        tl.atomic_add(cell, weight * total, exists, sem="relaxed")
                    else:
                        total += weight * tl.load(cell, exists).to(tl.float32)
            if not BACKWARD:
                tl.store(place, total, exists)


class CudaPooling(torch.autograd.Function):
    """`apply(boxes, images, levels, size, scales, shift, *maps)`, as for `prroi_pool_pyramid`."""

    @staticmethod
    def forward(
        ctx: Any, boxes: Tensor, images: Tensor, levels: Tensor, size: tuple[int, int],
        scales: Sequence[float], shift: float, *maps: Tensor,
    ) -> Tensor:  # fmt: skip
        ctx.rois = [boxes.float().contiguous(), images.contiguous(), levels.contiguous()]
        ctx.scales, ctx.shift, ctx.maps = scales, shift, [(level.shape, level.dtype) for level in maps]
        pooled = maps[0].new_empty(len(boxes), *size, maps[0].shape[1])
        for index, level in enumerate(maps):
            _launch(ctx, index, level, pooled, backward=False)
        return pooled.permute(0, 3, 1, 2)

    @staticmethod
    @once_differentiable
    def backward(ctx: Any, grad: Tensor) -> tuple[Tensor | None, ...]:
        grad, grads = grad.permute(0, 2, 3, 1).contiguous(), [None] * len(ctx.needs_input_grad)
        for index, ((count, channels, height, width), dtype) in enumerate(ctx.maps):
            if ctx.needs_input_grad[6 + index]:
                total = grad.new_zeros(count, height, width, channels, dtype=torch.float32).permute(
                    0, 3, 1, 2
                )
                _launch(ctx, index, total, grad, backward=True)
                grads[6 + index] = total.to(dtype)  # type: ignore[call-overload]
        return tuple(grads)


def _launch(ctx: Any, index: int, level: Tensor, pooled: Tensor, backward: bool) -> None:
    count, bins_y, bins_x, channels = pooled.shape
    if pooled.numel():
        block = min(1 << (channels - 1).bit_length(), _CHANNELS_AT_ONCE)
        with torch.cuda.device_of(level):
            _pool[count * bins_y, -(-channels // block)](
                level, pooled, *ctx.rois, index, float(ctx.scales[index]), ctx.shift, bins_y, bins_x,
                *level.shape, *level.stride(), BLOCK=block, BACKWARD=backward, num_warps=1,
            )  # fmt: skip
