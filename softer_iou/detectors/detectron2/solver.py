"""The optimizer, and the learning rate as a function of the iteration."""

import math
from bisect import bisect_right
from typing import Any

import torch
from detectron2.config import CfgNode
from detectron2.solver import get_default_optimizer_params
from torch import nn

from softer_iou.detectors.detectron2.model import Model, pretrained_part
from softer_iou.errors import UserError


def build_optimizer(cfg: CfgNode, model: Model) -> torch.optim.Optimizer:
    """Detectron2's parameter groups, with rates of their own for the ImageNet layers and the IoU branch.

    Each group keeps its `base_lr`.
    """
    solver, ours = cfg.SOLVER, cfg.MODEL.SOFTER_IOU.SOLVER
    factors = dict.fromkeys(pretrained_part(model).parameters(), ours.BACKBONE_LR_FACTOR)
    factors |= {p: ours.IOU_LR_FACTOR for name, p in model.named_parameters() if "iou_branch." in name}
    stock_groups = get_default_optimizer_params(
        model, solver.BASE_LR, solver.WEIGHT_DECAY, solver.WEIGHT_DECAY_NORM, solver.BIAS_LR_FACTOR,
        solver.WEIGHT_DECAY_BIAS,
    )  # fmt: skip
    groups: list[dict[str, Any]] = []
    for group in stock_groups:
        for factor in sorted({1.0, *factors.values()}):
            if parameters := [p for p in group["params"] if factors.get(p, 1.0) == factor]:
                groups.append(group | {"params": parameters, "base_lr": group["lr"] * factor})
    if ours.OPTIMIZER == "SGD":
        return torch.optim.SGD(groups, momentum=solver.MOMENTUM, nesterov=solver.NESTEROV, fused=True)
    if ours.OPTIMIZER == "AdamW":
        return torch.optim.AdamW(groups, fused=True)
    raise UserError(f"MODEL.SOFTER_IOU.SOLVER.OPTIMIZER is {ours.OPTIMIZER!r}; choose from SGD, AdamW")


def lr_factor(cfg: CfgNode, iteration: int) -> float:
    """The share of the base rate at `iteration`: Detectron2's two schedules, or constant and then linear."""
    solver = cfg.SOLVER
    warmup = min(solver.WARMUP_ITERS, solver.MAX_ITER)
    if iteration >= warmup:
        return _decay(cfg, iteration)
    progress = iteration / warmup if solver.WARMUP_METHOD == "linear" else 0.0
    return solver.WARMUP_FACTOR * (1 - progress) + _decay(cfg, min(warmup, solver.MAX_ITER - 1)) * progress


def _decay(cfg: CfgNode, iteration: int) -> float:
    solver = cfg.SOLVER
    name, progress = solver.LR_SCHEDULER_NAME, iteration / solver.MAX_ITER
    if name == "WarmupMultiStepLR":
        return solver.GAMMA ** bisect_right(solver.STEPS, iteration)
    if name == "WarmupCosineLR":
        end = solver.get("BASE_LR_END", 0.0) / solver.BASE_LR
        return end + (1 - end) * (1 + math.cos(math.pi * progress)) / 2
    if name == "WarmupLinearLR":
        return min(1.0, (1 - progress) / max(1 - cfg.MODEL.SOFTER_IOU.SOLVER.DECAY_FROM, 1e-9))
    raise UserError(
        f"SOLVER.LR_SCHEDULER_NAME is {name!r}; choose from WarmupMultiStepLR, WarmupCosineLR, WarmupLinearLR"
    )


def clip_gradients(cfg: CfgNode, parameters: list[nn.Parameter]) -> torch.Tensor:
    """Apply Detectron2's per-tensor clipping if it is on, then ours. Returns the whole norm before ours."""
    stock = cfg.SOLVER.CLIP_GRADIENTS
    if stock.ENABLED and stock.CLIP_TYPE == "value":
        nn.utils.clip_grad_value_(parameters, stock.CLIP_VALUE)
    elif stock.ENABLED:
        for parameter in parameters:
            nn.utils.clip_grad_norm_(parameter, stock.CLIP_VALUE, stock.NORM_TYPE)
    limit = cfg.MODEL.SOFTER_IOU.SOLVER.CLIP_NORM
    norm = nn.utils.get_total_norm([p.grad for p in parameters if p.grad is not None], foreach=True)
    if 0 < limit < norm:
        nn.utils.clip_grads_with_norm_(parameters, limit, norm, foreach=True)
    return norm
