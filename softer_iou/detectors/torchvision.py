"""The object detectors of torchvision: Faster R-CNN and its kin, RetinaNet, FCOS and SSD."""

import argparse
import copy
import hashlib
import re
import sys
from functools import partial
from pathlib import Path
from typing import Any

import numpy as np
import torch
from torch import Tensor

from softer_iou.detectors.alignment import Placement
from softer_iou.detectors.layers import maps_in, recording, with_finer_maps
from softer_iou.detectors.module import MIN_SCORE, ModuleDetector, import_library
from softer_iou.errors import UserError
from softer_iou.postprocess import Detections

# Each family's class layer, and its outputs per class, by the start of the model's name.
_CLASS_LAYERS = {
    ("fasterrcnn", "maskrcnn", "keypointrcnn"): ("roi_heads.box_predictor.cls_score.bias", 1),
    ("retinanet",): ("head.classification_head.cls_logits.bias", 9),
    ("fcos",): ("head.classification_head.cls_logits.bias", 1),
    ("ssd300",): ("head.classification_head.module_list.0.bias", 4),
    ("ssdlite",): ("head.classification_head.module_list.0.1.bias", 6),
}
# With its published weights, torchvision runs these models' batch norms with an epsilon of 0.
_PUBLISHED_WITHOUT_EPSILON = [
    f"{x}_resnet50_fpn" for x in ("fasterrcnn", "maskrcnn", "keypointrcnn", "retinanet")
]
_OTHER_HEADS = ("roi_heads.mask_", "roi_heads.keypoint_")  # boxes do not need them
_BLOCK = re.compile(r"backbone\.(body\.(layer)?|features\.(0\.)?)\d+")  # of a ResNet, a MobileNet or a VGG
_EXTRA = "torchvision"


def load_torchvision(
    name: str, weights: str | Path | None, input_size: int | None, device: torch.device
) -> ModuleDetector:
    """The model that `torchvision.models.detection.NAME` builds, with the state dict in `weights`."""
    models = import_library("torchvision", _EXTRA).models
    known = models.list_models(models.detection)
    class_layer = next((layer for starts, layer in _CLASS_LAYERS.items() if name.startswith(starts)), None)
    if name not in known or class_layer is None:
        raise UserError(f"torchvision has no detector {name!r}; choose from {', '.join(known)}.")
    if weights is None:
        raise UserError(f"torchvision:{name} needs --weights: a file with the model's state dict.")
    state, (key, per_class) = _read_state(Path(weights)), class_layer
    if key not in state:
        raise UserError(f"{weights} does not hold the weights of {name}: it has no {key}.")
    num_classes = len(state[key]) // per_class
    model = models.get_model(name, weights=None, weights_backbone=None, num_classes=num_classes)
    _drop_other_heads(model)
    try:
        model.load_state_dict({key: each for key, each in state.items() if not key.startswith(_OTHER_HEADS)})
    except RuntimeError as error:
        raise UserError(
            f"{weights} does not fit {name} as torchvision builds it. For a model that you changed, use"
            f" wrap_torchvision from Python. {' '.join(str(error).split())[:300]}"
        ) from error

    published = models.get_model_weights(name).DEFAULT
    if name in _PUBLISHED_WITHOUT_EPSILON and _is_file_of(published, Path(weights)):
        for layer in model.modules():
            if isinstance(layer, torch.nn.BatchNorm2d):
                layer.eps = sys.float_info.min
    if input_size is not None:
        if model.transform.fixed_size is not None and input_size != min(model.transform.fixed_size):
            raise UserError(f"{name} runs only at its own input size, {min(model.transform.fixed_size)}.")
        model.transform.max_size = round(model.transform.max_size * input_size / model.transform.min_size[-1])
        model.transform.min_size = (input_size,)
    names = published.meta["categories"]
    names = names if len(names) == num_classes > 2 else [str(label) for label in range(num_classes)]
    return wrap_torchvision(model.to(device), names, f"torchvision:{name}")


def wrap_torchvision(model: Any, class_names: list[str], spec: str = "") -> ModuleDetector:
    """A copy of a torchvision detection model, with its NMS moved to `own_pipeline`.

    Args:
        class_names: the name of each label, from 0. Faster R-CNN and SSD never give label 0, their
            background, and it is left out of the detector's classes.
    """
    model = copy.deepcopy(model).to(memory_format=torch.channels_last)
    _drop_other_heads(model)
    decoder = getattr(model, "roi_heads", model)  # it holds the settings of the NMS
    own_pipeline = f"nms({decoder.nms_thresh}) | top({decoder.detections_per_img})"
    if decoder.score_thresh > MIN_SCORE:
        own_pipeline = f"threshold({decoder.score_thresh}) | {own_pipeline}"
    decoder.score_thresh, decoder.nms_thresh, decoder.detections_per_img = MIN_SCORE, 1.0, sys.maxsize

    detection = import_library("torchvision", _EXTRA).models.detection
    first_label = 0 if isinstance(model, detection.RetinaNet | detection.FCOS) else 1
    layers = ["backbone", *(name for name, _ in model.named_modules() if _BLOCK.fullmatch(name))]
    transform = model.transform
    return ModuleDetector(
        model,
        layers,
        class_names[first_label:],
        partial(_run, model, first_label),
        own_pipeline=own_pipeline,
        spec=spec,
        settings=str([transform.min_size, transform.max_size, transform.image_mean, transform.image_std]),
        read_maps=lambda outputs, _: with_finer_maps(maps_in(outputs["backbone"], "backbone"), outputs),
    )


def _run(model: Any, first_label: int, rgb: np.ndarray) -> tuple[Detections, Placement]:
    pixels = torch.from_numpy(rgb.copy()).to(next(model.parameters()).device).permute(2, 0, 1) / 255
    with recording({"transform": model.transform}) as outputs:
        (result,) = model([pixels])
    batch, _ = outputs["transform"]
    (height, width), (padded_height, padded_width) = batch.image_sizes[0], batch.tensors.shape[2:]
    detections = Detections(result["boxes"], result["scores"], result["labels"] - first_label)
    return detections, Placement((width, height), (padded_width, padded_height))


def _drop_other_heads(model: Any) -> None:
    for name, _ in list(model.named_modules()):
        if name.startswith(_OTHER_HEADS) and name.count(".") == 1:
            setattr(model.roi_heads, name.removeprefix("roi_heads."), None)


def _read_state(path: Path) -> dict[str, Tensor]:
    """The state dict in a file, alone or under one of the usual keys of a training checkpoint."""
    if not path.is_file():
        raise UserError(f"There is no weights file {path}.")
    try:
        with torch.serialization.safe_globals([argparse.Namespace]):  # torchvision's trainer stores one
            stored = torch.load(path, map_location="cpu", weights_only=True)
    except Exception as error:  # a damaged file raises errors of many unrelated types
        raise UserError(
            f"{path} is damaged, or holds more than tensors and would have to run code to load. Save the"
            " weights alone: torch.save(model.state_dict(), PATH)."
        ) from error
    for key in ("model", "state_dict", "model_state_dict"):
        if isinstance(stored, dict) and key in stored:
            stored = stored[key]
    if not isinstance(stored, dict):
        raise UserError(f"{path} holds no state dict.")
    return {str(key).removeprefix("module."): each for key, each in stored.items()}


def _is_file_of(published: Any, path: Path) -> bool:
    """Whether `path` holds these published weights, whose address ends in the start of their hash."""
    with path.open("rb") as file:
        digest = hashlib.file_digest(file, "sha256").hexdigest()
    return digest.startswith(Path(published.url).stem.rpartition("-")[2])
