"""A small backbone that trains from scratch in a minute, for the demo and for tests."""

from detectron2.config import CfgNode
from detectron2.layers import Conv2d, ShapeSpec
from detectron2.modeling import BACKBONE_REGISTRY, FPN, Backbone
from torch import Tensor, nn


class TinyNet(Backbone):
    """Plain convolutions with batch norm. Its maps `c3` and `c4` have strides 8 and 16."""

    def __init__(self, in_channels: int = 3) -> None:
        super().__init__()
        self.c3 = nn.Sequential(
            _conv(in_channels, 16, 2), _conv(16, 32, 2), _conv(32, 48, 2), _conv(48, 48, 1)
        )
        self.c4 = nn.Sequential(_conv(48, 64, 2), _conv(64, 64, 1))
        self._out_features = ["c3", "c4"]
        self._out_feature_channels, self._out_feature_strides = {"c3": 48, "c4": 64}, {"c3": 8, "c4": 16}

    def forward(self, x: Tensor) -> dict[str, Tensor]:
        c3 = self.c3(x)
        return {"c3": c3, "c4": self.c4(c3)}


def _conv(in_channels: int, channels: int, stride: int) -> Conv2d:
    return Conv2d(
        in_channels, channels, 3, stride, 1, bias=False, norm=nn.BatchNorm2d(channels), activation=nn.ReLU()
    )


@BACKBONE_REGISTRY.register()
def build_tiny_fpn_backbone(cfg: CfgNode, input_shape: ShapeSpec) -> FPN:
    return FPN(TinyNet(input_shape.channels), ["c3", "c4"], cfg.MODEL.FPN.OUT_CHANNELS)
