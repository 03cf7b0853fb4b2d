"""3×3 convolution by Winograd's minimal filtering (Lavin and Gray 2016), for float32 on the CPU.

A tile of m×m outputs costs (m + 2)² multiplications per channel pair in place of 9·m². With d a patch of the
input and g a filter, the tile is Aᵀ[(G g Gᵀ) ⊙ (Bᵀ d B)]A. Summed over channels, ⊙ is one batched matrix
product. The three transforms and their gradients are all sparse maps that act on y and then on x, so one
kernel runs them, on tensors laid out as (y in tile, x in tile, image, tile y, tile x, channel).
"""

from functools import lru_cache
from typing import Any, NamedTuple

import numpy as np
import torch
from numba import njit, prange, uint64
from torch import Tensor
from torch.autograd.function import once_differentiable

from softer_iou.ops.threads import ParallelKernel

Array = np.ndarray
_POINTS = {2: [0, 1, -1], 4: [0, 1, -1, 2, -2]}
_TAPS = 6  # no row or column of any transform has more entries


class _Map(NamedTuple):
    """A linear map along one axis: output o is the sum of `weights[o] * input[sources[o]]`."""

    sources: Array
    weights: Array
    tiles: int
    tile_size: int


def transform_filter(weight: Tensor, tile: int) -> Tensor:
    """G g Gᵀ for a (K, C, 3, 3) weight and output tiles of side 2 or 4; `conv3x3` takes the result."""
    maps = _maps("filter", 3, tile)
    transformed = _Transform.apply(weight.permute(0, 2, 3, 1)[None, None], maps, maps)
    return transformed.view((tile + 2) ** 2, *weight.shape[:2])


def conv3x3(x: Tensor, filters: Tensor, bias: Tensor | None = None) -> Tensor:
    """`F.conv2d(x, weight, bias, padding=1)` to about 1e-5 of the output's scale, in channels-last memory."""
    height, width = x.shape[2:]
    tile = round(len(filters) ** 0.5) - 2
    image = x.permute(0, 2, 3, 1)[None, None]
    tiles = _Transform.apply(image, _maps("input", height, tile), _maps("input", width, tile))
    products = _Product.apply(tiles.view(len(filters), -1, x.shape[1]), filters).view(*tiles.shape[:5], -1)
    out = _Transform.apply(products, _maps("output", height, tile), _maps("output", width, tile))
    if bias is not None:
        out += bias
    return out.view(out.shape[2:]).permute(0, 3, 1, 2)


@lru_cache(maxsize=1024)
def _maps(kind: str, length: int, tile: int) -> tuple[_Map, _Map]:
    """A transform along an axis of `length` pixels, and its transpose."""
    size, tiles = tile + 2, 1 if kind == "filter" else -(-length // tile)
    terms = {"filter": 3, "input": size, "output": tile}[kind]
    block = np.vstack([np.vander(_POINTS[tile], terms, increasing=True), np.eye(terms)[-1]])
    if kind == "input":  # G and A evaluate a polynomial at the points and at infinity; B interpolates
        block = np.linalg.inv(block).T.round(12)
    dense = np.zeros((tiles * size, tiles * tile + 2))
    for t in range(tiles):
        dense[t * size : (t + 1) * size, t * tile : t * tile + terms] = block
    dense = dense[:, int(kind == "input") :][:, :length]
    to_tiles, to_pixels = _Map(*_sparse(dense), tiles, size), _Map(*_sparse(dense.T), length, 1)
    return (to_pixels, to_tiles) if kind == "output" else (to_tiles, to_pixels)


def _sparse(dense: Array) -> tuple[Array, Array]:
    sources, weights = np.zeros((len(dense), _TAPS), np.int64), np.zeros((len(dense), _TAPS), np.float32)
    for row, entries in enumerate(dense):
        columns = np.flatnonzero(entries)
        sources[row] = np.resize(columns, _TAPS)  # spare taps weigh 0 and read memory that is cached anyway
        weights[row, : len(columns)] = entries[columns]
    return sources, weights


class _Product(torch.autograd.Function):
    """`tiles @ filters.mT`. Autograd's own gradient of the filters would be transposed, and need a copy."""

    @staticmethod
    def forward(ctx: Any, tiles: Tensor, filters: Tensor) -> Tensor:
        ctx.save_for_backward(tiles if filters.requires_grad else None, filters)
        return tiles @ filters.mT

    @staticmethod
    def backward(ctx: Any, grad: Tensor) -> tuple[Tensor | None, Tensor | None]:
        tiles, filters = ctx.saved_tensors
        return grad @ filters if ctx.needs_input_grad[0] else None, None if tiles is None else grad.mT @ tiles


class _Transform(torch.autograd.Function):
    @staticmethod
    def forward(ctx: Any, x: Tensor, ys: tuple[_Map, _Map], xs: tuple[_Map, _Map]) -> Tensor:
        ctx.transposes = ys[1], xs[1]
        return _apply(x, ys[0], xs[0])

    @staticmethod
    @once_differentiable
    def backward(ctx: Any, grad: Tensor) -> tuple[Tensor, None, None]:
        return _apply(grad, *ctx.transposes), None, None


def _apply(x: Tensor, ys: _Map, xs: _Map) -> Tensor:
    out = x.new_empty(ys.tile_size, xs.tile_size, x.shape[2], ys.tiles, xs.tiles, x.shape[5])
    _separable(x.detach().contiguous().numpy(), *ys[:2], *xs[:2], out.numpy())
    return out


@ParallelKernel
def _separable(x: Array, iy: Array, wy: Array, ix: Array, wx: Array, out: Array, threads: int) -> None:
    size, _, images, down, across, channels = x.shape
    out_size, _, _, out_down, out_across, _ = out.shape
    line, out_line = across * channels, out_across * channels
    plane, out_plane = images * down * line, images * out_down * out_line
    rows = iy % size * size * plane + iy // size * line
    columns = ix % size * line + ix // size * channels
    source, target, jobs = x.reshape(-1), out.reshape(-1), images * len(iy)
    for part in prange(threads):
        mixed = np.empty(size * line, np.float32)
        for job in range(jobs * part // threads, jobs * (part + 1) // threads):
            n, y = job // len(iy), job % len(iy)
            for b in range(size):
                _combine(mixed, b * line, source, b * plane + n * down * line, rows, wy, y, line)
            start = y % out_size * out_size * out_plane + (n * out_down + y // out_size) * out_line
            for b in range(out_size):
                for t in range(out_across):
                    at = start + b * out_plane + t * channels
                    _combine(target, at, mixed, 0, columns, wx, t * out_size + b, channels)


@njit(inline="always")
def _combine(
    target: Array, at: int, source: Array, base: int, offsets: Array, w: Array, o: int, n: int
) -> None:
    # Unsigned indices spare the check for negative ones, which would keep the loop from vectorising.
    a, b, c = uint64(base + offsets[o, 0]), uint64(base + offsets[o, 1]), uint64(base + offsets[o, 2])
    d, e, f = uint64(base + offsets[o, 3]), uint64(base + offsets[o, 4]), uint64(base + offsets[o, 5])
    wa, wb, wc, wd, we, wf = w[o, 0], w[o, 1], w[o, 2], w[o, 3], w[o, 4], w[o, 5]
    for i in range(uint64(n)):
        first = wa * source[a + i] + wb * source[b + i] + wc * source[c + i]
        target[uint64(at) + i] = first + wd * source[d + i] + we * source[e + i] + wf * source[f + i]
