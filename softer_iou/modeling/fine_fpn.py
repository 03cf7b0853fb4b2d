"""An FPN that starts at stride 8, and hands the band head its ResNet's map of stride 4 as well."""

import torch.nn.functional as F
from detectron2.config import CfgNode
from detectron2.layers import ShapeSpec
from detectron2.modeling import BACKBONE_REGISTRY, FPN, build_resnet_backbone
from detectron2.modeling.backbone.fpn import LastLevelMaxPool
from torch import Tensor

FINE_FEATURE = "res2"


class FineFPN(FPN):
    """Detectron2's `FPN`, with the same weights and levels, whose outputs include `FINE_FEATURE`."""

    def forward(self, x: Tensor) -> dict[str, Tensor]:
        maps, merged = self.bottom_up(x), None
        levels: list[Tensor] = []
        layers = zip(reversed(self.in_features), self.lateral_convs, self.output_convs, strict=True)
        for name, lateral, output in layers:
            coarser, merged = merged, lateral(maps[name])
            if coarser is not None:
                merged = merged + F.interpolate(coarser, scale_factor=2.0, mode="nearest")
                merged = merged / 2 if self._fuse_type == "avg" else merged
            levels.insert(0, output(merged))
        levels += self.top_block(levels[-1])
        return dict(zip(self._out_features, levels, strict=True)) | {FINE_FEATURE: maps[FINE_FEATURE]}

    def output_shape(self) -> dict[str, ShapeSpec]:
        return super().output_shape() | {FINE_FEATURE: self.bottom_up.output_shape()[FINE_FEATURE]}


@BACKBONE_REGISTRY.register()
def build_resnet_fine_fpn_backbone(cfg: CfgNode, input_shape: ShapeSpec) -> FineFPN:
    """`build_resnet_fpn_backbone`, as a `FineFPN`."""
    cfg, fpn = cfg.clone(), cfg.MODEL.FPN
    cfg.defrost()
    cfg.MODEL.RESNETS.OUT_FEATURES = sorted({FINE_FEATURE, *cfg.MODEL.RESNETS.OUT_FEATURES})
    resnet = build_resnet_backbone(cfg, input_shape)
    return FineFPN(resnet, fpn.IN_FEATURES, fpn.OUT_CHANNELS, fpn.NORM, LastLevelMaxPool(), fpn.FUSE_TYPE)
