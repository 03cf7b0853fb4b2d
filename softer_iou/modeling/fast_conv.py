"""Faster convolutions for a built model. Its state dict keeps its names, shapes and meaning."""

import torch
import torch.nn.functional as F
from detectron2.layers import Conv2d, FrozenBatchNorm2d
from torch import Tensor, nn

from softer_iou.ops import winograd


class FastConv2d(nn.Module):
    """Detectron2's `Conv2d` with a frozen batch norm folded in, and Winograd's 3×3 where that pays."""

    def __init__(self, conv: Conv2d) -> None:
        super().__init__()
        self.weight, self.bias, self.norm, self.activation = (
            conv.weight,
            conv.bias,
            conv.norm,
            conv.activation,
        )
        self.geometry = conv.stride, conv.padding, conv.dilation, conv.groups
        plain_3x3 = conv.kernel_size == (3, 3) and self.geometry == ((1, 1), (1, 1), (1, 1), 1)
        self.suits_winograd = plain_3x3 and min(conv.in_channels, conv.out_channels) >= 32
        self._prepared: dict[int, tuple[Tensor, Tensor | None]] = {}
        self._prepared_from: list[tuple[int, int]] = []

    def forward(self, x: Tensor) -> Tensor:
        tile = 0
        if (
            self.suits_winograd
            and x.is_cpu
            and x.dtype == torch.float32
            and not torch.is_autocast_enabled("cpu")
        ):
            pixels = (
                x.numel() // x.shape[1]
            )  # larger tiles have larger filters, which need more pixels to pay
            tile = 4 if pixels >= 1000 else 2 if pixels >= 100 else 0
        weight, bias = self._filters(tile)
        x = winograd.conv3x3(x, weight, bias) if tile else F.conv2d(x, weight, bias, *self.geometry)
        if self.norm is not None and not isinstance(self.norm, FrozenBatchNorm2d):
            x = self.norm(x)
        return x if self.activation is None else self.activation(x)

    def _filters(self, tile: int) -> tuple[Tensor, Tensor | None]:
        """The folded and transformed weight and bias, kept for as long as nothing can have changed them."""
        if self.weight.requires_grad and torch.is_grad_enabled():
            self._prepared.clear()  # fused optimizers change weights without counting a version
            return self._prepare(tile)
        versions = [(t.data_ptr(), t._version) for t in (*self.parameters(), *self.buffers())]
        if versions != self._prepared_from:
            self._prepared, self._prepared_from = {}, versions
        if tile not in self._prepared:
            self._prepared[tile] = self._prepare(tile)
        return self._prepared[tile]

    def _prepare(self, tile: int) -> tuple[Tensor, Tensor | None]:
        weight, bias, norm = self.weight, self.bias, self.norm
        if isinstance(norm, FrozenBatchNorm2d):
            scale = norm.weight * (norm.running_var + norm.eps).rsqrt()
            weight = weight * scale[:, None, None, None]
            bias = norm.bias + ((0 if bias is None else bias) - norm.running_mean) * scale
        return (winograd.transform_filter(weight, tile) if tile else weight), bias


def use_fast_convs(model: nn.Module) -> None:
    """Move `model` to channels-last memory and swap its Detectron2 convolutions for `FastConv2d`."""
    model.to(memory_format=torch.channels_last)  # type: ignore[call-overload]
    swapped = {conv: FastConv2d(conv) for conv in model.modules() if type(conv) is Conv2d}
    for parent in list(model.modules()):
        for name, child in list(parent.named_children()):
            if child in swapped:
                setattr(parent, name, swapped[child])
        # FPN and some heads call their layers through plain lists.
        for value in vars(parent).values():
            if isinstance(value, list):
                value[:] = [swapped.get(item, item) if isinstance(item, Conv2d) else item for item in value]
