"""`ops.prroi_pool` beside torchvision's `roi_align`, on generated maps and boxes."""

from collections.abc import Callable

import torch
from timing import best_time, markdown_table, milliseconds
from torchvision.ops import roi_align

from softer_iou.ops import prroi_pool

# RoIs, channels, the map's height and width, and the range of a box's side in cells (FPN gives 7 to 28).
CASES = [
    (20, 256, 50, 76, 7, 28),
    (300, 128, 40, 56, 4, 14),
    (1000, 256, 50, 76, 7, 28),
    (1000, 256, 200, 304, 3, 28),
    (4000, 64, 100, 152, 7, 60),
]


def _times(pool: Callable[..., torch.Tensor], features: torch.Tensor, rois: torch.Tensor) -> list[float]:
    grad = torch.ones_like(pool(features, rois, 7, aligned=True))

    def once(features: torch.Tensor) -> None:
        pooled = pool(features, rois, 7, aligned=True)
        if features.requires_grad:
            torch.autograd.grad(pooled, features, grad)
        if features.is_cuda:
            torch.cuda.synchronize()

    tracked = features.clone().requires_grad_()
    return [best_time(lambda x=x: once(x), 0.2, min_runs=2) for x in (features, tracked)]


def run(device: str = "cpu") -> str:
    """A Markdown table. Each operator gets the map in the memory layout that suits it."""
    torch.manual_seed(0)
    rows = []
    for count, channels, height, width, least, most in CASES:
        features, size = (
            torch.randn(1, channels, height, width),
            least + torch.rand(count, 2) * (most - least),
        )
        corner = 1 + torch.rand(count, 2) * (torch.tensor([width, height]) - size - 2)
        features, rois = (
            features.to(device),
            torch.cat([torch.zeros(count, 1), corner, corner + size], 1).to(device),
        )
        dense = roi_align(features, rois[:4], 7, sampling_ratio=64, aligned=True)
        torch.testing.assert_close(prroi_pool(features, rois[:4], 7), dense, atol=5e-3, rtol=0)
        ours = _times(prroi_pool, features.contiguous(memory_format=torch.channels_last), rois)
        row = [f"{count:,} RoIs, {channels}×{height}×{width}"]
        for mine, theirs in zip(ours, _times(roi_align, features, rois), strict=True):
            row += [milliseconds(mine), milliseconds(theirs), f"**{theirs / mine:.1f}×**"]
        rows.append(row)
    header = ["Input", "Forward, ms", "`roi_align`", "Ratio", "With backward, ms", "`roi_align`", "Ratio"]
    return markdown_table(header, rows)


if __name__ == "__main__":
    print(run())
