"""Everything after the detector: one container, and pipelines of stages over it."""

from softer_iou.postprocess import stages  # noqa: F401  (registers the built-in stages)
from softer_iou.postprocess.context import Context
from softer_iou.postprocess.detections import Detections
from softer_iou.postprocess.fields import BRANCH_FIELDS, FIELDS
from softer_iou.postprocess.learned import correction, remover  # noqa: F401  (and the learned ones)
from softer_iou.postprocess.parser import Step
from softer_iou.postprocess.pipeline import Pipeline
from softer_iou.postprocess.registry import STAGES, load_plugin, register_stage

__all__ = [
    "BRANCH_FIELDS",
    "FIELDS",
    "STAGES",
    "Context",
    "Detections",
    "Pipeline",
    "Step",
    "load_plugin",
    "register_stage",
]
