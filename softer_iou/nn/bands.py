"""What the band head reads: a fine map of the image, and a band of it across each edge of a box.

A *band* lies along one edge and reaches to both sides of it. Its *lines* run parallel to the edge, the
outermost first. Shapes: N boxes, L lines a band, K cells a line, and F channels of the fine map.
"""

from collections.abc import Mapping

import torch
import torch.nn.functional as F
from torch import Tensor, nn

from softer_iou.nn.iou_heads import normalized
from softer_iou.nn.pooler import PyramidPooler
from softer_iou.ops.geometry import sides
from softer_iou.ops.host import constant

LINES, CELLS, FINE_CHANNELS = 12, 6, 32
REACH = 2.5  # from the edge to either side of its band, in corner deltas
_ACROSS, _ALONG = REACH / 10, 0.05  # how far a band passes its edge and its corners, as a share of the side


class FineMap(nn.Module):
    """Merges a pyramid, coarsest level first, into one thin map at the finest stride.

    It runs once an image, so its convolutions cost the same for any number of boxes.

    Args:
        channels: of each level by its name, finest first. Each level's stride is twice the one before.
        scale: cells of the finest level per pixel.
    """

    def __init__(self, channels: Mapping[str, int], scale: float, pooler_type: str) -> None:
        super().__init__()
        self.in_features = list(channels)
        self.laterals = nn.ModuleList(nn.Linear(count, FINE_CHANNELS) for count in channels.values())
        self.convs = nn.ModuleList(nn.Conv2d(FINE_CHANNELS, FINE_CHANNELS, 3, padding=1) for _ in channels)
        self.out_features = [f"fine{level}" for level in range(len(channels))]
        self.pooler = PyramidPooler(LINES, [scale / 2**level for level in range(len(channels))], pooler_type)

    def forward(self, features: Mapping[str, Tensor]) -> Mapping[str, Tensor]:
        """`features` with the fine map, and its halvings for large boxes, unless they have these already."""
        if self.out_features[0] in features:
            return features
        merged = None
        for name, lateral, conv in reversed(
            list(zip(self.in_features, self.laterals, self.convs, strict=True))
        ):
            x = normalized(lateral(features[name].permute(0, 2, 3, 1)), FINE_CHANNELS).permute(0, 3, 1, 2)
            if merged is not None:
                x = (
                    x
                    + F.interpolate(merged, scale_factor=2.0, mode="bilinear")[
                        :, :, : x.shape[2], : x.shape[3]
                    ]
                )
            merged = x = x + conv(F.relu(x))
        maps = [x.float()]
        while len(maps) < len(self.out_features):
            maps.append(F.avg_pool2d(F.pad(maps[-1], (0, 1, 0, 1)), 2))
        return {**features, **dict(zip(self.out_features, maps, strict=True))}

    def pool_bands(
        self, features: Mapping[str, Tensor], boxes: Tensor, images: Tensor, levels: Tensor
    ) -> Tensor:
        """(4, N, L, K, F): the bands of x1, y1, x2 and y2, from these levels of what `forward` gave."""
        maps, size = [features[name] for name in self.out_features], sides(boxes).clamp(min=1)
        images, levels = images.repeat(2), levels.repeat(2)

        def pool(edges: list[list[int]], x: float, y: float, grid: tuple[int, int]) -> tuple[Tensor, ...]:
            reach = size * constant((-x, -y, x, y), boxes)
            regions = torch.cat([torch.stack([boxes[:, i] for i in edge], 1) + reach for edge in edges])
            pooled = self.pooler.pool(maps, regions, images, levels, grid)
            return pooled.view(2, boxes.shape[0], FINE_CHANNELS, *grid).unbind()

        left, right = pool([[0, 1, 0, 3], [2, 1, 2, 3]], _ACROSS, _ALONG, (CELLS, LINES))
        top, bottom = pool([[0, 1, 2, 1], [0, 3, 2, 3]], _ALONG, _ACROSS, (LINES, CELLS))
        bands = left.transpose(2, 3), top, right.transpose(2, 3).flip(2), bottom.flip(2)
        return torch.stack([band.permute(0, 2, 3, 1) for band in bands])
