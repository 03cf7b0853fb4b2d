"""Lining feature maps up with the image, whatever a model did to its input.

Terms:
    input: the image after resizing, without padding.
    stride: input pixels per cell. Cell (row, column) of an aligned map covers the input's pixels from
        (column, row) · stride up to (column + 1, row + 1) · stride.
"""

import math
from dataclasses import dataclass

import torch
import torch.nn.functional as F
from torch import Tensor

_POWERS_OF_TWO = tuple(2**exponent for exponent in range(11))


@dataclass(frozen=True)
class Placement:
    """Where an image lay in the tensor that the network was given, in that tensor's pixels.

    Attributes:
        input_wh: the image's size after resizing, which need not keep its shape.
        padded_wh: the whole tensor's size, if the image was padded.
        offset: the padding to the image's left and above it.
    """

    input_wh: tuple[int, int]
    padded_wh: tuple[int, int] | None = None
    offset: tuple[int, int] = (0, 0)

    @property
    def tensor_wh(self) -> tuple[int, int]:
        return self.padded_wh or self.input_wh

    def is_covered(self, feature_map: Tensor, stride: int) -> bool:
        """Whether a (1, C, H, W) map of this stride spans the tensor, to within less than a cell."""
        sides = zip(self.tensor_wh, feature_map.shape[:1:-1], strict=True)
        return all(abs(pixels / stride - cells) < 1 for pixels, cells in sides)

    def stride_of(self, feature_map: Tensor) -> int | None:
        """The map's stride: a power of two or else a patch's size. None if no stride fits."""
        measured = self.tensor_wh[0] / feature_map.shape[3]
        likely = sorted(_POWERS_OF_TWO, key=lambda stride: abs(math.log(stride / measured)))
        strides = (*likely, max(round(measured), 1))
        return next((stride for stride in strides if self.is_covered(feature_map, stride)), None)


def aligned_stride(stride: int) -> int:
    """The stride that `align` gives a map: the nearest power of two."""
    return 2 ** round(math.log2(stride))


def align(feature_map: Tensor, stride: int, placement: Placement) -> Tensor:
    """A (1, C, H, W) map as one that starts at the input's corner and just covers the input.

    Cells are copied where they lie on the new grid already, and interpolated otherwise.
    """
    new_stride, (left, top) = aligned_stride(stride), placement.offset
    columns, rows = (math.ceil(side / new_stride) for side in placement.input_wh)
    if new_stride == stride and left % stride == top % stride == 0:
        cropped = feature_map[:, :, top // stride :, left // stride :][:, :, :rows, :columns]
        if cropped.shape[2:] == (rows, columns):
            return cropped

    def centres(count: int, offset: int, old_count: int) -> Tensor:
        pixels = offset + (torch.arange(count, device=feature_map.device) + 0.5) * new_stride
        return 2 * pixels / (old_count * stride) - 1

    xs, ys = centres(columns, left, feature_map.shape[3]), centres(rows, top, feature_map.shape[2])
    grid = torch.stack(torch.meshgrid(xs, ys, indexing="xy"), -1)
    return F.grid_sample(feature_map, grid[None], padding_mode="border", align_corners=False)
