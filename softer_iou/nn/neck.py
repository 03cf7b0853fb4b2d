"""From a frozen model's maps to the pyramid that the IoU branch pools from.

Shapes: a map is (1, C, H, W), and a reduced map (H, W, K) with K ≤ C. A map of stride s has ceil(height / s)
rows and ceil(width / s) columns.
"""

from collections.abc import Iterable, Sequence
from typing import Any

import torch
import torch.nn.functional as F
from torch import Tensor, nn

_CELLS_PER_SAMPLE = 2048  # of each map, for the principal components


class Reduction(nn.Module):
    """A fixed projection of a map's cells on their principal components, scaled to a mean variance of 1."""

    def __init__(self, channels: int, components: int) -> None:
        super().__init__()
        self.mean: Tensor
        self.basis: Tensor
        self.register_buffer("mean", torch.zeros(channels))
        self.register_buffer("basis", torch.zeros(components, channels))

    def fit(self, cells: Tensor) -> None:
        """Take the components of (n, C) cells."""
        self.mean.copy_(cells.mean(0))
        centred = cells - cells.mean(0)
        variances, vectors = torch.linalg.eigh((centred.T @ centred).double() / len(cells))
        kept = slice(-len(self.basis), None)
        spread = variances[kept].mean().clamp(min=0).sqrt()
        self.basis.copy_(vectors[:, kept].T / (spread if spread > 0 else 1))


class Neck(nn.Module):
    """A top-down sum of linear projections, with a level for each stride from the finest to the coarsest.

    It learns on reduced maps, which are small enough to store. As all of it is linear, `forward` folds the
    reduction into the projection, and so reads each map once.

    Args:
        strides, channels, components: of each map, its stride (a power of two), its channels, and how many
            principal components it is reduced to. Several maps may share a stride.
        out_channels: of each level.

    Attributes:
        level_strides: the stride of each level, by the level's name, finest first.
    """

    def __init__(
        self, *, strides: Sequence[int], channels: Sequence[int], components: Sequence[int], out_channels: int
    ) -> None:
        super().__init__()
        self.strides = list(strides)
        self.reductions: Any = nn.ModuleList(map(Reduction, channels, components))
        self.laterals: Any = nn.ModuleList(nn.Linear(count, out_channels, bias=False) for count in components)
        levels = range(min(strides).bit_length() - 1, max(strides).bit_length())
        self.level_strides = {f"p{level}": 2**level for level in levels}

    def fit_reductions(self, samples: Iterable[Sequence[Tensor]]) -> None:
        """Fix the reductions, from the maps of some images."""
        generator, cells = torch.Generator().manual_seed(0), []
        for maps in samples:
            flat = [each[0].flatten(1).T for each in maps]
            rows = [torch.randperm(len(each), generator=generator)[:_CELLS_PER_SAMPLE] for each in flat]
            cells.append([each[chosen].cpu() for each, chosen in zip(flat, rows, strict=True)])
        for reduction, parts in zip(self.reductions, zip(*cells, strict=True), strict=True):
            reduction.fit(torch.cat(parts))

    def reduce(self, maps: Sequence[Tensor]) -> list[Tensor]:
        """One image's reduced maps."""
        pairs = zip(maps, self.reductions, strict=True)
        return [_project(each, reduction.basis, reduction.mean) for each, reduction in pairs]

    def from_reduced(self, reduced: Sequence[Tensor]) -> dict[str, Tensor]:
        """The pyramid of one image, from its reduced maps."""
        return self._sum([lateral(each) for each, lateral in zip(reduced, self.laterals, strict=True)])

    def forward(self, maps: Sequence[Tensor]) -> dict[str, Tensor]:
        """The pyramid of one image, from its maps: `from_reduced(reduce(maps))`, with less work."""
        return self._sum(
            [
                _project(each, lateral.weight @ reduction.basis, reduction.mean)
                for each, lateral, reduction in zip(maps, self.laterals, self.reductions, strict=True)
            ]
        )

    def _sum(self, projected: Sequence[Tensor]) -> dict[str, Tensor]:
        rows, columns = projected[self.strides.index(min(self.strides))].shape[:2]
        pyramid: dict[str, Tensor] = {}
        above = None
        for name, stride in reversed(self.level_strides.items()):
            pairs = zip(projected, self.strides, strict=True)
            terms = [each[None].permute(0, 3, 1, 2) for each, own in pairs if own == stride]
            if above is not None:
                factor = stride // min(self.strides)
                doubled = F.interpolate(above, scale_factor=2, mode="bilinear")
                terms.append(doubled[:, :, : -(-rows // factor), : -(-columns // factor)])
            above = pyramid[name] = sum(terms[1:], terms[0])
        return pyramid


def _project(feature_map: Tensor, weight: Tensor, mean: Tensor) -> Tensor:
    """(H, W, K): `weight`, of shape (K, C), times each cell's difference from `mean`."""
    cells = feature_map[0].flatten(1).T
    return torch.addmm(-weight @ mean, cells, weight.T).unflatten(0, feature_map.shape[2:])
