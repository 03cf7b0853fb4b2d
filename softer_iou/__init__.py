"""Tighter boxes from the detector you have. The names below are imported on first use."""

from importlib import import_module
from typing import TYPE_CHECKING, Any

if TYPE_CHECKING:
    from softer_iou import ops
    from softer_iou.ablation.fitting import fit_model
    from softer_iou.errors import UserError
    from softer_iou.inference.iou_net import IoUNet
    from softer_iou.inference.predictor import Predictor
    from softer_iou.modeling.config import add_softer_iou_config
    from softer_iou.postprocess import Detections, Pipeline, register_stage

__all__ = [
    "Detections",
    "IoUNet",
    "Pipeline",
    "Predictor",
    "UserError",
    "add_softer_iou_config",
    "fit_model",
    "ops",
    "register_stage",
]

_HOMES = {
    "Detections": "postprocess",
    "IoUNet": "inference.iou_net",
    "Pipeline": "postprocess",
    "Predictor": "inference.predictor",
    "UserError": "errors",
    "add_softer_iou_config": "modeling.config",
    "fit_model": "ablation.fitting",
    "register_stage": "postprocess",
}


def __getattr__(name: str) -> Any:
    if name == "ops":
        return import_module("softer_iou.ops")
    if name in _HOMES:
        return getattr(import_module(f"softer_iou.{_HOMES[name]}"), name)
    raise AttributeError(f"module 'softer_iou' has no attribute {name!r}")
