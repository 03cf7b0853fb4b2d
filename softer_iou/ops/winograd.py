"""3×3 convolution by Winograd's minimal filtering (Lavin and Gray 2016), for float32 on the CPU.

A tile of m×m outputs costs (m + 2)² multiplications per channel pair in place of 9·m². With d a patch of the
input and g a filter, the tile is Aᵀ[(G g Gᵀ) ⊙ (Bᵀ d B)]A. Summed over channels, ⊙ is one batched matrix
product. The three transforms and their gradients are all sparse maps that act on y and then on x, so one
kernel runs them, on tensors of shape (image, tile y, tile x, y in tile, x in tile, channel). To it, an image
is a grid of 1×1 tiles.
"""

from functools import lru_cache
from typing import Any, NamedTuple, cast

import numpy as np
import torch
from numba import njit, prange, uint64
from torch import Tensor
from torch.autograd.function import once_differentiable

from softer_iou.ops.onednn import PackedConv
from softer_iou.ops.threads import ParallelKernel

Array = np.ndarray
_POINTS = {2: [0, 1, -1], 4: [0, 1, -1, 2, -2]}
_TILES_AT_ONCE = 192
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
    transformed = _Transform.apply(_as_tiles(weight), maps, maps)
    return transformed.permute(3, 4, 1, 2, 0, 5).view((tile + 2) ** 2, *weight.shape[:2])


def conv3x3(x: Tensor, filters: Tensor, bias: Tensor | None = None) -> Tensor:
    """`F.conv2d(x, weight, bias, padding=1)` to about 1e-5 of the output's scale, in channels-last memory."""
    tile = round(len(filters) ** 0.5) - 2
    tiles = _Transform.apply(_as_tiles(x), *(_maps("input", side, tile) for side in x.shape[2:]))
    products = tiles.permute(3, 4, 0, 1, 2, 5).view(len(filters), -1, x.shape[1]) @ filters.mT
    products = products.view(*tiles.shape[3:5], *tiles.shape[:3], -1).permute(2, 3, 4, 0, 1, 5)
    out = _Transform.apply(products, *(_maps("output", side, tile) for side in x.shape[2:]))
    out = out[:, :, :, 0, 0].permute(0, 3, 1, 2)
    return out if bias is None else out + bias[:, None, None]


class PackedConv3x3:
    """`conv3x3` with fixed weights and no gradient, called as a `PackedConv` is.

    The products are one grouped 1×1 convolution, and a large image goes through in strips that stay in cache.
    """

    def __init__(self, weight: Tensor, bias: Tensor | None, tile: int) -> None:
        filters, self._tile = transform_filter(weight.detach(), tile), tile
        biases = filters.new_zeros(tile + 2, tile + 2, len(weight))
        if bias is not None:
            biases[1, 1] = bias.detach()  # the product at the point 1 adds to every output of its tile
        geometry = (0, 0), (1, 1), (1, 1), len(filters)
        self._multiply = PackedConv(filters.flatten(0, 1)[..., None, None], biases.flatten(), geometry)

    def __call__(self, x: Tensor, relu: bool = False, shortcut: Tensor | None = None) -> Tensor:
        (images, _, height, width), tile, size = x.shape, self._tile, self._tile + 2
        ys, xs, out_ys, out_xs = (
            _maps(kind, side, tile)[0] for kind in ("input", "output") for side in (height, width)
        )
        pixels, out = _as_tiles(x.contiguous(memory_format=torch.channels_last)), None
        strips = -(-images * ys.tiles * xs.tiles // _TILES_AT_ONCE)
        step = -(-ys.tiles // strips)
        for first in range(0, ys.tiles, step):
            count = min(step, ys.tiles - first)
            rows, out_rows = (
                slice(first * size, (first + count) * size),
                slice(first * tile, (first + count) * tile),
            )
            tiles = _apply(pixels, _Map(ys.sources[rows], ys.weights[rows], count, size), xs)
            products = self._multiply(tiles.flatten(3).permute(0, 3, 1, 2))
            products = products.permute(0, 2, 3, 1).unflatten(3, (size, size, -1))
            out = x.new_empty(images, height, width, 1, 1, products.shape[5]) if out is None else out
            strip = _Map(out_ys.sources[out_rows] - first * size, out_ys.weights[out_rows], 0, 1)
            _apply(products, strip, out_xs, out[:, out_rows])
        out = cast(Tensor, out)[:, :, :, 0, 0].permute(0, 3, 1, 2)
        if shortcut is not None:
            out += shortcut
        return out.relu_() if relu else out


def _as_tiles(x: Tensor) -> Tensor:
    return x.permute(0, 2, 3, 1)[:, :, :, None, None]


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


class _Transform(torch.autograd.Function):
    @staticmethod
    def forward(ctx: Any, x: Tensor, ys: tuple[_Map, _Map], xs: tuple[_Map, _Map]) -> Tensor:
        ctx.transposes = ys[1], xs[1]
        return _apply(x, ys[0], xs[0], _by_place(x, ys[0], xs[0]))

    @staticmethod
    @once_differentiable
    def backward(ctx: Any, grad: Tensor) -> tuple[Tensor, None, None]:
        ys, xs = ctx.transposes
        return _apply(grad, ys, xs, _by_place(grad, ys, xs)), None, None


def _by_place(x: Tensor, ys: _Map, xs: _Map) -> Tensor:
    """Room for the maps' result, in which each place of a tile is one matrix of tiles by channels."""
    return x.new_empty(ys.tile_size, xs.tile_size, len(x), ys.tiles, xs.tiles, x.shape[5]).permute(
        2, 3, 4, 0, 1, 5
    )


def _apply(x: Tensor, ys: _Map, xs: _Map, out: Tensor | None = None) -> Tensor:
    x = x.detach() if x.stride(5) == 1 else x.detach().contiguous()
    if out is None:
        out = x.new_empty(len(x), ys.tiles, xs.tiles, ys.tile_size, xs.tile_size, x.shape[5])
    _separable(*_memory(x), *ys[:2], *xs[:2], *_memory(out))
    return out


def _memory(x: Tensor) -> tuple[Array, tuple[int, ...], tuple[int, ...]]:
    """The run of memory that `x` spans, its shape, and its strides."""
    span = 1 + sum((length - 1) * stride for length, stride in zip(x.shape, x.stride(), strict=True))
    return x.as_strided((span,), (1,)).numpy(), tuple(x.shape), x.stride()


@ParallelKernel
def _separable(
    source: Array, shape: Any, steps: Any, iy: Array, wy: Array, ix: Array, wx: Array,
    target: Array, out_shape: Any, out_steps: Any, threads: int,
) -> None:  # fmt: skip
    images, _, across, size, _, channels = shape
    out_size = out_shape[3]
    rows = iy // size * steps[1] + iy % size * steps[3]
    columns = (ix % size * across + ix // size) * channels
    together = across if steps[2] == channels else 1  # tiles whose channels follow each other in memory
    jobs = images * len(iy)
    for part in prange(threads):
        mixed = np.empty(size * across * channels, np.float32)
        for job in range(jobs * part // threads, jobs * (part + 1) // threads):
            n, y = job // len(iy), job % len(iy)
            for t in range(0, across, together):
                for b in range(size):
                    base = n * steps[0] + t * steps[2] + b * steps[4]
                    _combine(
                        mixed, (b * across + t) * channels, source, base, rows, wy, y, together * channels
                    )
            start = n * out_steps[0] + y // out_size * out_steps[1] + y % out_size * out_steps[3]
            for t in range(out_shape[2]):
                for b in range(out_size):
                    at = start + t * out_steps[2] + b * out_steps[4]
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
