"""Muon (Jordan et al. 2024): momentum whose update of a weight matrix is made orthogonal.

Rare directions then move as fast as common ones, so a small head learns more from a short schedule.
"""

from collections.abc import Iterable, Mapping
from typing import Any

import torch
from torch import Tensor, nn

from softer_iou.training.hardware import choose_dtype

_SMALLEST_SIDE = 32  # thinner matrices are input and output layers, which AdamW suits better
_MOMENTUM = 0.92
_ADAMW_SIZE = 0.2  # the root mean square of AdamW's update, which this one matches to share its rate
_NEWTON_SCHULZ = (3.4445, -4.775, 2.0315)
_ITERATIONS = 5


def hidden_matrices(module: nn.Module) -> list[nn.Parameter]:
    """The parameters of `module` that Muon suits: not its biases, embeddings or thin layers."""
    embeddings = {layer.weight for layer in module.modules() if isinstance(layer, nn.Embedding)}
    matrices = (p for p in module.parameters() if p.ndim >= 2 and p not in embeddings)
    return [p for p in matrices if min(p.flatten(1).shape) >= _SMALLEST_SIDE]


def orthogonalize(matrix: Tensor) -> Tensor:
    """The matrix with the same singular vectors, and singular values of about 1 except the tiniest."""
    if matrix.shape[0] > matrix.shape[1]:
        return orthogonalize(matrix.T).T
    x, (a, b, c) = matrix / matrix.norm().clamp(min=1e-7), _NEWTON_SCHULZ
    for _ in range(_ITERATIONS):
        gram = x @ x.T
        x = torch.addmm(x, torch.addmm(gram, gram, gram, beta=b, alpha=c), x, beta=a)
    return x


class Muon(torch.optim.AdamW):
    """Muon for `matrices`, and AdamW for the other parameters, each at its group's rate and weight decay."""

    def __init__(self, groups: Iterable[Mapping[str, Any]], matrices: Iterable[nn.Parameter]) -> None:
        super().__init__([dict(group) for group in groups], fused=True)
        self._matrices = set(matrices)
        self._step_supports_amp_scaling = False  # so a `GradScaler` does not call `step` after an overflow

    @torch.no_grad()
    def step(self) -> None:  # type: ignore[override]
        """Update every parameter that has a gradient. The gradients of `matrices` are used up."""
        for group in self.param_groups:
            for parameter in group["params"]:
                if parameter in self._matrices and parameter.grad is not None:
                    self._update(parameter, parameter.grad, group["lr"], group["weight_decay"])
                    parameter.grad = None  # so that AdamW passes over it
        super().step()

    def _update(self, parameter: Tensor, gradient: Tensor, rate: float, weight_decay: float) -> None:
        state = self.state[parameter]
        if not state:
            state["momentum"] = torch.zeros_like(parameter)
        momentum = state["momentum"].lerp_(gradient, 1 - _MOMENTUM)
        dtype = choose_dtype("auto", parameter.device)  # bfloat16 is precise enough here
        update = orthogonalize(gradient.lerp(momentum, _MOMENTUM).flatten(1).to(dtype))
        size = _ADAMW_SIZE * max(update.shape) ** 0.5
        parameter.mul_(1 - rate * weight_decay).sub_(update.reshape(parameter.shape), alpha=rate * size)
