"""Matrix products and convolutions through oneDNN, the library behind torch's CPU convolutions.

Torch sends float32 matrix products and 1×1 convolutions to its BLAS, which on AMD's processors takes up to
three times as long. It also lays a convolution's weights out anew in every call. These are the operators that
`torch.compile` uses to avoid both.
"""

import platform
from typing import Any

import torch
from torch import Tensor

Geometry = tuple[tuple[int, ...], tuple[int, ...], tuple[int, ...], int]  # padding, stride, dilation, groups

_IS_BUILT_IN = platform.machine().lower() in ("x86_64", "amd64") and torch.backends.mkldnn.is_available()
_POINTWISE: Geometry = ((0, 0), (1, 1), (1, 1), 1)


def compute_dtype(x: Tensor) -> torch.dtype | None:
    """The type in which oneDNN would compute on `x` under the current autocast; None where it cannot."""
    if not (_IS_BUILT_IN and x.is_cpu and x.numel()):
        return None
    dtype = torch.get_autocast_dtype("cpu") if torch.is_autocast_enabled("cpu") else x.dtype
    is_native = dtype == torch.float32 or (dtype == torch.bfloat16 and torch.cpu._is_avx512_bf16_supported())
    return dtype if is_native else None


class PackedConv:
    """A convolution with fixed weights and no gradient.

    oneDNN chooses the weights' layout by the input's shape, and converting one of its layouts to another in
    each call can take fifty times as long as the convolution. So each layout is made once, and kept.
    """

    def __init__(self, weight: Tensor, bias: Tensor | None, geometry: Geometry = _POINTWISE) -> None:
        self._weight, self._bias, self._geometry = weight.detach(), bias, geometry
        self._by_layout: dict[bytes, Tensor] = {}
        self._by_shape: dict[torch.Size, Tensor] = {}

    def __call__(self, x: Tensor, relu: bool = False, shortcut: Tensor | None = None) -> Tensor:
        """The output in channels-last memory, plus `shortcut`, and then through a ReLU if asked."""
        operators = torch.ops.mkldnn
        x = x.to(self._weight.dtype).contiguous(memory_format=torch.channels_last)
        if (weight := self._by_shape.get(x.shape)) is None:
            weight = operators._reorder_convolution_weight(self._weight, *self._geometry, x.shape)
            layout = operators._get_mkldnn_serialized_md(weight).numpy().tobytes()
            weight = self._by_shape[x.shape] = self._by_layout.setdefault(layout, weight)
        after = "relu" if relu and shortcut is None else "none"
        out = operators._convolution_pointwise(x, weight, self._bias, *self._geometry, after, [], "")
        if shortcut is not None:  # oneDNN can add it too, but on Intel's processors that is far slower
            out += shortcut
            return out.relu_() if relu else out
        return out


class Product(torch.autograd.Function):
    """`x @ weight.T` for float32 matrices (n, inputs) and (outputs, inputs), with its gradients."""

    @staticmethod
    def forward(ctx: Any, x: Tensor, weight: Tensor) -> Tensor:
        ctx.save_for_backward(x if weight.requires_grad else None, weight)
        return product(x, weight)

    @staticmethod
    def backward(ctx: Any, grad: Tensor) -> tuple[Tensor | None, Tensor | None]:
        x, weight = ctx.saved_tensors
        grad_x = product(grad, weight.T) if ctx.needs_input_grad[0] else None
        return grad_x, None if x is None else product(grad.T, x.T)


def product(x: Tensor, weight: Tensor) -> Tensor:
    """`x @ weight.T`, without a gradient."""
    if compute_dtype(x) != torch.float32:
        return x @ weight.T
    return torch.ops.mkldnn._linear_pointwise(x.detach(), weight.detach(), None, "none", [], "")
