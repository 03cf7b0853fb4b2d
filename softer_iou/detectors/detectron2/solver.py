"""A config's `SOLVER` as a schedule for the training loop."""

import math
from dataclasses import dataclass, field
from typing import Any

import torch
from detectron2.config import CfgNode
from detectron2.solver import get_default_optimizer_params
from torch import Tensor, nn

from softer_iou.detectors.detectron2.model import pretrained_part
from softer_iou.errors import UserError
from softer_iou.nn.iou_branch import IoUBranch
from softer_iou.training import launch
from softer_iou.training.muon import Muon, hidden_matrices
from softer_iou.training.settings import Schedule


@dataclass(frozen=True)
class Solver(Schedule):
    """Detectron2's optimizer, schedules and clipping, beside AdamW and a linear decay."""

    RATE_NAME = "SOLVER.BASE_LR"

    cfg: CfgNode = field(kw_only=True)

    @classmethod
    def from_config(cls, cfg: CfgNode) -> "Solver":
        solver, added = cfg.SOLVER, cfg.MODEL.SOFTER_IOU.SOLVER
        return cls(
            steps=solver.MAX_ITER,
            learning_rate=solver.BASE_LR,
            weight_decay=solver.WEIGHT_DECAY,
            warmup_steps=min(solver.WARMUP_ITERS, solver.MAX_ITER),
            decay_from=added.DECAY_FROM,
            clip_norm=added.CLIP_NORM,
            seed=cfg.SEED,
            checkpoint_period=solver.CHECKPOINT_PERIOD,
            evaluation_period=cfg.TEST.EVAL_PERIOD,
            muon=added.IOU_MUON,
            cfg=cfg,
        )

    def optimizer(self, model: nn.Module) -> torch.optim.Optimizer:
        """Detectron2's parameter groups, with their own rates for the ImageNet layers and the IoU branch."""
        solver, added = self.cfg.SOLVER, self.cfg.MODEL.SOFTER_IOU.SOLVER
        factors = dict.fromkeys(pretrained_part(model).parameters(), added.BACKBONE_LR_FACTOR)
        factors |= {p: added.IOU_LR_FACTOR for name, p in model.named_parameters() if "iou_branch." in name}
        stock_groups = get_default_optimizer_params(
            model, self.learning_rate, self.weight_decay, solver.WEIGHT_DECAY_NORM, solver.BIAS_LR_FACTOR,
            solver.WEIGHT_DECAY_BIAS,
        )  # fmt: skip
        groups: list[dict[str, Any]] = []
        for group in stock_groups:
            for factor in sorted({1.0, *factors.values()}):
                if parameters := [p for p in group["params"] if factors.get(p, 1.0) == factor]:
                    groups.append(group | {"params": parameters, "lr": group["lr"] * factor})
        if added.OPTIMIZER == "AdamW":
            branch = next((module for module in model.modules() if isinstance(module, IoUBranch)), None)
            if self.muon and branch is not None:
                return Muon(groups, hidden_matrices(branch))
            return torch.optim.AdamW(groups, fused=True)
        nesterov = solver.NESTEROV and solver.MOMENTUM > 0  # torch refuses the pair, which is plain SGD
        return torch.optim.SGD(groups, momentum=solver.MOMENTUM, nesterov=nesterov, fused=True)

    def factor(self, step: int) -> float:
        solver, warmup = self.cfg.SOLVER, self.warmup_steps
        rescaled = solver.get("RESCALE_INTERVAL", False)  # the whole decay then follows the warm-up
        if step >= warmup:
            return self.decay((step - warmup) * self.steps / (self.steps - warmup) if rescaled else step)
        progress = step / warmup if solver.WARMUP_METHOD == "linear" else 0.0
        after = self.decay(0 if rescaled else min(warmup, self.steps - 1))
        return solver.WARMUP_FACTOR * (1 - progress) + after * progress

    def decay(self, step: float) -> float:
        solver = self.cfg.SOLVER
        if solver.LR_SCHEDULER_NAME == "WarmupMultiStepLR":
            return solver.GAMMA ** sum(step >= milestone for milestone in solver.STEPS)
        if solver.LR_SCHEDULER_NAME == "WarmupStepWithFixedGammaLR":
            return solver.GAMMA ** (step * (solver.get("NUM_DECAYS", 3) + 1) // self.steps)
        if solver.LR_SCHEDULER_NAME == "WarmupCosineLR":
            end = solver.get("BASE_LR_END", 0.0) / (self.learning_rate or 1)
            return end + (1 - end) * (1 + math.cos(math.pi * step / self.steps)) / 2
        return super().decay(step)

    def clip(self, parameters: list[nn.Parameter]) -> Tensor:
        """Detectron2's clipping of each tensor if it is on, and then that of the whole norm."""
        stock = self.cfg.SOLVER.CLIP_GRADIENTS
        if stock.ENABLED and stock.CLIP_TYPE == "value":
            nn.utils.clip_grad_value_(parameters, stock.CLIP_VALUE)
        elif stock.ENABLED:
            for parameter in parameters:
                nn.utils.clip_grad_norm_(parameter, stock.CLIP_VALUE, stock.NORM_TYPE)
        return super().clip(parameters)


def scaled_to_processes(cfg: CfgNode) -> CfgNode:
    """A copy whose batch, rate and schedule are scaled from `REFERENCE_WORLD_SIZE` to our processes."""
    reference = cfg.SOLVER.REFERENCE_WORLD_SIZE
    if reference in (0, launch.world_size()):
        return cfg.clone()
    if cfg.SOLVER.IMS_PER_BATCH % reference:
        raise UserError(
            f"SOLVER.IMS_PER_BATCH must be a multiple of SOLVER.REFERENCE_WORLD_SIZE, {reference}"
        )
    from detectron2.engine import DefaultTrainer  # slow to import, and rarely needed

    return DefaultTrainer.auto_scale_workers(cfg, launch.world_size())
