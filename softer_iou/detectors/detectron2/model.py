"""Building a model and loading weights into it, strictly."""

import re
import traceback
import warnings
from collections.abc import Collection
from pathlib import Path

from detectron2.checkpoint.c2_model_loading import convert_c2_detectron_names
from detectron2.config import CfgNode
from detectron2.modeling import FastRCNNOutputLayers, GeneralizedRCNN, RetinaNet, build_model
from detectron2.utils.file_io import PathManager
from torch import Tensor, nn

from softer_iou.errors import UserError
from softer_iou.modeling import imagenet
from softer_iou.modeling.deformable import use_portable_deformable_convs
from softer_iou.modeling.fast_conv import use_fast_convs
from softer_iou.training.checkpoint import Checkpoint, read_checkpoint
from softer_iou.training.hardware import choose_device

NEW_HEADS = re.compile(r"(^|\.)(iou_branch|box_predictor\.variance)\.")
_PER_CLASS = re.compile(r"\.(cls_score|bbox_pred|variance|class_\w+|mask_head\.predictor)\.|corner_deltas")
_EXTRA_HEADS = re.compile(r"\.(mask|keypoint)_head\.")
# Constants that only some versions of Detectron2 and torch store, and the mark of the box encoding, which
# the box predictor checks itself.
_UNCHECKED = re.compile(r"^pixel_(mean|std)$|\.cell_anchors\.|num_batches_tracked$|corner_deltas$")

type Model = GeneralizedRCNN | RetinaNet
State = dict[str, Tensor]


def build(cfg: CfgNode) -> Model:
    """The configured model with fresh weights, on the configured device."""
    warnings.filterwarnings("ignore", "torch.meshgrid", UserWarning)  # from Detectron2's anchors
    cfg = cfg.clone()
    cfg.MODEL.DEVICE = str(choose_device(cfg.MODEL.DEVICE))
    box_head = cfg.MODEL.ROI_BOX_HEAD
    if box_head.get("USE_FED_LOSS"):  # it would read a dataset, for a loss that is never computed
        box_head.USE_FED_LOSS = False
    try:
        model = build_model(cfg)
    except UserError:
        raise
    except (LookupError, AssertionError, ValueError, TypeError, RuntimeError, ArithmeticError) as error:
        # Detectron2 checks a config as it builds, with whichever exception is at hand.
        cause = " ".join(map(str, error.args)) or traceback.extract_tb(error.__traceback__)[-1].line
        raise UserError(f"the config's MODEL cannot be built: {type(error).__name__}: {cause}") from error
    for module in model.modules():
        if isinstance(module, FastRCNNOutputLayers):  # Detectron2's v0.6 tag lacks the setting
            module.use_sigmoid_ce = box_head.get("USE_SIGMOID_CE", False)
    use_portable_deformable_convs(model)
    if cfg.MODEL.SOFTER_IOU.FAST_CONV:
        use_fast_convs(model)
    return model


def read_weights(location: str) -> Checkpoint:
    """A detector's weights, or ImageNet weights under the names of Detectron2's `ResNet`."""
    if location.startswith(imagenet.PREFIX):
        return Checkpoint(imagenet.resnet_weights(location.removeprefix(imagenet.PREFIX)))
    PathManager.set_logging(False)  # its telemetry prints a traceback
    checkpoint = read_checkpoint(Path(PathManager.get_local_path(location)))
    if checkpoint.caffe2_names:
        checkpoint.model = convert_c2_detectron_names(checkpoint.model)[0]
    return checkpoint


def is_backbone_only(checkpoint: Checkpoint) -> bool:
    return "stem.conv1.weight" in checkpoint.model and not any("bbox_pred" in key for key in checkpoint.model)


def pretrained_part(model: Model) -> nn.Module:
    """The layers that ImageNet weights fill: the backbone without its FPN."""
    return getattr(model.backbone, "bottom_up", model.backbone)


def load_backbone(model: Model, checkpoint: Checkpoint, source: str) -> None:
    """Fill the whole ResNet. Caffe2's files fold the batch statistics into scale and shift."""
    resnet = pretrained_part(model)
    wanted = resnet.state_dict()
    state = {key: value for key, value in checkpoint.model.items() if re.match(r"stem\.conv|res\d", key)}
    state = {key: value for key, value in state.items() if key in wanted or not key.endswith(".bias")}
    optional = [key for key in wanted if checkpoint.caffe2_names and ".running_" in key]
    optional += [key for key in wanted if ".conv2_offset." in key]  # a deformable layer starts as a plain one
    _load(resnet, state, source, optional)


def load_detector(
    model: Model, state: State, source: str, *, training: bool = False, new_classes: bool = False
) -> list[str]:
    """Load every tensor, and return the names of those that keep their fresh values.

    Only when `training` may added heads be missing. With `new_classes`, the per-class layers start afresh.
    """
    names = list(model.state_dict()) if training else []
    optional = [key for key in names if NEW_HEADS.search(key) or _EXTRA_HEADS.search(key)]
    if new_classes:
        optional += filter(_PER_CLASS.search, names)
        state = {key: value for key, value in state.items() if not _PER_CLASS.search(key)}
    return _load(model, state, source, optional)


def _load(module: nn.Module, state: State, source: str, optional: Collection[str]) -> list[str]:
    wanted = module.state_dict()
    fresh = {key: wanted[key] for key in optional if key not in state}
    state = state | fresh
    problems = {
        "lacks": [key for key in wanted if key not in state and not _UNCHECKED.search(key)],
        # A branch or a mask head may be switched off.
        "has no place in this model for": [
            key
            for key in state
            if key not in wanted and not any(p.search(key) for p in (_UNCHECKED, NEW_HEADS, _EXTRA_HEADS))
        ],
        "has another shape for": [
            f"{key} ({tuple(value.shape)}, not {tuple(wanted[key].shape)})"
            for key, value in state.items()
            if key in wanted and value.shape != wanted[key].shape
        ],
    }
    if sentences := [
        f"{text} {len(keys)} tensors, such as {keys[0]}" for text, keys in problems.items() if keys
    ]:
        raise UserError(
            f"{source} does not fit the config: it {'; it '.join(sentences)}. Use the config that it was "
            "trained with"
        )
    module.load_state_dict(state, strict=False)
    return list(fresh)


def freeze_detector(model: Model) -> None:
    """Train only the added heads."""
    for name, parameter in model.named_parameters():
        parameter.requires_grad_(bool(NEW_HEADS.search(name)))
    if not any(parameter.requires_grad for parameter in model.parameters()):
        raise UserError(
            "with the detector frozen and both branches switched off, there is nothing to train: add "
            "MODEL.SOFTER_IOU.IOU.ENABLED True MODEL.SOFTER_IOU.VARIANCE.ENABLED True"
        )
