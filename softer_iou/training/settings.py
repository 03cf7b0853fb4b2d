"""How a network learns: its optimizer, its learning rate at each step, and the clipping of its gradients."""

from dataclasses import dataclass
from typing import ClassVar

import torch
from torch import Tensor, nn

from softer_iou.training.muon import Muon, hidden_matrices


@dataclass(frozen=True)
class Schedule:
    """AdamW, at a rate that warms up, stays constant and then falls linearly to zero.

    A subclass may replace the optimizer, the rate's course or the clipping.

    Attributes:
        steps: the number of updates.
        learning_rate: the rate at its height.
        weight_decay: AdamW's, on every parameter.
        warmup_steps: how many steps the rate takes to rise.
        decay_from: the share of the steps after which the rate falls.
        clip_norm: the largest norm of the whole gradient; 0 switches clipping off.
        seed: with a step's number, it seeds torch's generator for that step.
        checkpoint_period: the steps between checkpoints, if there is a folder for them; 0 saves the last.
        evaluation_period: the steps between calls of the loop's `evaluate`; 0 is never.
        muon: Muon updates the weight matrices, and AdamW only the rest.
        float16: the losses are computed in it, so their gradients must be scaled.
    """

    RATE_NAME: ClassVar[str] = "the learning rate"  # what the user is told to lower

    steps: int
    learning_rate: float = 1e-3
    weight_decay: float = 0.05
    warmup_steps: int = 50
    decay_from: float = 0.6
    clip_norm: float = 10.0
    seed: int = 0
    checkpoint_period: int = 500
    evaluation_period: int = 0
    muon: bool = False
    float16: bool = False

    def optimizer(self, model: nn.Module) -> torch.optim.Optimizer:
        """An optimizer for the parameters that require gradients, each group at its highest rate."""
        parameters = [parameter for parameter in model.parameters() if parameter.requires_grad]
        if self.muon:
            group = {"params": parameters, "lr": self.learning_rate, "weight_decay": self.weight_decay}
            return Muon([group], hidden_matrices(model))
        return torch.optim.AdamW(parameters, self.learning_rate, weight_decay=self.weight_decay, fused=True)

    def factor(self, step: int) -> float:
        """The share of the highest rate at `step`, which counts from 0."""
        return min((step + 1) / max(self.warmup_steps, 1), self.decay(step))

    def decay(self, step: float) -> float:
        """`factor` without the warm-up."""
        return min(1.0, (1 - step / self.steps) / max(1 - self.decay_from, 1e-9))

    def clip(self, parameters: list[nn.Parameter]) -> Tensor:
        """Clip the gradients in place, and return their norm from before."""
        norm = nn.utils.get_total_norm([p.grad for p in parameters if p.grad is not None], foreach=True)
        if self.clip_norm > 0 and not (norm.is_cpu and norm <= self.clip_norm):  # a GPU is not waited for
            nn.utils.clip_grads_with_norm_(parameters, self.clip_norm, norm, foreach=True)
        return norm
