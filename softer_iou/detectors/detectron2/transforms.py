"""Turning images and their labels into a Detectron2 model's inputs."""

from collections.abc import Iterator
from typing import Any

import numpy as np
import torch
from detectron2.config import CfgNode
from detectron2.data import MetadataCatalog, detection_utils
from detectron2.data import transforms as T
from detectron2.structures import BoxMode
from pycocotools import mask as rle

from softer_iou.data import ImageRecord, read_image
from softer_iou.data.images import FULL_RANGE
from softer_iou.errors import UserError

Input = dict[str, Any]


def inference_input(cfg: CfgNode, rgb: np.ndarray) -> Input:
    """One H×W×3 uint8 image, resized as Detectron2 does for testing."""
    height, width = rgb.shape[:2]
    resize = _resize(height, width, cfg.INPUT.MIN_SIZE_TEST, cfg.INPUT.MAX_SIZE_TEST)
    return {"image": _tensor(cfg, resize.apply_image(rgb)), "height": height, "width": width}


def training_input(
    cfg: CfgNode,
    record: ImageRecord,
    short_edge: int,
    rng: np.random.Generator,
    mirrored: list[int] | None = None,
) -> Input:
    """One image, cropped, resized and flipped as the config says, with all randomness from `rng`.

    A model that learns keypoints needs `mirrored`, from `mirrored_keypoints`.
    """
    image = read_image(record.path, record.apply_exif, cfg.MODEL.SOFTER_IOU.WHITE_LEVEL or FULL_RANGE)
    height, width = image.shape[:2]
    steps = []
    if cfg.INPUT.CROP.ENABLED:
        crop_height, crop_width = _crop_size(cfg, height, width, rng)
        x, y = rng.integers([width - crop_width + 1, height - crop_height + 1])
        steps.append(T.CropTransform(x, y, crop_width, crop_height))
        height, width = crop_height, crop_width
    steps.append(_resize(height, width, short_edge, cfg.INPUT.MAX_SIZE_TRAIN))
    height, width = getattr(steps[-1], "new_h", height), getattr(steps[-1], "new_w", width)
    if cfg.INPUT.RANDOM_FLIP != "none" and rng.random() < 0.5:
        steps.append(
            T.VFlipTransform(height) if cfg.INPUT.RANDOM_FLIP == "vertical" else T.HFlipTransform(width)
        )
    transform = T.TransformList(steps)

    labels = [
        detection_utils.transform_instance_annotations(
            label, transform, (height, width), keypoint_hflip_indices=mirrored
        )
        for label in _labels(cfg, record)
    ]
    has_pixels = any(isinstance(label.get("segmentation"), np.ndarray) for label in labels)  # from RLE
    mask_format = "bitmask" if has_pixels else cfg.INPUT.MASK_FORMAT
    instances = detection_utils.annotations_to_instances(labels, (height, width), mask_format)
    if cfg.INPUT.CROP.ENABLED and instances.has("gt_masks"):
        instances.gt_boxes = instances.gt_masks.get_bounding_boxes()
    return {
        "image": _tensor(cfg, transform.apply_image(image)),
        "instances": detection_utils.filter_empty_instances(instances),
    }


def _labels(cfg: CfgNode, record: ImageRecord) -> Iterator[dict[str, Any]]:
    added = cfg.MODEL.SOFTER_IOU
    for index in np.flatnonzero(~record.crowd & ~np.isin(record.classes, added.LEFT_OUT_CLASSES)):
        label = {
            "bbox": record.boxes[index],
            "bbox_mode": BoxMode.XYXY_ABS,
            "category_id": record.classes[index],
        }
        if cfg.MODEL.MASK_ON and record.segmentations and not added.FREEZE_DETECTOR:
            shape = record.segmentations[index]
            is_uncompressed = isinstance(shape, dict) and isinstance(shape["counts"], list)
            label["segmentation"] = rle.frPyObjects(shape, *shape["size"]) if is_uncompressed else shape
        if cfg.MODEL.KEYPOINT_ON and record.keypoints and not added.FREEZE_DETECTOR:
            # COCO's keypoints are pixel indices, and a pixel's centre is half a pixel further.
            label["keypoints"] = np.reshape(record.keypoints[index], (-1, 3)) + np.array([0.5, 0.5, 0])
        yield label


def mirrored_keypoints(cfg: CfgNode) -> list[int]:
    """Which keypoint each one becomes in a mirror, by the metadata of the config's first training set."""
    names, count = cfg.DATASETS.TRAIN[:1], cfg.MODEL.ROI_KEYPOINT_HEAD.NUM_KEYPOINTS
    metadata = MetadataCatalog.get(names[0]) if names else {}
    if metadata.get("keypoint_flip_map") is not None and len(metadata.get("keypoint_names", ())) == count:
        return detection_utils.create_keypoint_hflip_indices(names)
    if cfg.INPUT.RANDOM_FLIP == "horizontal":
        raise UserError(
            f"flipping needs a DATASETS.TRAIN whose metadata has a keypoint_flip_map for {count} keypoints; "
            "name one, or set INPUT.RANDOM_FLIP none"
        )
    return list(range(count))


def _resize(height: int, width: int, short_edge: int, max_size: int) -> T.Transform:
    if short_edge == 0:
        return T.NoOpTransform()
    new_height, new_width = T.ResizeShortestEdge.get_output_shape(height, width, short_edge, max_size)
    return T.ResizeTransform(height, width, max(new_height, 1), max(new_width, 1))


def _crop_size(cfg: CfgNode, height: int, width: int, rng: np.random.Generator) -> tuple[int, int]:
    kind, size, whole = cfg.INPUT.CROP.TYPE, np.array(cfg.INPUT.CROP.SIZE), np.array([height, width])
    choices = {
        "relative": lambda: whole * size + 0.5,
        "relative_range": lambda: whole * rng.uniform(np.minimum(size, 1), 1) + 0.5,
        "absolute": lambda: size,
        "absolute_range": lambda: rng.integers(
            np.minimum(min(size), whole), np.minimum(max(size), whole) + 1
        ),
    }
    crop_height, crop_width = np.clip(choices[kind](), 1, whole).astype(int).tolist()
    return crop_height, crop_width


def _tensor(cfg: CfgNode, rgb: np.ndarray) -> torch.Tensor:
    return torch.from_numpy((rgb if cfg.INPUT.FORMAT == "RGB" else rgb[..., ::-1]).transpose(2, 0, 1).copy())
