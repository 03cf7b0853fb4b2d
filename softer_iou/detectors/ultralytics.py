"""The YOLO models of Ultralytics. That library is AGPL, so it is the user's to install, and never ours."""

import logging
from functools import partial
from pathlib import Path
from typing import Any

import cv2
import numpy as np
import torch
import torch.nn.functional as F

from softer_iou.detectors.alignment import Placement
from softer_iou.detectors.layers import with_finer_maps
from softer_iou.detectors.module import ModuleDetector, import_library
from softer_iou.errors import UserError
from softer_iou.ops.geometry import clip
from softer_iou.postprocess import Detections

logger = logging.getLogger(__name__)

_OWN_PIPELINE = "nms(0.7) | top(300)"  # the defaults of its `predict` and `val`
_PADDING_GREY = 114
_LONG_EDGE_PER_SHORT = 5 / 3  # the limit of the long edge where the short one is given, as in DETR
_TASKS = ("detect", "segment", "pose")


def load_ultralytics(name: str, input_size: int | None, device: torch.device) -> ModuleDetector:
    """The model that `YOLO(name)` gives. A .pt file is a pickle, so loading it can run any code."""
    if Path(name).suffix not in (".pt", ".yaml", ".yml"):
        raise UserError(f"{name} gives no feature maps: an Ultralytics model must be a .pt or .yaml file.")
    library = import_library("ultralytics", "ultralytics (its licence is the AGPL)")
    try:
        with torch.random.fork_rng(devices=[]):
            torch.default_generator.manual_seed(0)  # a .yaml gives the same model each time
            yolo = library.YOLO(name)
    except Exception as error:  # unpickling raises errors of any type
        raise UserError(f"Ultralytics cannot load {name}: {' '.join(str(error).split())}") from error
    if not name.endswith(".pt"):
        logger.warning("%s describes a network without weights, so this model is untrained.", name)
    yolo.model.to(device, torch.float32, memory_format=torch.channels_last)
    return wrap_ultralytics(yolo, input_size, f"ultralytics:{name}")


def wrap_ultralytics(yolo: Any, input_size: int | None = None, spec: str = "") -> ModuleDetector:
    """A `YOLO` object. By default images are resized as in its training: the long edge becomes `imgsz`."""
    network = yolo.model.eval()
    head = network.model[-1]
    if yolo.task not in _TASKS or type(head).__name__.startswith(("RTDETR", "World", "YOLOE")):
        raise UserError(
            f"{spec or 'This'} is a {type(head).__name__} model for the task {yolo.task!r}, and softer-iou"
            f" reads the maps of YOLO models for {', '.join(_TASKS)}. For any other, use fit --detections."
        )
    long_edge = int(np.max(yolo.overrides.get("imgsz") or dict(network.args)["imgsz"]))
    limits = (input_size, input_size * _LONG_EDGE_PER_SHORT) if input_size else (long_edge, long_edge)
    head_inputs = [f"model.{index}" for index in head.f]
    return ModuleDetector(
        network,
        [f"model.{index}" for index in range(len(network.model) - 1)],
        [network.names[index] for index in range(len(network.names))],
        partial(_run, network, limits),
        own_pipeline="" if _needs_no_nms(network) else _OWN_PIPELINE,
        spec=spec,
        settings=str([limits, _needs_no_nms(network)]),
        read_maps=lambda outputs, _: with_finer_maps({name: outputs[name] for name in head_inputs}, outputs),
    )


def _needs_no_nms(network: Any) -> bool:
    return bool(getattr(network.model[-1], "end2end", False))


def _letterbox(image_wh: tuple[int, int], limits: tuple[float, float], multiple: int) -> Placement:
    """The image within the limits of its short and long edge, centred in sides that `multiple` divides."""
    scale = min(limits[0] / min(image_wh), limits[1] / max(image_wh))
    width, height = (max(round(side * scale), 1) for side in image_wh)
    spare_x, spare_y = -width % multiple, -height % multiple
    return Placement((width, height), (width + spare_x, height + spare_y), (spare_x // 2, spare_y // 2))


def _run(network: Any, limits: tuple[float, float], rgb: np.ndarray) -> tuple[Detections, Placement]:
    """The network itself takes RGB; only the library's `predict` takes BGR arrays."""
    image_wh = rgb.shape[1], rgb.shape[0]
    placement = _letterbox(image_wh, limits, int(network.stride.max()))
    (width, height), (left, top) = placement.input_wh, placement.offset
    padding = left, placement.tensor_wh[0] - width - left, top, placement.tensor_wh[1] - height - top
    pixels = torch.from_numpy(cv2.resize(rgb, (width, height))).to(next(network.parameters()).device)
    output = network(F.pad(pixels.permute(2, 0, 1)[None], padding, value=_PADDING_GREY) / 255)
    while not torch.is_tensor(output):  # raw maps and mask prototypes come after the boxes
        output = output[0]
    if _needs_no_nms(network):
        boxes, scores, classes = output[0, :, :4], output[0, :, 4], output[0, :, 5]
    else:
        rows = output[0].T
        boxes = torch.cat([rows[:, :2] - rows[:, 2:4] / 2, rows[:, :2] + rows[:, 2:4] / 2], 1)
        scores, classes = rows[:, 4 : 4 + len(network.names)].max(1)
    to_image = boxes.new_tensor([image_wh[0] / width, image_wh[1] / height] * 2)
    boxes = clip((boxes - boxes.new_tensor([left, top] * 2)) * to_image, boxes.new_tensor(image_wh))
    return Detections(boxes, scores, classes), placement
