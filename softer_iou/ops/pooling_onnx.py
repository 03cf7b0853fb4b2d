"""Precise RoI pooling's weighted sums in a form that exports to ONNX for any size of map."""

from collections.abc import Sequence

import torch
from torch import Tensor

from softer_iou.ops.pooling_cpu import Taps


def contract_by_roi(levels: Tensor, ys: Taps, xs: Taps, maps: Sequence[Tensor]) -> Tensor:
    """`pooling.contract` for maps of one image. ONNX has no ragged sum, so this is a loop over the RoIs."""
    loop = torch.jit.script(_pool_windows)
    by_level = [(levels == index).nonzero()[:, 0] for index in range(len(maps))]
    (wy, top, bottom), (wx, left, right) = _windows(ys), _windows(xs)
    parts = [
        loop(level[0], wy[rois], wx[rois], top[rois], bottom[rois], left[rois], right[rois])
        for level, rois in zip(maps, by_level, strict=True)
    ]
    return torch.cat(parts)[torch.cat(by_level).argsort()].permute(0, 3, 1, 2)


def _windows(taps: Taps) -> tuple[Tensor, Tensor, Tensor]:
    """Each RoI's weights as a dense (bins, cells) matrix over the window of cells that it touches."""
    start, end = taps.first[:, 0], taps.first[:, -1] + taps.length[:, -1]
    widest = torch.cat([end - start, start.new_ones(1)]).max()
    tap = torch.arange(widest) - (taps.first - start[:, None])[..., None]  # type: ignore[call-overload]
    inside = (tap >= 0) & (tap < taps.length[..., None])
    return taps.weights.gather(2, tap * inside) * inside, start, end


def _pool_windows(
    level: Tensor, wy: Tensor, wx: Tensor, top: Tensor, bottom: Tensor, left: Tensor, right: Tensor
) -> Tensor:
    pooled = [torch.zeros(0, wy.size(1), wx.size(1), level.size(2))]
    for r in range(top.size(0)):
        window = level[top[r] : bottom[r], left[r] : right[r]]
        rows = wy[r, :, : window.size(0)] @ window.flatten(1)
        pooled.append(wx[r, :, : window.size(1)] @ rows.view(1, wy.size(1), -1, level.size(2)))
    return torch.cat(pooled)
