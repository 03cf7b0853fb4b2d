"""The networks. Importing this package registers them with Detectron2."""

from softer_iou.modeling.cascade import SofterCascadeROIHeads
from softer_iou.modeling.config import add_softer_iou_config
from softer_iou.modeling.iou_branch import IoUBranch
from softer_iou.modeling.pooler import PyramidPooler
from softer_iou.modeling.predictor import SofterOutputLayers
from softer_iou.modeling.retinanet import SofterRetinaNet
from softer_iou.modeling.roi_heads import SofterROIHeads
from softer_iou.modeling.rpn import SofterRPN
from softer_iou.modeling.tiny_backbone import TinyNet

__all__ = [
    "IoUBranch",
    "PyramidPooler",
    "SofterCascadeROIHeads",
    "SofterOutputLayers",
    "SofterROIHeads",
    "SofterRPN",
    "SofterRetinaNet",
    "TinyNet",
    "add_softer_iou_config",
]
