"""Precise RoI pooling's weighted sums on the CPU, without the index lists that plain torch needs."""

from typing import Any, NamedTuple

import numpy as np
import torch
from numba import njit, prange
from torch import Tensor
from torch.autograd.function import once_differentiable

from softer_iou.ops.threads import match_torch_threads

Array = np.ndarray
_kernel = njit(cache=True, parallel=True, fastmath={"contract", "reassoc"}, error_model="numpy")


class Taps(NamedTuple):
    """Along one axis, bin p of RoI r weighs cell `first[r, p] + k` by `weights[r, p, k]`, for k < count."""

    first: Tensor
    count: Tensor
    weights: Tensor


@_kernel
def _forward(
    rois: Array, images: Array, y0: Array, ny: Array, wy: Array, x0: Array, nx: Array, wx: Array,
    level: Array, out: Array,
) -> None:  # fmt: skip
    channels, bins_y, bins_x = level.shape[3], y0.shape[1], x0.shape[1]
    for n in prange(len(rois)):
        r = rois[n]
        sums = np.zeros((bins_y * bins_x, channels), level.dtype)
        for p in range(bins_y):
            for j in range(ny[r, p]):
                row = level[images[r], y0[r, p] + j]
                for q in range(bins_x):
                    total = sums[p * bins_x + q]
                    for i in range(nx[r, q]):
                        weight, cell = wy[r, p, j] * wx[r, q, i], row[x0[r, q] + i]
                        for c in range(channels):
                            total[c] += weight * cell[c]
        _transpose(sums, out[r])


@_kernel
def _feature_gradient(
    rois: Array, images: Array, y0: Array, ny: Array, wy: Array, x0: Array, nx: Array, wx: Array,
    grad: Array, grad_level: Array, threads: int,
) -> None:  # fmt: skip
    channels, bins_y, bins_x = grad_level.shape[3], y0.shape[1], x0.shape[1]
    for part in prange(threads):  # RoIs overlap, so each thread takes its own channels
        low, high = channels * part // threads, channels * (part + 1) // threads
        by_bin = np.empty((bins_y * bins_x, high - low), grad.dtype)
        for r in rois:
            _transpose(grad[r, low:high], by_bin)
            for p in range(bins_y):
                for j in range(ny[r, p]):
                    row = grad_level[images[r], y0[r, p] + j]
                    for q in range(bins_x):
                        source = by_bin[p * bins_x + q]
                        for i in range(nx[r, q]):
                            weight, cell = wy[r, p, j] * wx[r, q, i], row[x0[r, q] + i, low:high]
                            for c in range(len(cell)):
                                cell[c] += weight * source[c]


@_kernel
def _weight_gradient(
    rois: Array, images: Array, y0: Array, ny: Array, wy: Array, x0: Array, nx: Array, wx: Array,
    level: Array, grad: Array, grad_wy: Array, grad_wx: Array,
) -> None:  # fmt: skip
    channels, bins_y, bins_x = level.shape[3], y0.shape[1], x0.shape[1]
    for n in prange(len(rois)):
        r = rois[n]
        by_bin = np.empty((bins_y * bins_x, channels), grad.dtype)
        _transpose(grad[r], by_bin)
        for p in range(bins_y):
            for j in range(ny[r, p]):
                row = level[images[r], y0[r, p] + j]
                for q in range(bins_x):
                    source = by_bin[p * bins_x + q]
                    for i in range(nx[r, q]):
                        dot, cell = level.dtype.type(0), row[x0[r, q] + i]
                        for c in range(channels):
                            dot += source[c] * cell[c]
                        grad_wy[r, p, j] += dot * wx[r, q, i]
                        grad_wx[r, q, i] += dot * wy[r, p, j]


@njit(cache=True)
def _transpose(source: Array, target: Array) -> None:
    for i in range(target.shape[0]):
        for j in range(target.shape[1]):
            target[i, j] = source[j, i]


def _arrays(*tensors: Tensor) -> list[Array]:
    return [tensor.detach().contiguous().numpy() for tensor in tensors]


class CpuContraction(torch.autograd.Function):
    """`pooling.contract` for CPU tensors: `apply(images, levels, *y_taps, *x_taps, *maps)`."""

    @staticmethod
    def forward(ctx: Any, *inputs: Tensor) -> Tensor:
        ctx.save_for_backward(*inputs)
        images, levels, *rest = _arrays(*inputs)
        taps, maps = rest[:6], rest[6:]
        out = inputs[-1].new_empty(len(images), maps[0].shape[3], taps[0].shape[1], taps[3].shape[1])
        match_torch_threads()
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
        threads = match_torch_threads()
        for index, (level, grad_level) in enumerate(zip(maps, grads[8:], strict=True)):
            rois = np.flatnonzero(levels == index)
            if grad_level is not None:
                _feature_gradient(rois, images, *taps, grad, grad_level.numpy(), threads)
            if grad_wy is not None and grad_wx is not None:
                _weight_gradient(rois, images, *taps, level, grad, grad_wy.numpy(), grad_wx.numpy())
        return tuple(grads)
