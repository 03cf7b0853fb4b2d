"""Deformable convolutions that train on any device. Detectron2's own need CUDA for that."""

import torch
from detectron2.layers import DeformConv, ModulatedDeformConv
from torch import Tensor, nn


class PortableDeformConv(nn.Module):
    """Either of Detectron2's deformable convolutions, with its tensors, on torchvision's float32 kernel."""

    def __init__(self, conv: DeformConv | ModulatedDeformConv) -> None:
        super().__init__()
        self.weight, self.bias, self.norm, self.activation = (
            conv.weight,
            conv.bias,
            conv.norm,
            conv.activation,
        )
        self.geometry = conv.stride, conv.padding, conv.dilation

    def forward(self, x: Tensor, offset: Tensor, mask: Tensor | None = None) -> Tensor:
        from torchvision.ops import deform_conv2d

        with torch.autocast(x.device.type, enabled=False):
            mask = None if mask is None else mask.float()
            x = deform_conv2d(x.float(), offset.float(), self.weight, self.bias, *self.geometry, mask)
        x = x if self.norm is None else self.norm(x)
        return x if self.activation is None else self.activation(x)


def use_portable_deformable_convs(model: nn.Module) -> None:
    """Swap each deformable convolution of `model` for a `PortableDeformConv`."""
    for name, module in list(model.named_modules()):
        if isinstance(module, DeformConv | ModulatedDeformConv):
            model.set_submodule(name, PortableDeformConv(module))
