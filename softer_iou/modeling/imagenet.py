"""ImageNet weights from timm, under Detectron2's names."""

import re

from torch import Tensor

from softer_iou.errors import UserError

PREFIX = "timm://"


def resnet_weights(name: str) -> dict[str, Tensor]:
    """The state dict of Detectron2's `ResNet` from a timm ResNet, such as "resnet18.tv_in1k".

    They expect RGB input with ImageNet's mean and std, and `RESNETS.STRIDE_IN_1X1: False`.
    """
    import timm

    try:
        state = timm.create_model(name, pretrained=True, num_classes=0).state_dict()
    except (RuntimeError, OSError) as error:
        raise UserError(
            f"cannot get the ImageNet weights {name} from the Hugging Face Hub: {error}"
        ) from error
    return {_rename(key): value for key, value in state.items() if not key.endswith("num_batches_tracked")}


def _rename(key: str) -> str:
    key = (
        re.sub(r"^layer(\d)", lambda m: f"res{int(m[1]) + 1}", key)
        if key.startswith("layer")
        else f"stem.{key}"
    )
    key = re.sub(r"bn(\d)", r"conv\1.norm", key)
    return key.replace("downsample.0", "shortcut").replace("downsample.1", "shortcut.norm")
