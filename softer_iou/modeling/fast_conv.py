"""Faster layers for a built model. Its state dict keeps its names, shapes and meaning."""

from collections.abc import Callable
from typing import Any

import torch
import torch.nn.functional as F
from detectron2.layers import Conv2d, FrozenBatchNorm2d
from detectron2.modeling.backbone.resnet import BasicBlock, BasicStem, BottleneckBlock
from torch import Tensor, nn

from softer_iou.ops import onednn, winograd

_LARGE_PRODUCT = 2**21  # multiplications; below this, calling oneDNN costs more than it saves


class FastConv2d(nn.Module):
    """Detectron2's `Conv2d` with a frozen batch norm folded in, and Winograd's 3×3 where that pays.

    Where no gradient is wanted on a CPU, it keeps its weights in oneDNN's own layout.
    """

    def __init__(self, conv: Conv2d) -> None:
        super().__init__()
        self.weight, self.bias, self.norm, self.activation = (
            conv.weight,
            conv.bias,
            conv.norm,
            conv.activation,
        )
        self.geometry = conv.padding, conv.stride, conv.dilation, conv.groups
        plain_3x3 = conv.kernel_size == (3, 3) and self.geometry == ((1, 1), (1, 1), (1, 1), 1)
        self.suits_winograd = plain_3x3 and min(conv.in_channels, conv.out_channels) >= 32
        self._folds = self.norm is None or isinstance(self.norm, FrozenBatchNorm2d)
        self._prepared: dict[object, Any] = {}
        self._prepared_from: list[tuple[int, int]] = []

    def forward(self, x: Tensor, relu: bool = False, shortcut: Tensor | None = None) -> Tensor:
        """The layer's output, plus `shortcut`, and then through a ReLU if asked."""
        dtype, tile = onednn.compute_dtype(x), self._tile(x)
        learns = torch.is_grad_enabled() and self.weight.requires_grad
        flows = torch.is_grad_enabled() and any(t is not None and t.requires_grad for t in (x, shortcut))
        if dtype and self._folds and not (learns or flows):
            packed = self._kept((dtype, tile), lambda: self._pack(dtype, tile))
            if self.activation is None:
                return packed(x, relu, shortcut)
            x = packed(x)
        else:
            if learns:
                self._prepared.clear()  # fused optimizers change weights without counting a version
            weight, bias = self._filters(tile) if learns else self._kept(tile, lambda: self._filters(tile))
            padding, stride, *rest = self.geometry
            x = (
                winograd.conv3x3(x, weight, bias)
                if tile
                else F.conv2d(x, weight, bias, stride, padding, *rest)
            )
            x = x if self._folds else self.norm(x)
        x = x if self.activation is None else self.activation(x)
        x = x if shortcut is None else x + shortcut
        return F.relu_(x) if relu else x

    def _tile(self, x: Tensor) -> int:
        """The side of Winograd's tiles, or 0. Larger ones have larger filters, so need more pixels."""
        is_float32 = x.is_cpu and x.dtype == torch.float32 and not torch.is_autocast_enabled("cpu")
        pixels = x.numel() // x.shape[1] if self.suits_winograd and is_float32 else 0
        return 4 if pixels >= 400 else 2 if pixels >= 100 else 0

    def _kept(self, key: object, prepare: Callable[[], Any]) -> Any:
        """The result of `prepare`, kept for as long as nothing can have changed the weights."""
        tensors = self.weight, self.bias, *(self.norm._buffers.values() if self.norm else ())
        versions = [(t.data_ptr(), t._version) for t in tensors if t is not None]
        if versions != self._prepared_from:
            self._prepared, self._prepared_from = {}, versions
        if key not in self._prepared:
            self._prepared[key] = prepare()
        return self._prepared[key]

    def _pack(self, dtype: torch.dtype, tile: int) -> Callable[..., Tensor]:
        weight, bias = self._filters(0)
        if tile:
            return winograd.PackedConv3x3(weight, bias, tile)
        return onednn.PackedConv(
            weight.to(dtype), None if bias is None else bias.detach().to(dtype), self.geometry
        )

    def _filters(self, tile: int) -> tuple[Tensor, Tensor | None]:
        weight, bias, norm = self.weight, self.bias, self.norm
        if isinstance(norm, FrozenBatchNorm2d):
            scale = norm.weight * (norm.running_var + norm.eps).rsqrt()
            weight = weight * scale[:, None, None, None]
            bias = norm.bias + ((0 if bias is None else bias) - norm.running_mean) * scale
        return (winograd.transform_filter(weight, tile) if tile else weight), bias

    def __getstate__(self) -> dict[str, Any]:
        return vars(self) | {"_prepared": {}}  # oneDNN's layout cannot be copied


class FastLinear(nn.Linear):
    """A linear layer whose large float32 products on a CPU go through oneDNN."""

    def forward(self, x: Tensor) -> Tensor:
        if x.numel() * self.out_features < _LARGE_PRODUCT or onednn.compute_dtype(x) != torch.float32:
            return super().forward(x)
        out = onednn.Product.apply(x.flatten(0, -2), self.weight).unflatten(0, x.shape[:-1])
        return out if self.bias is None else out + self.bias


class FastStem(BasicStem):
    """This and the two blocks hand their ReLUs and shortcuts to the convolutions, which saves passes."""

    def forward(self, x: Tensor) -> Tensor:
        return F.max_pool2d(self.conv1(x, relu=True), kernel_size=3, stride=2, padding=1)


class FastBasicBlock(BasicBlock):
    def forward(self, x: Tensor) -> Tensor:
        shortcut = x if self.shortcut is None else self.shortcut(x)
        return self.conv2(self.conv1(x, relu=True), relu=True, shortcut=shortcut)


class FastBottleneckBlock(BottleneckBlock):
    def forward(self, x: Tensor) -> Tensor:
        shortcut = x if self.shortcut is None else self.shortcut(x)
        return self.conv3(self.conv2(self.conv1(x, relu=True), relu=True), relu=True, shortcut=shortcut)


_FASTER = {
    nn.Linear: FastLinear,
    BasicStem: FastStem,
    BasicBlock: FastBasicBlock,
    BottleneckBlock: FastBottleneckBlock,
}


def use_fast_convs(model: nn.Module) -> None:
    """Move `model` to channels-last memory, and swap its layers for those of this module."""
    model.to(memory_format=torch.channels_last)  # type: ignore[call-overload]
    swapped = {conv: FastConv2d(conv) for conv in model.modules() if type(conv) is Conv2d}
    for parent in list(model.modules()):
        parent.__class__ = _FASTER.get(type(parent), type(parent))
        for name, child in list(parent.named_children()):
            if child in swapped:
                setattr(parent, name, swapped[child])
        # FPN and some heads call their layers through plain lists.
        for value in vars(parent).values():
            if isinstance(value, list):
                value[:] = [swapped.get(item, item) if isinstance(item, Conv2d) else item for item in value]
