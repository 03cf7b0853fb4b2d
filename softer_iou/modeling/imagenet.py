"""ImageNet weights from timm, under Detectron2's names."""

import re

from torch import Tensor, nn

from softer_iou.errors import UserError

PREFIX = "timm://"
MEAN, STD = (0.485, 0.456, 0.406), (0.229, 0.224, 0.225)  # of RGB values from 0 to 1
# The layers of Detectron2's ResNet, and those of timm's that come after its last map.
_PLAIN = (nn.Conv2d, nn.BatchNorm2d, nn.ReLU, nn.MaxPool2d, nn.Identity, nn.AdaptiveAvgPool2d, nn.Flatten)


def resnet_weights(name: str) -> dict[str, Tensor]:
    """The state dict of Detectron2's `ResNet` from a timm ResNet, such as "resnet18.tv_in1k".

    They expect RGB input with ImageNet's mean and std, and `RESNETS.STRIDE_IN_1X1: False`.
    """
    import timm

    try:
        model = timm.create_model(name, pretrained=True, num_classes=0)
    except (RuntimeError, OSError) as error:
        raise UserError(
            f"cannot get the ImageNet weights {name} from the Hugging Face Hub: {error}"
        ) from error
    is_plain = all(isinstance(layer, _PLAIN) for layer in model.modules() if not any(layer.children()))
    if not is_plain or (model.pretrained_cfg["mean"], model.pretrained_cfg["std"]) != (MEAN, STD):
        raise UserError(f"{PREFIX}{name} is not a plain ResNet on ImageNet's scale, such as resnet50.tv_in1k")
    state = model.state_dict()
    return {
        detectron2_name(key): value for key, value in state.items() if not key.endswith("num_batches_tracked")
    }


def detectron2_name(key: str) -> str:
    """What Detectron2 calls this tensor of a timm ResNet."""
    key = (
        re.sub(r"^layer(\d)", lambda m: f"res{int(m[1]) + 1}", key)
        if key.startswith("layer")
        else f"stem.{key}"
    )
    key = re.sub(r"bn(\d)", r"conv\1.norm", key)
    return key.replace("downsample.0", "shortcut").replace("downsample.1", "shortcut.norm")
