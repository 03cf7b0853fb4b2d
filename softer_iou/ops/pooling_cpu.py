"""Precise RoI pooling's weighted sums on the CPU, without the index lists that plain torch needs.

The inner loops run over channels with unsigned indices: a check for negative ones stops vectorising.
"""

from typing import Any, NamedTuple

import numpy as np
import torch
from numba import njit, prange, uint64
from torch import Tensor
from torch.autograd.function import once_differentiable

from softer_iou.ops.threads import ParallelKernel

Array = np.ndarray
_PAD = 16  # rows a power of two apart would share a few cache sets


class Taps(NamedTuple):
    """Along one axis, bin p of RoI r weighs cell `first[r, p] + k` by `weights[r, p, k]`, for k < length."""

    first: Tensor
    length: Tensor
    weights: Tensor


@ParallelKernel
def _forward(
    rois: Array, images: Array, y0: Array, ny: Array, wy: Array, x0: Array, nx: Array, wx: Array,
    level: Array, out: Array, threads: int,
) -> None:  # fmt: skip
    _, height, width, channels = level.shape
    cells, bins_y, bins_x, pitch = level.reshape(-1), y0.shape[1], x0.shape[1], channels + _PAD
    for part in prange(threads):
        by_bin = np.empty(bins_y * bins_x * pitch, level.dtype)
        for r in rois[part::threads]:
            by_bin[:] = 0
            for p in range(bins_y):
                for q in range(bins_x):
                    total = uint64((p * bins_x + q) * pitch)
                    corner = ((images[r] * height + y0[r, p]) * width + x0[r, q]) * channels
                    # Four cells at a time; past the last row or column, the same cell again at weight 0.
                    for j in range(0, ny[r, p], 2):
                        down = int(j + 1 < ny[r, p])
                        top, low = wy[r, p, j], wy[r, p, j + down] * level.dtype.type(down)
                        for i in range(0, nx[r, q], 2):
                            over = int(i + 1 < nx[r, q])
                            left, right = wx[r, q, i], wx[r, q, i + over] * level.dtype.type(over)
                            a = uint64(corner + (j * width + i) * channels)
                            b, c = a + uint64(over * channels), a + uint64(down * width * channels)
                            d = c + uint64(over * channels)
                            for k in range(uint64(channels)):
                                upper = left * cells[a + k] + right * cells[b + k]
                                lower = left * cells[c + k] + right * cells[d + k]
                                by_bin[total + k] += top * upper + low * lower
            for channel in range(channels):
                for n in range(bins_y * bins_x):
                    out[r, channel, n] = by_bin[uint64(n * pitch + channel)]


@ParallelKernel
def _feature_gradient(
    rois: Array, images: Array, y0: Array, ny: Array, wy: Array, x0: Array, nx: Array, wx: Array,
    grad: Array, grad_level: Array, threads: int,
) -> None:  # fmt: skip
    _, height, width, channels = grad_level.shape
    cells, bins_y, bins_x, pitch = grad_level.reshape(-1), y0.shape[1], x0.shape[1], channels + _PAD
    for part in prange(threads):  # RoIs overlap, so each thread takes its own channels
        low, high = channels * part // threads, channels * (part + 1) // threads
        by_bin = np.empty(bins_y * bins_x * pitch, grad.dtype)
        for r in rois:
            _by_bin(grad, r, low, high, by_bin, pitch)
            for p in range(bins_y):
                for q in range(bins_x):
                    source = uint64((p * bins_x + q) * pitch + low)
                    corner = ((images[r] * height + y0[r, p]) * width + x0[r, q]) * channels + low
                    for j in range(ny[r, p]):
                        for i in range(nx[r, q]):
                            weight, a = wy[r, p, j] * wx[r, q, i], uint64(corner + (j * width + i) * channels)
                            for k in range(uint64(high - low)):
                                cells[a + k] += weight * by_bin[source + k]


@ParallelKernel
def _weight_gradient(
    rois: Array, images: Array, y0: Array, ny: Array, wy: Array, x0: Array, nx: Array, wx: Array,
    level: Array, grad: Array, grad_wy: Array, grad_wx: Array, threads: int,
) -> None:  # fmt: skip
    _, height, width, channels = level.shape
    cells, bins_y, bins_x, pitch = level.reshape(-1), y0.shape[1], x0.shape[1], channels + _PAD
    for part in prange(threads):
        by_bin = np.empty(bins_y * bins_x * pitch, grad.dtype)
        for r in rois[part::threads]:
            _by_bin(grad, r, 0, channels, by_bin, pitch)
            for p in range(bins_y):
                for q in range(bins_x):
                    source = uint64((p * bins_x + q) * pitch)
                    corner = ((images[r] * height + y0[r, p]) * width + x0[r, q]) * channels
                    for j in range(ny[r, p]):
                        for i in range(nx[r, q]):
                            dot, a = level.dtype.type(0), uint64(corner + (j * width + i) * channels)
                            for k in range(uint64(channels)):
                                dot += cells[a + k] * by_bin[source + k]
                            grad_wy[r, p, j] += dot * wx[r, q, i]
                            grad_wx[r, q, i] += dot * wy[r, p, j]


@njit(inline="always")
def _by_bin(grad: Array, r: int, low: int, high: int, by_bin: Array, pitch: int) -> None:
    for channel in range(low, high):
        for n in range(grad.shape[2]):
            by_bin[uint64(n * pitch + channel)] = grad[r, channel, n]


def _arrays(*tensors: Tensor) -> list[Array]:
    return [tensor.detach().contiguous().numpy() for tensor in tensors]


class CpuContraction(torch.autograd.Function):
    """`pooling.contract` for CPU tensors: `apply(images, levels, *y_taps, *x_taps, *maps)`."""

    @staticmethod
    def forward(ctx: Any, *inputs: Tensor) -> Tensor:
        ctx.save_for_backward(*inputs)
        images, levels, *rest = _arrays(*inputs)
        taps, maps = rest[:6], rest[6:]
        shape = len(images), maps[0].shape[3], taps[0].shape[1], taps[3].shape[1]
        out = torch.from_numpy(np.empty(shape, maps[0].dtype))  # NumPy asks for huge pages, which fill faster
        for index, level in enumerate(maps):
            _forward(np.flatnonzero(levels == index), images, *taps, level, out.flatten(2).numpy())
        return out

    @staticmethod
    @once_differentiable
    def backward(ctx: Any, grad_out: Tensor) -> tuple[Tensor | None, ...]:
        inputs, needed = ctx.saved_tensors, ctx.needs_input_grad
        grad, images, levels, *rest = _arrays(grad_out.flatten(2), *inputs)
        taps, maps = rest[:6], rest[6:]
        grads = [torch.zeros_like(t) if need else None for t, need in zip(inputs, needed, strict=True)]
        grad_wy, grad_wx = grads[4], grads[7]
        for index, (level, grad_level) in enumerate(zip(maps, grads[8:], strict=True)):
            rois = np.flatnonzero(levels == index)
            if grad_level is not None:
                _feature_gradient(rois, images, *taps, grad, grad_level.numpy())
            if grad_wy is not None and grad_wx is not None:
                _weight_gradient(rois, images, *taps, level, grad, grad_wy.numpy(), grad_wx.numpy())
        return tuple(grads)
