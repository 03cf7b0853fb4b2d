"""The networks. Importing this package registers them with Detectron2."""

from softer_iou.modeling.cascade import SofterCascadeROIHeads
from softer_iou.modeling.config import add_softer_iou_config
from softer_iou.modeling.output_layers import SofterOutputLayers
from softer_iou.modeling.retinanet import SofterRetinaNet
from softer_iou.modeling.roi_heads import SofterROIHeads
from softer_iou.modeling.rpn import SofterRPN
from softer_iou.modeling.tiny_backbone import TinyNet
from softer_iou.nn.iou_branch import IoUBranch
from softer_iou.nn.pooler import PyramidPooler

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
